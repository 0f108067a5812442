"""Switch off the replay of sampling masks, to show what difference it makes."""

from unittest import mock

from megatron_rl.batching import tree


def ignoring_sampling_masks():
    """Return a context manager in which training ignores the samples' top-p and top-k masks."""
    return mock.patch.object(tree, "_join_masks", return_value=None)
