"""Who owns a token, and how the owners' sums become one gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from torch import Tensor

from megatron_rl.algorithms.shard import Prompts, Shard


def owned_span(length: int) -> slice:
    """This TP rank's sequence shard, within its CP rank's `length` positions.

    Without sequence parallelism the split is the same, though every rank holds every position.
    """
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    rank = parallel_state.get_tensor_model_parallel_rank()
    return slice(length * rank // ranks, length * (rank + 1) // ranks)


def sequence_shard(trainable: Tensor, sample: Tensor, num_samples: int) -> Shard:
    """A shard whose samples continue on the other TP x CP ranks."""
    group = parallel_state.get_tensor_and_context_parallel_group()
    all_reduce = functools.partial(dist.all_reduce, group=group) if group.size() > 1 else None
    return Shard(trainable, sample, num_samples, all_reduce, group.rank() == 0)


def count_by_prompt(
    groups: Sequence[Tensor], counted: Sequence[Tensor], size: int
) -> list[Prompts]:
    """For each micro-batch of an update, from its owned tokens' groups and which of them count.

    A group's tokens may lie on any rank, so all take part. Earlier stages count none.
    """
    tokens = groups[0].new_zeros(size)
    for group, own in zip(groups, counted, strict=False):
        tokens.index_add_(0, group, own.long())
    dist.all_reduce(tokens)
    # The world's last rank is on the last stage in every layout.
    count = (tokens > 0).sum() * (dist.get_rank() == dist.get_world_size() - 1)
    return [Prompts(tokens[group], count * (number == 0)) for number, group in enumerate(groups)]


def sum_over_sequence_shards(parameter: Any, config: Any) -> None:
    """Tell Megatron that each TP rank's copy of this parameter sees only that rank's tokens."""
    parameter.sequence_parallel = config.sequence_parallel


def sum_over_tensor_ranks(parameter: Any) -> Any:
    """Each TP rank's copy of this parameter serves only that rank's heads, with SP or without."""
    parameter.serves_own_heads = True
    return parameter


def finalize_gradients(
    chunks: Sequence[torch.nn.Module], count: Tensor, flat_count: Tensor | int = 0, **kwargs: Any
) -> None:
    """Megatron's `finalize_model_grads_func`, for counts that were taken on sequence shards.

    Megatron sums the count over DP and CP but not over TP. Here one all-reduce covers every
    rank, since each token has one owner and the other stages hold 0. The sum is clamped once.
    `flat_count` is from this rank's micro-batches that had no backward pass.
    """
    finalize_model_grads(chunks, None, **kwargs)
    _sum_over_heads(chunks)
    count = count.long() + flat_count
    dist.all_reduce(count)
    scale = 1.0 / count.clamp(min=1)
    for chunk in chunks:
        chunk.scale_gradients(scale)  # type: ignore[operator]


def _sum_over_heads(chunks: Sequence[Any]) -> None:
    """TP ranks have buffers of one layout, so their DP shards of a gradient match."""
    group = parallel_state.get_tensor_model_parallel_group()
    parameters = (parameter for chunk in chunks for parameter in chunk.parameters())
    gradients = [
        each.main_grad.view(-1)
        for each in (parameters if group.size() > 1 else ())
        if each.requires_grad and hasattr(each, "serves_own_heads")
    ]
    if gradients:
        dist.all_reduce(joined := torch.cat(gradients), group=group)
        torch._foreach_copy_(gradients, joined.split([len(each) for each in gradients]))
