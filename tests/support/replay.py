"""Training as it would be without replay."""

from unittest import mock

from megatron_rl.batching import tree


def without_masks():
    return mock.patch.object(tree, "_join_masks", return_value=None)
