"""The tokens that one rank owns, and sums over the samples that they belong to."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """One rank's target tokens of a micro-batch. A sample's other tokens may be on other ranks."""

    trainable: Tensor
    """[tokens] bool."""
    sample: Tensor
    """[tokens]: each token's sample, numbered alike on every shard."""
    num_samples: int
    sum_over_shards: Callable[[Tensor], Tensor] = lambda sums: sums
    counts_samples: bool = True
    """True on exactly one of the shards, so that a sample is counted once."""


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
            self._sums = dict(zip(self._columns, shard.sum_over_shards(sums), strict=True))
        return self._sums[name]
