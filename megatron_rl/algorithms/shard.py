"""The tokens of a micro-batch that one rank owns, and per-sample sums across the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class PromptCounts(NamedTuple):
    """The per-group token counts that the `prompt_mean` reduction divides by.

    A group (the samples for one prompt) may be spread over several micro-batches and ranks.
    """

    tokens: Tensor
    """This tensor, [tokens], gives the number of counted tokens in each token's group."""
    count: Tensor  # type: ignore[assignment]
    """The number of groups with a counted token is here on one shard, and is 0 on all others."""


class Pairs(NamedTuple):
    """The preference pair of each token of a shard, for DPO. All of its tokens are trainable."""

    pair: Tensor
    """This tensor, [tokens], gives each token's row of `log_ratios`."""
    sign: Tensor
    """This tensor, [tokens], is 1 in a chosen response and -1 in a rejected one."""
    counts_pair: Tensor
    """This mask, [tokens], is true at one token of each pair, over all shards and micro-batches."""
    log_ratios: Tensor
    """This table, [pairs, 2], has the summed log-ratio of each chosen and each rejected response.

    All micro-batches of an update share it, and each fills in the responses that it holds.
    """


@dataclass(frozen=True)
class Shard:
    """The target tokens of a micro-batch that one rank owns.

    Under tensor or context parallelism, the other tokens of the same samples are on other ranks.
    """

    trainable: Tensor
    """This boolean mask, [tokens], marks the tokens that are trained on."""
    sample: Tensor
    """This tensor, [tokens], gives each token's sample. All shards number the samples alike."""
    num_samples: int
    all_reduce: Callable[[Tensor], Any] | None = None
    """This function sums a tensor in place over the shards. It is None for a single shard."""
    counts_samples: bool = True
    """This flag is true on exactly one of the shards, so that each sample is counted once."""
    all_trainable: bool = False
    """This flag says that `trainable` is all true, without making the host wait for the device."""
    prompts: PromptCounts | None = None
    """Only the `prompt_mean` reduction needs these counts."""
    pairs: Pairs | None = None
    """Only DPO needs the pairs."""

    def sum_over_shards(self, sums: Tensor) -> Tensor:
        """All-reduce `sums` in place over the micro-batch's shards, without a gradient."""
        if self.all_reduce is not None:
            self.all_reduce(sums)
        return sums

    def sample_sum(self, values: Tensor) -> Tensor:
        """Replace each token's value with the sum over its sample's trainable tokens on all ranks.

        This is a collective in both the forward and the backward pass.

        Args:
            values: A value for each token of this shard, [tokens].

        Returns:
            The sums, [tokens], with 0 at tokens that are not trainable.
        """
        if not values.is_floating_point():
            values = values.float()
        return _SampleSum.apply(values, self)


class _SampleSum(torch.autograd.Function):
    """The sum over each sample. It is a symmetric linear map, so backward is the same operation."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shard: Shard) -> Tensor:
        """Sum `values` over each sample in float64, and give every token its sample's sum."""
        ctx.shard = shard
        sums = values.new_zeros(shard.num_samples, dtype=torch.float64)
        sums.index_add_(0, shard.sample, values.double().where(shard.trainable, 0))
        # Other ranks own the remaining tokens of these samples, so the sums are all-reduced.
        return shard.sum_over_shards(sums).to(values.dtype)[shard.sample].where(shard.trainable, 0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        """Sum the incoming gradient over each sample, as the forward pass did with the values."""
        return _SampleSum.apply(gradients[0], ctx.shard), None


class SampleSums:
    """Per-sample sums of named per-token columns, over trainable tokens and with no gradient.

    The first read sums all columns in one all-reduce. If nothing is read, no collective runs. The
    column `trainable` is always present, and gives each sample's number of trainable tokens.
    """

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._columns = {"trainable": shard.trainable}
        self._sums: dict[str, Tensor] = {}

    def add(self, **columns: Tensor) -> None:
        """Register [tokens] tensors to be summed under their keywords. Call it before any read."""
        assert not self._sums, "the collective has already run"
        self._columns |= columns

    def __getitem__(self, name: str) -> Tensor:
        """Return the column's sum for each sample, as [samples] in float64."""
        if not self._sums:
            shard = self.shard
            values = torch.stack([column.detach().double() for column in self._columns.values()])
            sums = values.new_zeros(len(values), shard.num_samples)
            sums.index_add_(1, shard.sample, values.where(shard.trainable, 0))
            # All ranks that split a sample need the same sums, to mask and weight it alike.
            self._sums = dict(zip(self._columns, shard.sum_over_shards(sums), strict=True))
        return self._sums[name]
