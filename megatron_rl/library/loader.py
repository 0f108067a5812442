"""The rank-0 loader, without our trainer."""

import copy
import functools
import itertools
import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import torch.distributed as dist

from megatron_rl.batching.batch import Batch
from megatron_rl.batching.filters import Filter, FilterChain
from megatron_rl.config import AdvantageConfig
from megatron_rl.data.sample import Group, Sample
from megatron_rl.library.process_groups import borrow_control
from megatron_rl.library.tokens import TokenBatch
from megatron_rl.orchestrator.filtered import FilteredRollouts
from megatron_rl.runtime.errors import UserError, warn_once


class Step(NamedTuple):
    """What one data-parallel rank gets of one step."""

    micro_batches: list[TokenBatch]
    """Every rank gets equally many, at least one, and of the same shapes in the same order."""
    metrics: dict[str, float]
    """Rewards, lengths and each filter's count."""


class RolloutLoader:
    """Validates, filters and computes advantages on rank 0, and gives each rank its share.

    Build it and iterate it on every rank. Only rank 0 reads `groups`, and what it raises is
    raised everywhere. Under Megatron, ranks that hold one copy of the model get the same share.

    Micro-batches have `micro_batch_size` rows and the step's longest length. With
    `micro_batch_tokens`, each instead has as many rows of its own length as fit in that many
    positions, padding included. A longer sample goes alone.

    For SFT, pass `needs_rewards=False`: samples with no reward are then trained on too.
    """

    def __init__(
        self,
        groups: Iterable[Group] | None,
        *,
        groups_per_step: int = 8,
        micro_batch_size: int = 8,
        micro_batch_tokens: int | None = None,
        filters: Sequence[str | Filter] = (),
        advantage: AdvantageConfig | None = None,
        vocab_size: int | None = None,
        max_length: int | None = None,
        pad_to_multiple: int = 1,
        needs_rewards: bool = True,
    ) -> None:
        self._advantage = advantage or AdvantageConfig()
        self._needs_rewards = needs_rewards and self._advantage.estimator != "given"
        if self._advantage.estimator == "gae":
            raise UserError("gae needs a critic's values: call compute_advantages with yours")
        if min(groups_per_step, micro_batch_size, pad_to_multiple) < 1:
            raise UserError(
                "groups_per_step, micro_batch_size and pad_to_multiple must be at least 1"
            )
        if micro_batch_tokens is not None and micro_batch_tokens < 1:
            raise UserError(f"micro_batch_tokens must be at least 1, not {micro_batch_tokens}")
        self._token_budget = micro_batch_tokens
        self._groups = groups
        self._groups_per_step = groups_per_step
        self._filters = filters
        self._micro_batch_size = micro_batch_size
        self._multiple = pad_to_multiple
        self._limits = vocab_size, max_length
        self._control = borrow_control() if dist.is_initialized() else None

    def __iter__(self) -> Iterator[Step]:
        """A `Step` for each `groups_per_step` groups, until they run out. A collective."""
        control = self._control
        ranks = len(control.replicas) if control else 1
        steps = self._steps(ranks)

        def next_shares() -> Sequence[Step | None]:
            return next(steps, [None] * ranks)

        # Nothing here keeps a step, so its groups are freed when the caller lets go of it.
        yield from iter(lambda: control.scatter(next_shares) if control else next_shares()[0], None)

    def _steps(self, ranks: int) -> Iterator[Sequence[Step | None]]:
        if self._groups is None:
            raise UserError("rank 0 must be given the groups")
        source = iter(self._groups)
        filters = FilterChain(self._filters)
        chunks = iter(lambda: list(itertools.islice(source, self._groups_per_step)), [])
        yield from map(functools.partial(self._step, filters, ranks), chunks)

    def _step(self, filters: FilterChain, ranks: int, given: Sequence[Group]) -> list[Step]:
        """Filters work on copies, since they may mask a sample in place."""
        groups = [[_copy(sample) for sample in group] for group in given]
        originals = dict(zip(itertools.chain(*groups), itertools.chain(*given), strict=True))
        if self._control and self._control.size > 1:
            originals = {own: _sendable(original) for own, original in originals.items()}
        rollouts = FilteredRollouts(filters, *self._limits)
        rollouts.validate(groups)
        rollouts.filter(groups)
        batch = Batch(rollouts.survivors, self._needs_rewards)
        if masked := [each.origin for each in batch.sequences if each.sampling_mask is not None]:
            warn_once("only our trainer replays a sampling_mask, so ratios are biased", masked[0])
        batch.add_advantages(self._advantage)

        samples = sorted(batch.sequences, key=lambda each: -len(batch.sequences[each].tokens))
        # An empty step has nothing to correct, and must not fail for want of logprobs.
        columns = ["advantages"] + ["rollout_logprobs"] * (batch.has_logprobs or not samples)
        steps = [Step([], rollouts.metrics(batch.needs_rewards)) for _ in range(ranks)]
        lengths = [len(batch.sequences[sample].tokens) for sample in samples]
        for start, rows, length in self._shapes(lengths, ranks):
            for rank, step in enumerate(steps):
                own = samples[start + rank : start + rows * ranks : ranks]
                sequences = [(originals[sample], batch.sequences[sample]) for sample in own]
                step.micro_batches.append(TokenBatch.padded(sequences, rows, length, columns))
        return steps

    def _shapes(self, lengths: Sequence[int], ranks: int) -> Iterator[tuple[int, int, int]]:
        """For each round of micro-batches: its first sample, rows and length. `lengths` fall."""
        lengths = lengths or [1]
        start = 0
        while start < len(lengths):
            longest = lengths[0 if self._token_budget is None else start]
            rows = self._micro_batch_size
            length = math.ceil(longest / self._multiple) * self._multiple
            if self._token_budget is not None:
                left = math.ceil((len(lengths) - start) / ranks)
                rows = min(max(self._token_budget // length, 1), left)
            yield start, rows, length
            start += rows * ranks


def _copy(sample: Sample) -> Sample:
    """One level deep, which takes in its arrays and its metadata."""
    return Sample(
        **{field.name: copy.copy(getattr(sample, field.name)) for field in fields(Sample)}
    )


def _sendable(sample: Sample) -> Sample:
    """Metadata may hold what cannot travel to another rank, such as an open client."""
    try:
        pickle.dumps(sample.metadata)
    except Exception:  # whatever an object's own `__reduce__` raises
        return replace(sample, metadata={})
    return sample
