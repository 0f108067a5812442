"""The tokens that one rank owns, and sums over the samples that they belong to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Prompts(NamedTuple):
    """What `prompt_mean` must know of groups, whose tokens may lie on any rank."""

    tokens: Tensor
    """[tokens]: how many of each one's group count, in the whole update."""
    count: Tensor  # type: ignore[assignment]
    """The groups that have any, on one shard of the update. 0 on the others."""


@dataclass(frozen=True)
class Shard:
    """One rank's target tokens of a micro-batch. A sample's other tokens may be on other ranks."""

    trainable: Tensor
    """[tokens] bool."""
    sample: Tensor
    """[tokens]: each token's sample, numbered alike on every shard."""
    num_samples: int
    all_reduce: Callable[[Tensor], Any] | None = None
    """Sums in place over the shards, if there are several."""
    counts_samples: bool = True
    """True on exactly one of the shards, so that a sample is counted once."""
    all_trainable: bool = False
    """Known without a look at `trainable`, for which the host would have to wait."""
    prompts: Prompts | None = None

    def sum_over_shards(self, sums: Tensor) -> Tensor:
        """In place, over the ranks that split the micro-batch. A collective, with no gradient."""
        if self.all_reduce is not None:
            self.all_reduce(sums)
        return sums

    def sample_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its whole sample. A collective, in backward too."""
        if not values.is_floating_point():
            values = values.float()
        return _SampleSum.apply(values, self)


class _SampleSum(torch.autograd.Function):
    """A symmetric linear map, and so its own backward."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shard: Shard) -> Tensor:
        ctx.shard = shard
        sums = values.new_zeros(shard.num_samples, dtype=torch.float64)
        sums.index_add_(0, shard.sample, values.double().where(shard.trainable, 0))
        # [samples] is summed, since other ranks own the rest of each, and spread back to [tokens].
        return shard.sum_over_shards(sums).to(values.dtype)[shard.sample].where(shard.trainable, 0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _SampleSum.apply(gradients[0], ctx.shard), None


class SampleSums:
    """Per-token columns, summed over each whole sample's trainable tokens. No gradient.

    The first read sums them all in one collective. With no read, there is none.
    """

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._columns = {"trainable": shard.trainable}
        self._sums: dict[str, Tensor] = {}

    def add(self, **columns: Tensor) -> None:
        assert not self._sums, "the collective has already run"
        self._columns |= columns

    def __getitem__(self, name: str) -> Tensor:
        """[samples], in float64."""
        if not self._sums:
            shard = self.shard
            values = torch.stack([column.detach().double() for column in self._columns.values()])
            sums = values.new_zeros(len(values), shard.num_samples)
            sums.index_add_(1, shard.sample, values.where(shard.trainable, 0))
            # [columns, samples]: the ranks that split a sample must all judge it alike.
            self._sums = dict(zip(self._columns, shard.sum_over_shards(sums), strict=True))
        return self._sums[name]
