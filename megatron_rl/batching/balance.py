"""Divide the sequences of one optimizer update among data-parallel ranks and micro-batches."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.batching.tree import build_pack, in_tree_order, shared_lengths
from megatron_rl.data.pack import Pack

# The assumed cost of one more micro-batch in tokens, on top of the prefix that it computes again.
MICRO_BATCH_OVERHEAD = 32


class PlannedPack(NamedTuple):
    """A packed micro-batch, with the sequences that it was built from, in the same order."""

    pack: Pack
    sequences: list[TrainingSequence]


def plan_update(
    sequences: Sequence[TrainingSequence], rules: PackingRules
) -> list[list[PlannedPack]]:
    """Pack the sequences of one optimizer update into micro-batches for every data-parallel rank.

    Sequences are sorted so that those with a common prefix are neighbours. The sorted list is cut
    into one run of about equal work for each rank, and each run is cut into micro-batches.

    Args:
        sequences: The sequences to train on.
        rules: The number of ranks, the token budget, the padding and the cost model.

    Returns:
        A list of micro-batches for each rank. Empty micro-batches are added to make the lists
        equally long. If there are no sequences, every list is empty.
    """
    ordered = in_tree_order(sequences)
    lengths = np.array([len(sequence.inputs) for sequence in ordered], dtype=np.int64)
    targets = np.array([len(sequence.trainable_positions) for sequence in ordered])
    shared = shared_lengths(ordered) if rules.share_prefixes else np.zeros_like(lengths)
    columns = list(ordered[0].per_target) if ordered else []

    def pack_range(start: int, stop: int) -> PlannedPack:
        members = ordered[start:stop]
        member_shared = shared[start:stop].copy()
        member_shared[:1] = 0
        return PlannedPack(build_pack(members, member_shared, columns), members)

    shares = []
    for first, last in pairwise(rank_bounds(lengths, shared, targets, rules)):
        cuts = micro_batch_bounds(lengths[first:last], shared[first:last], rules.token_budget)
        shares.append([pack_range(first + start, first + stop) for start, stop in pairwise(cuts)])
    return pad_shares(shares, columns, rules)


def pad_shares(
    shares: list[list[PlannedPack]], columns: Sequence[str], rules: PackingRules
) -> list[list[PlannedPack]]:
    """Give all ranks equally many micro-batches, and pad each to a size that the layout can split.

    Args:
        shares: Each data-parallel rank's micro-batches. They are changed in place, and returned.
        columns: The names of the per-target columns, which an empty micro-batch needs too.
        rules: The multiples to round up to.
    """
    count = _round_up(max(map(len, shares)), rules.count_multiple)
    for share in shares:
        while len(share) < count:
            share.append(PlannedPack(build_pack([], np.zeros(0, np.int64), columns), []))
        for pack, _ in share:
            pack.size = _round_up(max(pack.size, rules.shortest), rules.length_multiple)
    return shares


def work(
    lengths: np.ndarray, shared: np.ndarray, targets: np.ndarray, rules: PackingRules
) -> np.ndarray:
    """Estimate the compute of each sequence, where one token's pass through the layers costs 1.

    Args:
        lengths: The number of input tokens of each sequence, [sequences].
        shared: How many of those tokens an earlier sequence already computes, [sequences].
        targets: The number of trainable tokens of each sequence, [sequences].
        rules: The costs of attention and of the output layer.
    """
    cost = lengths - shared + rules.target_cost * targets
    for window, cost_per_key in rules.attention_costs.items():
        keys = _keys_attended(lengths, window) - _keys_attended(shared, window)
        cost = cost + cost_per_key * keys
    return cost


def _keys_attended(lengths: np.ndarray, window: int | None) -> np.ndarray:
    """Count the query-key pairs of causal attention over sequences of these lengths.

    A query sees itself and the positions before it, up to `window` keys in all.
    """
    if window is None:
        return lengths * (lengths + 1) / 2
    within_window = np.minimum(lengths, window)
    return within_window * (within_window + 1) / 2 + (lengths - within_window) * window


def micro_batch_bounds(lengths: np.ndarray, shared: np.ndarray, budget: int) -> list[int]:
    """Return the indices that cut sorted sequences into micro-batches within the token budget.

    A cut before sequence i computes shared[i] tokens again. Dynamic programming minimizes that
    cost, so cuts fall between groups where possible. A micro-batch may grow to the length of its
    longest sequence, because otherwise every late turn of a long episode would need a separate one.
    """
    added = np.concatenate([[0], np.cumsum(lengths - shared)])
    # cost[i] is the least cost of packing the first i sequences, and previous[i] is the start of
    # the last micro-batch in that packing.
    cost = np.zeros(len(lengths) + 1)
    previous = np.zeros(len(lengths) + 1, dtype=np.int64)
    first = 0
    for stop in range(1, len(lengths) + 1):
        while not _fits(shared[first] + added[stop] - added[first], lengths[first:stop], budget):
            first += 1
        options = cost[first:stop] + shared[first:stop]
        sizes = shared[first:stop] + added[stop] - added[first:stop]
        if sizes[0] > budget:
            # A later start may exclude the long sequence that allowed this size.
            longest = np.maximum.accumulate(lengths[first:stop][::-1])[::-1]
            options[sizes > np.maximum(longest, budget)] = np.inf
        previous[stop] = first + options.argmin()
        cost[stop] = options.min() + MICRO_BATCH_OVERHEAD
    bounds = [len(lengths)]
    while bounds[-1]:
        bounds.append(int(previous[bounds[-1]]))
    return bounds[::-1]


def _fits(size: int, lengths: np.ndarray, budget: int) -> bool:
    return size <= budget or size <= lengths.max()


def rank_bounds(
    lengths: np.ndarray, shared: np.ndarray, targets: np.ndarray, rules: PackingRules
) -> list[int]:
    """Return the indices that cut sorted sequences into one run for each rank.

    A binary search finds the cuts that minimize the work of the busiest rank.
    """
    if rules.ranks == 1:
        return [0, len(lengths)]
    # Count the prefixes that the token budget will make some rank repeat.
    shared = shared.copy()
    shared[micro_batch_bounds(lengths, shared, rules.token_budget)[:-1]] = 0
    cumulative_work = np.concatenate([[0], np.cumsum(work(lengths, shared, targets, rules))])
    repeated = np.append(work(shared, np.zeros_like(shared), np.zeros_like(shared), rules), 0)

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


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
