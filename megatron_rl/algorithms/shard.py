"""The tokens that one rank owns, and the samples that they belong to."""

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

    def sum_per_sample(self, *columns: Tensor) -> Tensor:
        """[columns, samples] sums over whole samples, in one collective. No gradient."""
        values = torch.stack([column.detach().double() for column in columns])
        sums = values.new_zeros(len(columns), self.num_samples).index_add_(1, self.sample, values)
        return self.sum_over_shards(sums)
