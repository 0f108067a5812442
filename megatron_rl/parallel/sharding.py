"""Who owns a token, and how the owners' sums become one gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from torch import Tensor

from megatron_rl.algorithms.shard import Shard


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

    def sum_over_shards(sums: Tensor) -> Tensor:
        if group.size() > 1:
            dist.all_reduce(sums, group=group)
        return sums

    return Shard(trainable, sample, num_samples, sum_over_shards, group.rank() == 0)


def finalize_gradients(chunks: Sequence[torch.nn.Module], count: Tensor, **kwargs: Any) -> None:
    """Megatron's `finalize_model_grads_func`, for counts that were taken on sequence shards.

    Megatron sums the count over DP and CP but not over TP. Here one all-reduce covers every
    rank, since each token has one owner and the other stages hold 0. The sum is clamped once.
    """
    finalize_model_grads(chunks, None, **kwargs)
    count = count.to(torch.int64, copy=True)
    dist.all_reduce(count)
    scale = 1.0 / count.clamp(min=1)
    for chunk in chunks:
        chunk.scale_gradients(scale)  # type: ignore[operator]
