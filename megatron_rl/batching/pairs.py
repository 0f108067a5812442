"""Pack preference pairs for DPO, so that a pair's prompt is computed once.

A pair is a group of two samples with the same prompt: the chosen response, and then the rejected
one. Each response's gradient depends on the other's logprobs, so both go to the same data-parallel
rank, and into the same micro-batch if they fit, with the prompt as a trunk if need be. Otherwise
the pair is *split*. Its shorter response then goes into one of the rank's last micro-batches, which
get an extra forward pass in advance.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, groupby, pairwise

import numpy as np

from megatron_rl.batching.balance import pad_shares, rank_bounds
from megatron_rl.batching.cuts import micro_batch_bounds, plain_cost, shared_within_cuts
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.batching.tree import PlannedPack, build_pack, in_tree_order, shared_lengths
from megatron_rl.batching.trunks import (
    branch_bounds,
    branch_budget,
    deepest_fork,
    saves_work,
    trunk_cost,
    trunk_packs,
)
from megatron_rl.data.sample import Group
from megatron_rl.data.validation import raise_if_invalid

COUNTS_PAIR_COLUMN = "counts_pair"
"""This column is 1 at one token of each pair, in the last micro-batch that holds a part of it."""

_Unit = list[TrainingSequence]
"""A unit is sequences that no cut may separate: a whole pair, or one response of a split pair."""


def check_pairs(groups: Iterable[Group]) -> None:
    """Raise a `UserError` that lists the groups which are not preference pairs, if any."""
    problems = []
    for number, group in enumerate(groups):
        name = (group[0].origin if group else "") or f"group {number}"
        if len(group) != 2:
            problems.append(
                f"{name}: dpo needs a group of two samples, the chosen response and then the "
                f"rejected one, and this group has {len(group)}"
            )
        elif group[0] is group[1]:
            problems.append(f"{name}: a pair holds the same sample twice")
        elif not np.array_equal(group[0].prompt_ids, group[1].prompt_ids):
            problems.append(f"{name}: the two samples of a pair must have the same prompt_ids")
        elif group[0].images != group[1].images:
            problems.append(f"{name}: the two samples of a pair must have the same images")
    raise_if_invalid(problems)


def plan_pairs(
    pairs: Sequence[Sequence[TrainingSequence]], rules: PackingRules
) -> tuple[list[list[PlannedPack]], int]:
    """Pack the pairs of one optimizer update into micro-batches for every data-parallel rank.

    This also sets each sequence's advantage, to 1 if it is chosen and to -1 if it is rejected.

    Args:
        pairs: The chosen and the rejected sequence of each pair.
        rules: The number of ranks, the token budget, the padding and the cost model.

    Returns:
        An equally long list of micro-batches for each rank, and how many micro-batches at the end
        of each list need the extra forward pass.
    """
    for chosen, rejected in pairs:
        _set_side(chosen, 1)
        _set_side(rejected, -1)
    ordered = sorted(map(in_tree_order, pairs), key=lambda pair: pair[0].key_bytes)
    sizes, shared = _sizes(ordered, rules)
    targets = np.array([sum(len(half.trainable_positions) for half in pair) for pair in ordered])

    cuts = micro_batch_bounds(sizes, shared, rules.token_budget)
    computed_before = shared_within_cuts(shared, cuts)
    columns = list(pairs[0][0].per_target) if pairs else []
    shares = [
        _plan_share(ordered[start:stop], columns, rules)
        for start, stop in pairwise(rank_bounds(sizes, computed_before, targets, rules))
    ]
    early, late = (pad_shares(list(part), columns, rules) for part in zip(*shares, strict=True))
    return [first + last for first, last in zip(early, late, strict=True)], len(late[0])


def _plan_share(
    pairs: Sequence[_Unit], columns: Sequence[str], rules: PackingRules
) -> tuple[list[PlannedPack], list[PlannedPack]]:
    """Return one rank's micro-batches: those that run once, and those also scored in advance."""
    with_trunks: list[PlannedPack] = []
    early: list[_Unit] = []
    late: list[_Unit] = []
    for _, group in groupby(pairs, key=_prompt):
        same_prompt = list(group)
        for pair in same_prompt:
            _shorter_and_longer(pair)[0].per_target[COUNTS_PAIR_COLUMN][0] = 1
        whole, halves = _split_large_pairs(same_prompt, rules)
        if packs := _with_prompt_as_trunk(same_prompt, whole, halves, columns, rules):
            with_trunks += packs
        else:
            early += whole
            late += halves
    return with_trunks + _pack_units(early, columns, rules), _pack_units(late, columns, rules)


def _split_large_pairs(
    pairs: Sequence[_Unit], rules: PackingRules
) -> tuple[list[_Unit], list[_Unit]]:
    """Return the units that run once, and the responses that must be scored in advance."""
    early = []
    late = []
    for pair, size in zip(pairs, _sizes(pairs, rules)[0], strict=True):
        shorter, longer = _shorter_and_longer(pair)
        if size <= max(rules.token_budget, longer.input_count):
            early.append(pair)
        else:
            early.append([longer])
            late.append([shorter])
    return early, late


def _with_prompt_as_trunk(
    pairs: Sequence[_Unit],
    early: Sequence[_Unit],
    late: Sequence[_Unit],
    columns: Sequence[str],
    rules: PackingRules,
) -> list[PlannedPack]:
    """Pack pairs with one prompt on a trunk, or return nothing if `early` and `late` are better."""
    if not rules.share_prefixes or (len(pairs) == 1 and not late):
        return []
    forks = np.full(len(pairs), _prompt_length(pairs[0]))
    fork = int(forks[0])
    sizes, shared = _sizes(pairs, rules)
    shared[0] = fork
    plain = plain_cost(*_sizes(early, rules), rules)
    plain += (1 + rules.forward_share) * plain_cost(*_sizes(late, rules), rules)
    fits = sizes.max() - fork <= branch_budget(fork, rules.token_budget)
    if not (fits and saves_work(trunk_cost(sizes, shared, forks, rules), plain)):
        return []
    cuts = branch_bounds(sizes, shared, forks, rules)
    branches = [list(chain(*pairs[start:stop])) for start, stop in pairwise(cuts)]
    return trunk_packs(branches, forks.repeat(2), columns, rules)


def _prompt_length(pair: _Unit) -> int:
    """Return how many positions of a pair can be a trunk."""
    return min(*map(deepest_fork, pair), int(shared_lengths(pair)[1]))


def _prompt(pair: _Unit) -> bytes:
    return pair[0].input_keys[: _prompt_length(pair)].tobytes()


def _shorter_and_longer(pair: _Unit) -> _Unit:
    return sorted(pair, key=lambda sequence: sequence.input_count)


def _set_side(sequence: TrainingSequence, sign: int) -> None:
    targets = len(sequence.trainable_positions)
    sequence.per_target["advantages"] = np.broadcast_to(np.float32(sign), targets)
    sequence.per_target[COUNTS_PAIR_COLUMN] = np.zeros(targets, np.float32)
    # The margin compares two models over the whole vocabulary, however a response was sampled.
    sequence.sampling_mask = None


def _shared(sequences: Sequence[TrainingSequence], rules: PackingRules) -> np.ndarray:
    return shared_lengths(sequences) * rules.share_prefixes


def _sizes(units: Sequence[_Unit], rules: PackingRules) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's positions, and how many it shares with the unit before, both [units]."""
    sizes = [
        sum(sequence.input_count for sequence in unit) - _shared(unit, rules).sum()
        for unit in units
    ]
    counts = np.array([len(unit) for unit in units], dtype=np.int64)
    first_sequences = counts.cumsum() - counts
    return np.array(sizes, dtype=np.int64), _shared(list(chain(*units)), rules)[first_sequences]


def _pack_units(
    units: Sequence[_Unit], columns: Sequence[str], rules: PackingRules
) -> list[PlannedPack]:
    """Cut one rank's units into micro-batches within the token budget."""
    packs = []
    for start, stop in pairwise(micro_batch_bounds(*_sizes(units, rules), rules.token_budget)):
        members = list(chain(*units[start:stop]))
        packs.append(PlannedPack(build_pack(members, _shared(members, rules), columns), members))
    return packs
