"""Attention over a prefix tree, in which each query reads only the keys that an indexer chose.

The queries go through the attention kernel one chunk at a time, under a mask that is built from
their choices. The backward pass builds each mask again, so memory grows linearly with the tree.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_rl.data.pack import GPU_BLOCK
from megatron_rl.model.ops.attention import (
    TreeMask,
    block_mask_of,
    flex_masked_attention,
    tree_attention,
)
from megatron_rl.model.ops.cpu_attention import QueryBlock, blockwise_attention
from megatron_rl.model.ops.key_choice import ChosenKeys

QUERIES_PER_CHUNK = {"cpu": 256, "cuda": 4096}


def indexed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: TreeMask,
    chosen: ChosenKeys | None,
    scale: float,
) -> Tensor:
    """Attend from each query to those of its ancestors that it has chosen.

    Args:
        query: [this rank's queries, heads, key width].
        key: [tree positions, KV heads, key width].
        value: [tree positions, KV heads, value width].
        mask: The tree's shape.
        chosen: The choice of each of this rank's queries, or None if each gets all its ancestors.
        scale: The factor on the logits.

    Returns:
        [this rank's queries, heads, value width].
    """
    if chosen is None:
        if query.is_cpu:
            return tree_attention(query, key, value, mask, None, scale)
        # A GPU would compile a second kernel for that. So all queries choose one huge block.
        chosen = ChosenKeys(mask.depth.new_zeros(len(query), 1), block_size=len(key))
    inputs = (heads.contiguous() for heads in (query, key, value))
    return _IndexedAttention.apply(*inputs, chosen.blocks, chosen.block_size, mask, scale)


class _IndexedAttention(torch.autograd.Function):
    """The forward and backward passes of `indexed_attention`, which save only its inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: Tensor,
        block_size: int,
        mask: TreeMask,
        scale: float,
    ) -> Tensor:
        """Attend chunk by chunk."""
        ctx.save_for_backward(query, key, value, blocks)
        ctx.block_size = block_size
        ctx.mask = mask
        ctx.scale = scale
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for rows, keys, allowed in _chunks(mask, ChosenKeys(blocks, block_size)):
            inputs = (part.detach() for part in (query[rows], key[keys], value[keys]))
            output[rows] = _attend(*inputs, allowed=allowed, scale=scale)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Attend again for each chunk, and sum the gradients of the keys and values in float32."""
        query, key, value, blocks = ctx.saved_tensors
        d_output = gradients[0].contiguous()
        d_query = torch.empty_like(query)
        dtype = torch.promote_types(key.dtype, torch.float32)
        d_key = torch.zeros_like(key, dtype=dtype)
        d_value = torch.zeros_like(value, dtype=dtype)
        for rows, keys, allowed in _chunks(ctx.mask, ChosenKeys(blocks, ctx.block_size)):
            parts = query[rows], key[keys], value[keys]
            inputs = [part.detach().requires_grad_() for part in parts]
            with torch.enable_grad():
                output = _attend(*inputs, allowed=allowed, scale=ctx.scale)
            d_query[rows], d_keys, d_values = torch.autograd.grad(output, inputs, d_output[rows])
            d_key[keys] += d_keys
            d_value[keys] += d_values
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), None, None, None, None


def _chunks(mask: TreeMask, chosen: ChosenKeys) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each chunk's queries, the keys up to its last query, and its [queries, keys] mask.

    The chunks have about the same size. On a GPU, all lengths are multiples of FlexAttention's
    block, and never a single block, for which torch would compile another kernel.
    """
    device = mask.depth.device
    unit = GPU_BLOCK if device.type == "cuda" else 1
    units = len(mask.queries) // unit
    count = math.ceil(len(mask.queries) / QUERIES_PER_CHUNK[device.type])
    bounds = (units * number // count * unit for number in range(count + 1))
    for start, stop in itertools.pairwise(bounds):
        end = math.ceil((mask.queries[stop - 1] + 1) / unit) * unit
        queries = torch.arange(start, stop, device=device)[:, None]
        allowed = mask.allows(queries, torch.arange(end, device=device), None)
        allowed &= chosen._replace(blocks=chosen.blocks[start:stop]).includes(mask.depth[:end])
        yield slice(start, stop), slice(end), allowed


def _attend(*inputs: Tensor, allowed: Tensor, scale: float) -> Tensor:
    query, key, value = inputs
    if query.is_cpu:
        needed = allowed.any(dim=0).nonzero()[:, 0]
        bias = torch.where(allowed[:, needed], 0.0, -torch.inf)[:, None]
        block = QueryBlock(slice(None), needed, bias)
        return blockwise_attention(query, key, value, lambda: [block], scale, None)
    for axis in range(allowed.ndim):  # One compiled kernel then serves chunks of all sizes.
        torch._dynamo.maybe_mark_dynamic(allowed, axis)
    return flex_chunk_attention(query, key, value, allowed, scale)


def flex_chunk_attention(
    query: Tensor, key: Tensor, value: Tensor, allowed: Tensor, scale: float
) -> Tensor:
    """Attend by FlexAttention under a [queries, keys] mask, and skip its empty blocks."""
    by_block = allowed.unflatten(1, (-1, GPU_BLOCK)).unflatten(0, (-1, GPU_BLOCK))
    blocks = block_mask_of(
        by_block.any(dim=(1, 3)),
        by_block.all(dim=(1, 3)),
        lambda _, __, query_index, key_index: allowed[query_index, key_index],
    )
    return flex_masked_attention(query, key, value, blocks, scale)
