"""Cut sorted sequences into micro-batches within the token budget."""

from itertools import pairwise

import numpy as np

from megatron_rl.batching.costs import work
from megatron_rl.batching.rules import PackingRules

# The assumed cost of one more micro-batch in tokens, on top of the prefix that it computes again.
MICRO_BATCH_OVERHEAD = 32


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


def plain_cost(lengths: np.ndarray, shared: np.ndarray, rules: PackingRules) -> float:
    """Return the cost of the micro-batches that `micro_batch_bounds` would cut, with no trunk."""
    return sum(
        micro_batch_cost(lengths[start:stop], shared[start:stop], 0, rules)
        for start, stop in pairwise(micro_batch_bounds(lengths, shared, rules.token_budget))
    )


def micro_batch_cost(
    lengths: np.ndarray, shared: np.ndarray, fork: int, rules: PackingRules
) -> float:
    """Return the `work` of one micro-batch's layers, with its padding and its overhead.

    Args:
        lengths: The number of input tokens of each of its sequences.
        shared: How many of those each shares with the sequence before it.
        fork: How many positions the first sequence reads from a trunk.
        rules: The padding and the cost model.
    """
    shared = np.append(fork, shared[1:])
    positions = int((lengths - shared).sum())
    attention = float(work(lengths, shared, np.zeros_like(lengths), rules).sum()) - positions
    if len(lengths) == 1 and not fork:
        attention *= rules.causal_attention_share
    return max(rules.padded(positions) + attention + MICRO_BATCH_OVERHEAD, rules.launch_cost)


def _fits(size: int, lengths: np.ndarray, budget: int) -> bool:
    return size <= budget or size <= lengths.max()


def shared_within_cuts(shared: np.ndarray, cuts: list[int]) -> np.ndarray:
    """Return a copy of `shared` in which each micro-batch's first sequence shares nothing."""
    within = shared.copy()
    within[cuts[:-1]] = 0
    return within
