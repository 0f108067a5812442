"""Which rank trains on what in a step, kept so that per-token results can find their way back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron_rl.batching.balance import PlannedPack, plan_update, work
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.tree import join_column
from megatron_rl.data.pack import Pack


class Update(NamedTuple):
    """One data-parallel rank's part of an update."""

    packs: list[Pack]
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


class StepPlan:
    def __init__(self, batch: Batch, updates: int, rules: PackingRules, reduction: str) -> None:
        self.batch, self._ranks, self._reduction = batch, rules.ranks, reduction
        self._rules = rules
        self._updates = [plan_update(sequences, rules) for sequences in batch.updates(updates)]

    def replica_batches(self) -> list[ReplicaBatch]:
        shares: list[ReplicaBatch] = [[] for _ in range(self._ranks)]
        for update in self._updates:
            packs = [[pack for pack, _ in planned] for planned in update]
            everyone = [pack for own in packs for pack in own]
            count = _denominator(everyone, self._reduction)
            tokens = sum(len(pack.tokens) for pack in everyone)
            for share, own in zip(shares, packs, strict=True):
                share.append(Update(own, count / max(tokens, 1), len(self.batch)))
        return shares

    def cost(self) -> tuple[int, float]:
        """The training pass's positions, padding included, and its useful FLOPs."""
        packs = [pack for rank in range(self._ranks) for pack, _ in self.packs_of(rank)]
        units = sum(work(p.lengths, p.shared, p.target_counts, self._rules).sum() for p in packs)
        return sum(pack.size for pack in packs), float(units * self._rules.flops_per_token)

    def take_values(self, reports: Sequence[RankValues]) -> None:
        planned = [self.packs_of(rank) for rank in range(self._ranks)]
        values = [[np.full(len(pack.target_token), np.nan) for pack, _ in own] for own in planned]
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
        return [
            [
                {name: join_column(sequences, name) for name in names}
                for _, sequences in self.packs_of(rank)
            ]
            for rank in range(self._ranks)
        ]

    def packs_of(self, rank: int) -> list[PlannedPack]:
        return [planned for update in self._updates for planned in update[rank]]


def _denominator(packs: Sequence[Pack], reduction: str) -> int:
    if reduction == "prompt_mean":
        return len({group for pack in packs for group in pack.groups.tolist()})
    return sum(len(p.target_token if reduction == "token_mean" else p.lengths) for p in packs)
