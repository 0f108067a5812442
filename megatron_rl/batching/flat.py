"""Set apart the flat sequences: those whose advantages are all 0, and so have no gradient."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.batching.tree import in_tree_order, shared_lengths

# A backward pass, in forward passes.
BACKWARD_COST = 2


def split_off_flat(
    sequences: Sequence[TrainingSequence], rules: PackingRules
) -> tuple[list[TrainingSequence], list[TrainingSequence]]:
    """Those that get a backward pass, and those that get only a forward pass, for the metrics.

    The two kinds go into separate trees, which both compute a prefix that they share. So a short
    flat response to a long prompt stays with its siblings, where it costs less.
    """
    if rules.forward_only is None or not any(each.is_flat for each in sequences):
        return list(sequences), []
    ordered = in_tree_order(sequences)
    lengths = np.array([len(sequence.inputs) for sequence in ordered])
    shared = np.append(shared_lengths(ordered), 0) * rules.share_prefixes
    trained: list[TrainingSequence] = []
    flat: list[TrainingSequence] = []
    start = 0
    for is_flat, members in groupby(ordered, key=lambda sequence: sequence.is_flat):
        run = list(members)
        stop = start + len(run)
        tokens = lengths[start:stop].sum() - shared[start + 1 : stop].sum()
        repeated = max(shared[start], shared[stop])
        pays = BACKWARD_COST * (tokens - repeated) > repeated
        (flat if is_flat and pays else trained).extend(run)
        start = stop
    return trained, flat
