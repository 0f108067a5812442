"""Grouped-query self-attention over a prefix tree, between tensor-parallel linear layers."""

from typing import NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from megatron_rl.model.layers.key_chooser import KeyChooser
from megatron_rl.model.layers.kit import Kit
from megatron_rl.model.layers.rope import rotate, rotation_tables
from megatron_rl.model.microbatch import MicroBatch
from megatron_rl.model.ops.rms_norm import rms_norm
from megatron_rl.model.protocols import CarriedTensors
from megatron_rl.model.shapes import Attention
from megatron_rl.runtime.fusion import fused

# Megatron-LM's checkpoint keys for the parameters that it keeps in submodules.
CHECKPOINT_KEYS = {
    "self_attention.query_norm_weight": "self_attention.q_layernorm.weight",
    "self_attention.key_norm_weight": "self_attention.k_layernorm.weight",
    "self_attention.sinks": "self_attention.core_attention.softmax_offset",
}


class _Heads(NamedTuple):
    """The layout of one KV head's part of the QKV projection: queries, gates, key and value."""

    queries: int
    is_gated: bool
    first_query: int
    """If ranks share a KV head, this one takes `local_queries` queries from `first_query` on."""
    local_queries: int
    kv_projections: int = 2
    """There is only one projection if the key is also the value, and none if both are reused."""
    normalises_value: bool = False


class SelfAttention(torch.nn.Module):
    """Grouped-query self-attention for one layer, on this tensor-parallel rank's heads."""

    def __init__(self, shape: Attention, kit: Kit) -> None:
        super().__init__()
        self._shape = shape
        self._kit = kit
        self._frequencies = kit.constant(shape.rope.frequencies)
        self._axes = kit.constant(shape.rope.axes).long() if shape.rope.axes else None
        rank = parallel_state.get_tensor_model_parallel_rank()
        ranks = parallel_state.get_tensor_model_parallel_world_size()
        self._ranks_per_kv_head = max(ranks // shape.kv_heads, 1)
        self._shared_kv_head = rank // self._ranks_per_kv_head
        queries = shape.heads // shape.kv_heads
        local_queries = queries // self._ranks_per_kv_head
        first_query = rank % self._ranks_per_kv_head * local_queries
        kv_projections = len(shape.kv_projections)
        self._heads = _Heads(
            queries, shape.gated, first_query, local_queries, kv_projections, shape.value_norm
        )
        self._heads_per_group = queries * (1 + shape.gated) + kv_projections

        outputs = shape.kv_heads * self._heads_per_group * shape.head_dim
        self.linear_qkv = kit.column_parallel_linear(kit.hidden, outputs, shape.qkv_bias)
        self.query_norm_weight = (
            kit.head_shared_parameter(shape.head_dim) if shape.qk_norm else None
        )
        has_key_norm = shape.qk_norm and kv_projections
        self.key_norm_weight = kit.head_shared_parameter(shape.head_dim) if has_key_norm else None
        self.indexer = KeyChooser(shape.indexer, kit) if shape.indexer else None
        self.sinks = kit.head_parallel_parameter(shape.heads) if shape.sinks else None
        self.linear_proj = kit.row_parallel_linear(shape.heads * shape.head_dim, shape.output_bias)

    def forward(
        self, hidden: Tensor, batch: MicroBatch, carried: CarriedTensors
    ) -> tuple[Tensor, Tensor | None]:
        """Attend over the batch's prefix tree, given hidden states of [sequence shard, 1, hidden].

        Returns:
            The output, shaped like the input, and the output bias (or None) for the caller to add.
        """
        shape = self._shape
        cos, sin = self._rotation(batch)
        heads = self._split(self._project(hidden), cos, sin)
        query, key, value, *gate = self._with_shared_kv(heads, carried)
        inputs = query, key, value, batch, shape.scale
        if self.indexer:
            half = cos.shape[-1] // 2
            chosen = self.indexer(hidden, None, (cos[..., half:], sin[..., half:]), batch, carried)
            output = self._kit.attend_to_chosen(*inputs, chosen)
        else:
            output = self._kit.attend(*inputs, shape.window, self.sinks)
        if shape.gated:
            output = _gated(output, *gate)
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def _with_shared_kv(
        self, heads: tuple[Tensor, ...], carried: CarriedTensors
    ) -> tuple[Tensor, ...]:
        """Pass this layer's keys and values on, or fill in those of the layer that it reuses."""
        shape = self._shape
        name, width, *_ = shape.shared_kv
        if shape.shares_kv:
            carried[name] = torch.cat(heads[1:3], dim=-1)
        if shape.kv_source is None:
            return heads
        (query,) = heads
        reused = carried[name].reshape(len(query), -1, width)
        return query, *reused.split([shape.head_dim, shape.value_dim], dim=-1)

    def _rotation(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Return RoPE's cosines and sines, which layers with the same RoPE share within a pass."""
        rope = self._shape.rope
        cached = {} if batch.rotations is None else batch.rotations  # None in a recomputation
        if rope not in cached:
            positions = batch.depth
            if self._axes is not None and batch.coordinates is not None:
                positions = batch.coordinates.index_select(1, self._axes)
            cached[rope] = rotation_tables(positions, self._frequencies, rope.factor)
        return cached[rope]

    def _project(self, hidden: Tensor) -> Tensor:
        """Return [this CP rank's positions, this TP rank's KV heads, heads per group, width]."""
        projected, _ = self.linear_qkv(hidden)
        if self._ranks_per_kv_head > 1:
            # There are more tensor-parallel ranks than KV heads, so each has computed only a part
            # of one KV head's projection. Gather the parts, and keep that KV head's.
            projected = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(projected)
            projected = projected.chunk(self._shape.kv_heads, dim=-1)[self._shared_kv_head]
            projected = projected.contiguous()
        return projected.view(len(projected), -1, self._heads_per_group, self._shape.head_dim)

    def _split(self, projected: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        if not self._shape.rope.frequencies:
            return tuple(_separate(projected, self._heads))
        if self.query_norm_weight is None:
            return _rotated_heads(projected, cos, sin, self._heads)
        weights = self.query_norm_weight, self.key_norm_weight
        norm = self._kit.norm_epsilon, self._kit.norms_are_centred
        return _normalised_heads(projected, cos, sin, *weights, *norm, self._heads)


def _separate(projected: Tensor, heads: _Heads) -> list[Tensor]:
    """Return the queries, any keys and values, and any gates, each as [tokens, heads, d]."""
    query_parts = 1 + heads.is_gated
    parts = projected.split([heads.queries] * query_parts + [1] * heads.kv_projections, dim=2)
    query, *gate = (
        part.narrow(2, heads.first_query, heads.local_queries) for part in parts[:query_parts]
    )
    key_and_value = [parts[query_parts], parts[-1]] if heads.kv_projections else []
    return [part.flatten(1, 2) for part in (query, *key_and_value, *gate)]


@fused(token_arguments=3)
def _normalised_heads(
    projected: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor,
    key_weight: Tensor | None,
    eps: float,
    is_centred: bool,
    heads: _Heads,
) -> tuple[Tensor, ...]:
    """Separate the heads, and normalise and rotate the queries and the keys."""
    query, *others = _separate(projected, heads)
    query = rotate(_head_norm(query, query_weight, eps, is_centred), cos, sin)
    if key_weight is None:
        return (query,)
    key, value, *gate = others
    key = rotate(_head_norm(key, key_weight, eps, is_centred), cos, sin)
    if heads.normalises_value:
        value = rms_norm(value, value.new_ones(value.shape[-1]), eps, False)
    return query, key, *(part.contiguous() for part in (value, *gate))


def _head_norm(heads: Tensor, weight: Tensor, eps: float, is_centred: bool) -> Tensor:
    """Apply an RMS norm with one weight to each of [tokens, heads, d]."""
    if torch.compiler.is_compiling() and heads.shape[1] > 1:
        # The weight's gradient is then summed over each token's heads first. A GPU takes several
        # times as long for one sum over all tokens and heads.
        weight = weight.float().expand(len(heads), 1, -1)
    return rms_norm(heads, weight, eps, is_centred)


@fused(token_arguments=3, is_linear=True)
def _rotated_heads(
    projected: Tensor, cos: Tensor, sin: Tensor, heads: _Heads
) -> tuple[Tensor, ...]:
    """Separate the heads, and rotate the queries and the keys."""
    query, key, *value_and_gate = _separate(projected, heads)
    return (
        rotate(query, cos, sin),
        rotate(key, cos, sin),
        *(part.contiguous() for part in value_and_gate),
    )


@fused(token_arguments=2)
def _gated(output: Tensor, gate: Tensor) -> Tensor:
    return (output * gate.float().sigmoid()).to(output.dtype)
