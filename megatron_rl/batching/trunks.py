"""Choose the trunks: the prefixes to keep across micro-batches, where that saves work.

`data/trunk.py` explains how a trunk is run. It costs one more forward pass over the prefix, and
saves computing that prefix again in each micro-batch of its tree.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megatron_rl.batching.cuts import micro_batch_bounds, micro_batch_cost, plain_cost
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.batching.tree import PlannedPack, build_pack, empty_pack, shared_lengths
from megatron_rl.data.placed_images import PlacedImage
from megatron_rl.data.trunk import Trunk, TrunkRole

# A trunk must save this share of its tree's work. It also takes memory, and its micro-batches
# differ in size, which a smaller gain would not repay.
MIN_SAVING = 0.1


class TrunkChoice(NamedTuple):
    """A run of the sorted sequences that share one trunk."""

    start: int
    stop: int
    forks: np.ndarray
    """This holds how many of the trunk's positions each of those sequences reads."""


def choose_trunks(
    sequences: Sequence[TrainingSequence],
    lengths: np.ndarray,
    shared: np.ndarray,
    cuts: Sequence[int],
    rules: PackingRules,
) -> list[TrunkChoice]:
    """Choose trunks for the trees that do not fit a micro-batch, the longest repeated prefix first.

    Args:
        sequences: The sequences, as `in_tree_order` sorts them.
        lengths: The number of input tokens of each sequence, [sequences].
        shared: How many of those it shares with the sequence before it, [sequences].
        cuts: The bounds of the micro-batches without any trunk, from `micro_batch_bounds`.
        rules: The packing rules.

    Returns:
        The trunks in the order of their sequences. No sequence has more than one.
    """
    repeated = np.zeros_like(shared)
    repeated[cuts[1:-1]] = shared[cuts[1:-1]]
    shortest = shortest_trunk(rules.token_budget)
    candidates = sorted(
        np.flatnonzero(repeated >= shortest).tolist(), key=lambda cut: -repeated[cut]
    )
    is_taken = np.zeros(len(shared), bool)
    is_tried = np.zeros(len(shared), bool)
    choices = []
    for cut in candidates:
        if is_tried[cut] or is_taken[cut - 1]:
            continue
        before, after = (
            _matches(range(first, end, step), shared, repeated, is_taken, shortest, rules)
            for first, end, step in ((cut - 1, -1, -1), (cut, len(shared), 1))
        )
        run = slice(cut - len(before), cut + len(after))
        is_tried[run] = True
        matches = np.array([*before[::-1], *after])
        forks = _forks(sequences[run], shared[run], matches, sequences[cut], rules)
        order, reader_shared = _reading_order(shared[run], forks)
        with_trunk = trunk_cost(lengths[run][order], reader_shared, forks[order], rules)
        if saves_work(with_trunk, plain_cost(lengths[run], shared[run], rules)):
            is_taken[run] = True
            choices.append(TrunkChoice(run.start, run.stop, forks))
    return sorted(choices, key=lambda choice: choice.start)


def shortest_trunk(budget: int) -> float:
    """Return the length below which a prefix is cheap to repeat in every full micro-batch."""
    return MIN_SAVING * budget


def branch_budget(length: int, budget: int) -> int:
    """Return the token budget of micro-batches that read a trunk of this length.

    The trunk counts towards the budget, so that it seldom raises the peak memory. It takes at most
    half, because small micro-batches run slowly.
    """
    return budget - min(length, budget // 2)


def branch_bounds(
    lengths: np.ndarray, shared: np.ndarray, forks: np.ndarray, rules: PackingRules
) -> list[int]:
    """Do what `micro_batch_bounds` does for sequences on a trunk, sorted by descending fork."""
    budget = branch_budget(int(forks[0]), rules.token_budget)
    return micro_batch_bounds(lengths - forks, shared - forks, budget)


def trunk_cost(
    lengths: np.ndarray, shared: np.ndarray, forks: np.ndarray, rules: PackingRules
) -> float:
    """Return the cost of sequences on a trunk, sorted by descending fork, with the trunk's own."""
    cuts = branch_bounds(lengths, shared, forks, rules)
    branches = sum(
        micro_batch_cost(lengths[start:stop], shared[start:stop], forks[start], rules)
        for start, stop in pairwise(cuts)
    )
    return _passes(rules) * micro_batch_cost(forks[:1], forks[:1], 0, rules) + branches


def saves_work(with_trunk: float, plain: float) -> bool:
    """Return whether the cost with a trunk is enough below the cost without one."""
    return with_trunk <= (1 - MIN_SAVING) * plain


def plan_trunk(
    sequences: Sequence[TrainingSequence],
    shared: np.ndarray,
    forks: np.ndarray,
    columns: Sequence[str],
    rules: PackingRules,
) -> list[PlannedPack]:
    """Return the micro-batches of the sequences of one `TrunkChoice`, in the order to run them."""
    order, shared = _reading_order(shared, forks)
    forks = forks[order]
    sequences = [sequences[index] for index in order]
    lengths = np.array([sequence.input_count for sequence in sequences])
    cuts = branch_bounds(lengths, shared, forks, rules)
    branches = [sequences[start:stop] for start, stop in pairwise(cuts)]
    return trunk_packs(branches, forks, columns, rules)


def trunk_packs(
    branches: Sequence[list[TrainingSequence]],
    forks: np.ndarray,
    columns: Sequence[str],
    rules: PackingRules,
) -> list[PlannedPack]:
    """Build a trunk's micro-batches, in the order to run them.

    Args:
        branches: The sequences of each micro-batch that reads the trunk.
        forks: The fork of each of those sequences, in one array. It must not ascend.
        columns: The names of the per-target columns.
        rules: The packing rules.
    """
    leader = branches[0][0]
    length = int(forks[0])
    trunk = Trunk(
        leader.inputs[:length],
        rules.padded(length),
        *np.unique(forks[forks > 0], return_counts=True),
        longest_sequence=max(sequence.input_count for part in branches for sequence in part),
        images=[image for image in leader.placed_images if image.positions[0] < length],
        filler_size=rules.padded(0),
    )

    def pass_over_trunk(role: TrunkRole) -> PlannedPack:
        pack = empty_pack(columns, role)
        pack.size = trunk.size
        pack.branches = [trunk.tokens]
        pack.routes = None if leader.routes is None else leader.routes[:length]
        pack.images = trunk.images
        pack.trunk = trunk
        return PlannedPack(pack, [])

    packs = [pass_over_trunk(TrunkRole.KEEP)]
    bounds = np.cumsum([len(part) for part in branches])
    for members, own_forks in zip(branches, np.split(forks, bounds[:-1]), strict=True):
        has_same_fork = np.diff(own_forks, prepend=-1) == 0
        shared = np.where(has_same_fork, shared_lengths(members), own_forks)
        pack = build_pack(members, shared, columns)
        pack.trunk = trunk
        pack.role = TrunkRole.READ
        packs.append(PlannedPack(pack, members))
    return [*packs, pass_over_trunk(TrunkRole.TRAIN)] if rules.has_backward else packs


def deepest_fork(sequence: TrainingSequence) -> int:
    """Return how many of a sequence's positions may lie on a trunk, which scores no target."""
    first_scored, _ = sequence.target_spans()[0]
    return int(_outside_images(np.array(first_scored), sequence.placed_images))


def _passes(rules: PackingRules) -> float:
    """Return the cost of a trunk's position, where that of any other position is 1."""
    return rules.forward_share + rules.has_backward


def _matches(
    walk: range,
    shared: np.ndarray,
    repeated: np.ndarray,
    is_taken: np.ndarray,
    shortest: float,
    rules: PackingRules,
) -> list[int]:
    """Walk away from a cut, and return how much of the cut's prefix each sequence has.

    The walk ends at a sequence that has too little of it, or that has a trunk already. It also ends
    before a side branch that is so large that it gains more from a trunk of its own.
    """
    # This is the index in `shared` that links a sequence with the one before it on the walk.
    link = int(walk.step < 0)
    match = int(shared[walk[0] + link])
    matches: list[int] = []
    side_branch_start = 0
    repeated_in_side_branch = 0
    for index in walk:
        with_previous = int(shared[index + link])
        if with_previous <= match:
            match = with_previous
            side_branch_start = len(matches)
            repeated_in_side_branch = 0
        elif repeated[index + link]:
            repeated_in_side_branch += with_previous - match
        if match < shortest or is_taken[index]:
            break
        own_trunk = match + (_passes(rules) - 1) * with_previous
        if repeated_in_side_branch > own_trunk and side_branch_start:
            return matches[:side_branch_start]
        matches.append(match)
    return matches


def _forks(
    sequences: Sequence[TrainingSequence],
    shared: np.ndarray,
    matches: np.ndarray,
    path: TrainingSequence,
    rules: PackingRules,
) -> np.ndarray:
    """Return the depth at which each sequence leaves a trunk along `path`, [sequences].

    All sequences of a side branch leave together, so that they still share the rest of it.
    """
    forks = np.minimum(matches, [deepest_fork(sequence) for sequence in sequences])
    side_branches = np.flatnonzero(np.append(True, shared[1:] <= matches[1:]))
    forks = np.minimum.reduceat(forks, side_branches)
    forks = forks.repeat(np.diff(side_branches, append=len(sequences)))
    forks = _outside_images(forks, path.placed_images)
    depths = np.unique(forks)
    if rules.max_forks is None or len(depths) <= rules.max_forks:
        return forks
    kept = depths[np.linspace(0, len(depths) - 1, rules.max_forks).astype(int)]
    return kept[kept.searchsorted(forks, "right") - 1]


def _outside_images(forks: np.ndarray, images: Sequence[PlacedImage]) -> np.ndarray:
    """Move each fork that lies within an image to its start, since its tokens belong together."""
    for image in images:
        first = image.positions[0]
        forks = np.where((first < forks) & (forks <= image.positions[-1]), first, forks)
    return forks


def _reading_order(shared: np.ndarray, forks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort sequences by descending fork, which continues the trunk's depth-first order.

    Returns:
        The indices in that order, and how much each sequence then shares with the one before it.
    """
    order = np.argsort(-forks, kind="stable")
    new_shared = forks[order]
    for place, (previous, index) in enumerate(pairwise(order), 1):
        if forks[previous] == forks[index]:
            new_shared[place] = shared[previous + 1 : index + 1].min()
    return order, new_shared
