"""The rank-0 loader, without our trainer."""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch.distributed as dist

from megatron_rl.batching.batch import Batch
from megatron_rl.batching.filtered import FilteredRollouts
from megatron_rl.batching.filters import Filter, FilterChain
from megatron_rl.config import AdvantageConfig
from megatron_rl.data.sample import Group
from megatron_rl.library.tokens import TokenBatch
from megatron_rl.parallel.control import Control
from megatron_rl.runtime.errors import UserError


class Step(NamedTuple):
    micro_batches: list[TokenBatch]
    """This data-parallel rank's. Every rank gets equally many, and at least one, of one shape."""
    metrics: dict[str, float]
    """Rewards, lengths and each filter's count."""


class RolloutLoader:
    """Validates, filters and computes advantages on rank 0, and gives each rank its share.

    Build it and iterate it on every rank. Only rank 0 reads `groups`, and what it raises is
    raised everywhere. Under Megatron, ranks that hold one copy of the model get the same share.
    """

    def __init__(
        self,
        groups: Iterable[Group] | None,
        *,
        groups_per_step: int = 8,
        micro_batch_size: int = 8,
        filters: Sequence[str | Filter] = (),
        advantage: AdvantageConfig | None = None,
        vocab_size: int | None = None,
        max_length: int | None = None,
        pad_to_multiple: int = 1,
    ) -> None:
        self._advantage = advantage or AdvantageConfig()
        if self._advantage.estimator == "gae":
            raise UserError("gae needs a critic's values: call compute_advantages with yours")
        if min(groups_per_step, micro_batch_size, pad_to_multiple) < 1:
            raise UserError(
                "groups_per_step, micro_batch_size and pad_to_multiple must be at least 1"
            )
        self._groups, self._groups_per_step, self._filters = groups, groups_per_step, filters
        self._micro_batch_size, self._multiple = micro_batch_size, pad_to_multiple
        self._limits = vocab_size, max_length
        self._control = Control() if dist.is_initialized() else None
        if self._control:
            self._control.find_replicas(_data_parallel_rank())

    def __iter__(self) -> Iterator[Step]:
        control = self._control
        ranks = len(control.replicas) if control else 1
        steps = self._steps(ranks)

        def next_shares() -> Sequence[Step | None]:
            return next(steps, [None] * ranks)

        while step := control.scatter(next_shares) if control else next_shares()[0]:
            yield step

    def _steps(self, ranks: int) -> Iterator[Sequence[Step | None]]:
        if self._groups is None:
            raise UserError("rank 0 must be given the groups")
        source, filters = iter(self._groups), FilterChain(self._filters)
        while groups := list(itertools.islice(source, self._groups_per_step)):
            rollouts = FilteredRollouts(filters, *self._limits)
            rollouts.validate(groups)
            rollouts.filter(groups)
            batch = Batch(rollouts.survivors)
            batch.add_advantages(self._advantage)
            yield [Step(share, rollouts.metrics()) for share in self._deal(batch, ranks)]

    def _deal(self, batch: Batch, ranks: int) -> Iterator[list[TokenBatch]]:
        sequences = sorted(batch.sequences.values(), key=lambda each: -len(each.tokens))
        longest = len(sequences[0].tokens) if sequences else 1
        length = math.ceil(longest / self._multiple) * self._multiple
        # An empty step has nothing to correct, and must not fail for want of logprobs.
        columns = ["advantages"] + ["rollout_logprobs"] * (batch.has_logprobs or not sequences)
        size = self._micro_batch_size
        starts = range(0, max(math.ceil(len(sequences) / ranks), 1), size)
        for rank in range(ranks):
            own = sequences[rank::ranks]
            yield [
                TokenBatch.padded(own[start : start + size], size, length, columns)
                for start in starts
            ]


def _data_parallel_rank() -> int:
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron and megatron.model_parallel_is_initialized():
        return megatron.get_data_parallel_rank()
    return dist.get_rank()
