"""Which rank trains on what in a step, kept so that per-token results can find their way back."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from megatron_rl.batching.balance import PlannedPack, plan_update, work
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.flat import split_off_flat
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.tree import join_column
from megatron_rl.data.pack import Pack


class Update(NamedTuple):
    """One data-parallel rank's part of an update."""

    packs: list[Pack]
    with_backward: int
    """How many of them, from the first, get a backward pass. The same on every rank."""
    count_per_token: float
    """The whole update's denominator before any off-policy mask, over its packed tokens."""
    groups: int
    """The step's."""


ReplicaBatch = list[Update]

Columns = list[dict[str, np.ndarray]]
"""Per-target values for each pack of a share, update after update."""


class RankValues(NamedTuple):
    """A number for each target that one rank owns, such as the critic's value."""

    replica: int
    packs: list[tuple[np.ndarray, np.ndarray]]
    """For each pack, as in `Columns`: indices into its targets, and their values."""


class Cost(NamedTuple):
    """Of a step's training passes. Positions include padding, and FLOPs do not."""

    computed_tokens: int = 0
    backward_tokens: int = 0
    flops: float = 0.0


class StepPlan:
    """Each update's packs, rank by rank."""

    def __init__(self, batch: Batch, updates: int, rules: PackingRules, reduction: str) -> None:
        self.batch, self._ranks, self._reduction = batch, rules.ranks, reduction
        self._rules, self._flat_rules = rules, rules.forward_only or rules
        # The ranks make the two kinds of pass one after the other, so each is balanced by itself.
        kinds = (split_off_flat(sequences, rules) for sequences in batch.updates(updates))
        self._updates = [
            (plan_update(trained, rules), plan_update(flat, self._flat_rules))
            for trained, flat in kinds
        ]

    def replica_batches(self) -> list[ReplicaBatch]:
        """What each data-parallel rank is sent."""
        shares: list[ReplicaBatch] = [[] for _ in range(self._ranks)]
        for trained, flat in self._updates:
            packs = [[pack for pack, _ in trained[n] + flat[n]] for n in range(self._ranks)]
            everyone = [pack for own in packs for pack in own]
            count = _denominator(everyone, self._reduction)
            tokens = sum(pack.filled for pack in everyone)
            for share, own in zip(shares, packs, strict=True):
                share.append(Update(own, len(trained[0]), count / max(tokens, 1), len(self.batch)))
        return shares

    def cost(self) -> Cost:
        """Over all ranks."""
        trained, flat = (chain(*kind) for kind in zip(*self._updates, strict=True))
        backward_tokens, flops = _cost(trained, self._rules)
        flat_tokens, flat_flops = _cost(flat, self._flat_rules)
        return Cost(backward_tokens + flat_tokens, backward_tokens, flops + flat_flops)

    def take_values(self, reports: Sequence[RankValues]) -> None:
        """Give each sequence its `values`, from the ranks that own its targets."""
        planned = [self.packs_of(rank) for rank in range(self._ranks)]
        values = [[np.full(pack.target_counts.sum(), np.nan) for pack, _ in own] for own in planned]
        for replica, packs in reports:
            # Ranks before the last stage report no packs.
            for whole, (indices, part) in zip(values[replica], packs, strict=False):
                whole[indices] = part
        for own, own_values in zip(planned, values, strict=True):
            for (pack, sequences), whole in zip(own, own_values, strict=True):
                parts = np.split(whole, np.cumsum(pack.target_counts))[:-1]
                for sequence, part in zip(sequences, parts, strict=True):
                    sequence.per_target["values"] = part

    def columns(self, *names: str) -> list[Columns]:
        """For each replica: columns that were not known when its packs were sent."""
        return [
            [
                {name: join_column(sequences, name) for name in names}
                for _, sequences in self.packs_of(rank)
            ]
            for rank in range(self._ranks)
        ]

    def packs_of(self, rank: int) -> list[PlannedPack]:
        """In the order of that rank's `ReplicaBatch`."""
        return [each for trained, flat in self._updates for each in trained[rank] + flat[rank]]


def _denominator(packs: Sequence[Pack], reduction: str) -> int:
    if reduction == "prompt_mean":
        return len({group for pack in packs for group in pack.groups.tolist()})
    if reduction == "token_mean":
        return sum(int(pack.target_counts.sum()) for pack in packs)
    return sum(len(pack.lengths) for pack in packs)


def _cost(shares: Iterable[list[PlannedPack]], rules: PackingRules) -> tuple[int, float]:
    packs = [pack for share in shares for pack, _ in share]
    units = sum(work(p.lengths, p.shared, p.target_counts, rules).sum() for p in packs)
    return sum(pack.size for pack in packs), float(units * rules.flops_per_token)
