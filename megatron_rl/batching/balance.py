"""Divide one update's sequences among data-parallel ranks and micro-batches."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.batching.tree import in_tree_order, pack_of, shared_lengths
from megatron_rl.data.pack import Pack

# What one more micro-batch is taken to cost, in tokens, beyond the prefix that it repeats.
MICRO_BATCH_OVERHEAD = 32


class PlannedPack(NamedTuple):
    pack: Pack
    sequences: list[TrainingSequence]


def plan_update(
    sequences: Sequence[TrainingSequence], rules: PackingRules
) -> list[list[PlannedPack]]:
    """Each rank's micro-batches, equal in number. No sequences give no micro-batches."""
    ordered = in_tree_order(sequences)
    lengths = np.array([len(sequence.inputs) for sequence in ordered], dtype=np.int64)
    targets = np.array([len(sequence.trainable_positions) for sequence in ordered])
    shared = shared_lengths(ordered) if rules.share_prefixes else np.zeros_like(lengths)
    columns = list(ordered[0].per_target) if ordered else []

    def planned(start: int, stop: int) -> PlannedPack:
        members = ordered[start:stop]
        own_shared = shared[start:stop].copy()
        own_shared[:1] = 0
        return PlannedPack(pack_of(members, own_shared, columns), members)

    shares = []
    for first, last in pairwise(_rank_bounds(lengths, shared, targets, rules)):
        cuts = _micro_batch_bounds(lengths[first:last], shared[first:last], rules.token_budget)
        shares.append([planned(first + start, first + stop) for start, stop in pairwise(cuts)])
    count = _round_up(max(map(len, shares)), rules.count_multiple)
    for share in shares:
        share += [planned(0, 0) for _ in range(count - len(share))]
        for pack, _ in share:
            pack.size = _round_up(max(pack.size, rules.shortest), rules.length_multiple)
    return shares


def work(
    lengths: np.ndarray, shared: np.ndarray, targets: np.ndarray, rules: PackingRules
) -> np.ndarray:
    """What each sequence costs, given that its first `shared` inputs are already computed."""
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


def _micro_batch_bounds(lengths: np.ndarray, shared: np.ndarray, budget: int) -> list[int]:
    """Cut into runs within the budget, repeating the fewest tokens.

    A cut before sequence i repeats shared[i] tokens, so cuts fall between groups if they can.
    A run may grow to its longest sequence, or each late turn of an episode would be one by itself.
    """
    added = np.concatenate([[0], np.cumsum(lengths - shared)])
    cost = np.zeros(len(lengths) + 1)
    previous = np.zeros(len(lengths) + 1, dtype=np.int64)
    first = 0
    for stop in range(1, len(lengths) + 1):
        while not _fits(shared[first] + added[stop] - added[first], lengths[first:stop], budget):
            first += 1
        options = cost[first:stop] + shared[first:stop]
        if (sizes := shared[first:stop] + added[stop] - added[first:stop])[0] > budget:
            # A later start may leave the long sequence behind.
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


def _rank_bounds(
    lengths: np.ndarray, shared: np.ndarray, targets: np.ndarray, rules: PackingRules
) -> list[int]:
    """Cut into one run a rank, so that the busiest rank has the least work."""
    if rules.ranks == 1:
        return [0, len(lengths)]
    # Count the prefixes that the token budget will make some rank repeat.
    shared = shared.copy()
    shared[_micro_batch_bounds(lengths, shared, rules.token_budget)[:-1]] = 0
    done = np.concatenate([[0], np.cumsum(work(lengths, shared, targets, rules))])
    repeated = np.append(work(shared, np.zeros_like(shared), np.zeros_like(shared), rules), 0)

    def fill(capacity: float) -> list[int]:
        bounds = [0]
        for _ in range(rules.ranks):
            start = bounds[-1]
            stop = np.searchsorted(done, done[start] - repeated[start] + capacity, "right") - 1
            bounds.append(max(int(stop), start))
        return bounds

    too_small, enough = 0.0, float(done[-1])
    while enough - too_small > 0.5:
        capacity = (too_small + enough) / 2
        if fill(capacity)[-1] == len(lengths):
            enough = capacity
        else:
            too_small = capacity
    return fill(enough)


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
