"""Divide the sequences of one optimizer update among data-parallel ranks and micro-batches."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from megatron_rl.batching.costs import prefix_work, work
from megatron_rl.batching.cuts import micro_batch_bounds, shared_within_cuts
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.batching.tree import (
    PlannedPack,
    build_pack,
    empty_pack,
    in_tree_order,
    shared_lengths,
)
from megatron_rl.batching.trunks import choose_trunks, plan_trunk
from megatron_rl.data.trunk import TrunkRole

# A rank that runs in lockstep with others may keep its next trunk before it is done with this one.
TRUNKS_IN_LOCKSTEP = 2


def plan_update(
    sequences: Sequence[TrainingSequence], rules: PackingRules
) -> list[list[PlannedPack]]:
    """Pack the sequences of one optimizer update into micro-batches for every data-parallel rank.

    Sequences are sorted so that those with a common prefix are neighbours. The sorted list is cut
    into one run of about equal work for each rank, and each run is cut into micro-batches. A
    prefix that several of those would repeat becomes a trunk, if that saves work.

    Args:
        sequences: The sequences to train on.
        rules: The number of ranks, the token budget, the padding and the cost model.

    Returns:
        A list of micro-batches for each rank. Empty micro-batches are added to make the lists
        equally long. If there are no sequences, every list is empty.
    """
    ordered = in_tree_order(sequences)
    lengths = np.array([sequence.input_count for sequence in ordered], dtype=np.int64)
    targets = np.array([len(sequence.trainable_positions) for sequence in ordered])
    shared = shared_lengths(ordered) if rules.share_prefixes else np.zeros_like(lengths)
    columns = list(ordered[0].per_target) if ordered else []

    bounds = [0, len(ordered)]
    if rules.ranks > 1:
        cuts = micro_batch_bounds(lengths, shared, rules.token_budget)
        # Count the prefixes that the token budget will make some rank repeat, and trunks' passes.
        computed_before = shared_within_cuts(shared, cuts)
        extra_work = np.zeros(len(ordered))
        for start, stop, forks in choose_trunks(ordered, lengths, shared, cuts, rules):
            computed_before[start:stop] = np.append(0, shared[start + 1 : stop])
            keeping = rules.forward_share * rules.has_backward
            extra_work[start] = keeping * prefix_work(forks.max(), rules)
        bounds = rank_bounds(lengths, computed_before, targets, rules, extra_work)
    shares = [
        _plan_share(ordered[first:last], lengths[first:last], shared[first:last], columns, rules)
        for first, last in pairwise(bounds)
    ]
    return pad_shares(shares, columns, rules)


def _plan_share(
    sequences: list[TrainingSequence],
    lengths: np.ndarray,
    shared: np.ndarray,
    columns: Sequence[str],
    rules: PackingRules,
) -> list[PlannedPack]:
    """Cut one rank's sorted sequences into micro-batches. Those with trunks come first."""
    cuts = micro_batch_bounds(lengths, shared, rules.token_budget)
    packs = []
    is_plain = np.ones(len(sequences), bool)
    for start, stop, forks in choose_trunks(sequences, lengths, shared, cuts, rules):
        packs += plan_trunk(sequences[start:stop], shared[start:stop], forks, columns, rules)
        is_plain[start:stop] = False
    if packs:
        sequences = [sequences[index] for index in np.flatnonzero(is_plain)]
        shared = shared_lengths(sequences)
        cuts = micro_batch_bounds(lengths[is_plain], shared, rules.token_budget)
    for start, stop in pairwise(cuts):
        members = sequences[start:stop]
        pack = build_pack(members, np.append(0, shared[start + 1 : stop]), columns)
        packs.append(PlannedPack(pack, members))
    return packs


def pad_shares(
    shares: list[list[PlannedPack]], columns: Sequence[str], rules: PackingRules
) -> list[list[PlannedPack]]:
    """Give all ranks equally many micro-batches, and pad each to a size that the layout can split.

    Args:
        shares: Each data-parallel rank's micro-batches. They may be changed in place.
        columns: The names of the per-target columns, which an empty micro-batch needs too.
        rules: The multiples to round up to.
    """
    if rules.ranks_run_in_lockstep and rules.has_backward:
        shares = _with_keeping_aligned(shares, columns)
    count = math.ceil(max(map(len, shares)) / rules.count_multiple) * rules.count_multiple
    for share in shares:
        share += [_filler(columns) for _ in range(count - len(share))]
        for pack, _ in share:
            pack.size = rules.padded(pack.size)
    return shares


def _with_keeping_aligned(
    shares: list[list[PlannedPack]], columns: Sequence[str]
) -> list[list[PlannedPack]]:
    """Reorder and fill the ranks' micro-batches, so that all keep a trunk at the same places.

    That pass has no backward pass, so a rank that ran one there would wait for the others forever.
    Whenever one rank must keep a trunk, the others keep their next one early or run a filler.
    """
    waiting = [deque(share) for share in shares]
    keeping = [deque(part for part in share if _keeps(part)) for share in shares]
    aligned: list[list[PlannedPack]] = [[] for _ in shares]
    open_trunks = [0] * len(shares)
    while any(waiting):
        must_keep = any(queue and _keeps(queue[0]) for queue in waiting)
        for rank, queue in enumerate(waiting):
            if not must_keep:
                planned = queue.popleft() if queue else _filler(columns)
                open_trunks[rank] -= planned.pack.role is TrunkRole.TRAIN
            elif keeping[rank] and open_trunks[rank] < TRUNKS_IN_LOCKSTEP:
                planned = keeping[rank].popleft()
                del queue[next(place for place, part in enumerate(queue) if part is planned)]
                open_trunks[rank] += 1
            else:
                planned = _filler(columns, TrunkRole.KEEP)
            aligned[rank].append(planned)
    return aligned


def _keeps(planned: PlannedPack) -> bool:
    return planned.pack.role is TrunkRole.KEEP


def _filler(columns: Sequence[str], role: TrunkRole | None = None) -> PlannedPack:
    return PlannedPack(empty_pack(columns, role), [])


def rank_bounds(
    lengths: np.ndarray,
    shared: np.ndarray,
    targets: np.ndarray,
    rules: PackingRules,
    extra_work: np.ndarray | float = 0.0,
) -> list[int]:
    """Return the indices that cut sorted sequences into one run for each rank.

    A binary search finds the cuts that minimize the work of the busiest rank.

    Args:
        lengths: The number of input tokens of each sequence, [sequences].
        shared: How many of those its rank need not compute if it has the sequence before it too.
        targets: The number of trainable tokens of each sequence, [sequences].
        rules: The number of ranks, and the cost model.
        extra_work: Any further work that comes with each sequence.
    """
    cumulative_work = np.append(0, np.cumsum(work(lengths, shared, targets, rules) + extra_work))
    repeated = np.append(prefix_work(shared, rules), 0)

    def fill_ranks(capacity: float) -> list[int]:
        bounds = [0]
        for _ in range(rules.ranks):
            start = bounds[-1]
            stop = (
                np.searchsorted(
                    cumulative_work, cumulative_work[start] - repeated[start] + capacity, "right"
                )
                - 1
            )
            bounds.append(max(int(stop), start))
        return bounds

    too_small = 0.0
    enough = float(cumulative_work[-1])
    while enough - too_small > 0.5:
        capacity = (too_small + enough) / 2
        if fill_ranks(capacity)[-1] == len(lengths):
            enough = capacity
        else:
            too_small = capacity
    return fill_ranks(enough)
