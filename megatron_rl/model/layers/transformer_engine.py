"""Megatron's Transformer Engine layer, with attention that follows a prefix tree."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megatron_rl.model.kernels import Kernels
from megatron_rl.model.layers.kit import Kit, Placed
from megatron_rl.model.microbatch import BatchParams, MicroBatch
from megatron_rl.model.ops.attention import tree_attention
from megatron_rl.model.shapes import Attention, Experts, Layer


def layer_spec(
    layer: Layer, config: TransformerConfig, kernels: Kernels, is_last: bool
) -> ModuleSpec:
    """Return the spec of one layer. `is_last` is true for the whole model's last layer only."""
    experts = layer.mlp.count if isinstance(layer.mlp, Experts) else None
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        num_experts=experts, moe_grouped_gemm=bool(experts), qk_layernorm=config.qk_layernorm
    )
    assert isinstance(layer.mixer, Attention)
    _follow_trees(spec.submodules.self_attention, layer.mixer, kernels)
    # A router's metrics and its balancing loss are over all positions.
    if is_last and not experts:
        spec.module = _LastLayer
    return spec


def norm_class() -> type:
    """Return Transformer Engine's norm, which is imported only if it is used."""
    return importlib.import_module("megatron.core.extensions.transformer_engine").TENorm


def _follow_trees(spec: ModuleSpec, shape: Attention, kernels: Kernels) -> None:
    spec.module, spec.params, parts = (
        _SelfAttention,
        spec.params | {"shape": shape},
        spec.submodules,
    )
    if kernels.thd_attention:
        parts.core_attention = functools.partial(ThdAttention, parts.core_attention)
    else:
        parts.core_attention = functools.partial(TreeAttention, shape)
    parts.linear_qkv = _with_bias(parts.linear_qkv, shape.qkv_bias)
    parts.linear_proj = _with_bias(parts.linear_proj, shape.output_bias)


def _with_bias(linear: Any, bias: bool) -> type:
    """Megatron has one switch for the biases of attention and MLP. Hugging Face has two."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        linear.__init__(self, *args, **kwargs | {"bias": bias})

    return type(linear.__name__, (linear,), {"__init__": __init__})


class _LastLayer(TransformerLayer):
    """Nothing attends to its output, so its MLP runs only at the positions that score a target."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch: MicroBatch = kwargs["packed_seq_params"].batch
        self._rows = batch.scored_in_shard if self.config.sequence_parallel else batch.scored_in_all
        return super().forward(*args, **kwargs)

    def _forward_mlp(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scored = super()._forward_mlp(hidden.index_select(0, self._rows), *args, **kwargs)
        return hidden.index_copy(0, self._rows, scored)


class _SelfAttention(SelfAttention):
    """Megatron's, with this layer's own RoPE, at each position's depth."""

    def __init__(self, *args: Any, shape: Attention, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._frequencies = Kit(self.config).constant(2 * shape.rope.frequencies)

    def forward(self, hidden: Tensor, **kwargs: Any) -> Any:
        angles = kwargs["packed_seq_params"].batch.depth[:, None, None, None] * self._frequencies
        return super().forward(hidden, **kwargs | {"rotary_pos_emb": angles})


class TreeAttention(Placed):
    """Stands where Megatron's attention expects its kernel."""

    def __init__(self, shape: Attention, *, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self._shape = shape
        self._kit = Kit(config)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *_: Any,
        packed_seq_params: BatchParams,
        **__: Any,
    ) -> Tensor:
        """[tokens, 1, heads, d] to [tokens, 1, heads x d]."""
        mask = packed_seq_params.batch.mask
        context = self._kit.whole_context(key.squeeze(1), value.squeeze(1))
        output = tree_attention(
            query.squeeze(1), *context, mask, self._shape.window, self._shape.whole_scale
        )
        return output.reshape(len(query), 1, -1)


class ThdAttention(torch.nn.Module):
    """Transformer Engine's attention over a pack in which nothing is shared."""

    def __init__(self, stock: Callable[..., torch.nn.Module], **kwargs: Any) -> None:
        super().__init__()
        self.stock = stock(**kwargs)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: Any,
        packed_seq_params: BatchParams,
        **kwargs: Any,
    ) -> Tensor:
        batch: MicroBatch = packed_seq_params.batch
        params = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=batch.root_starts,
            cu_seqlens_kv=batch.root_starts,
            max_seqlen_q=batch.longest_root,
            max_seqlen_kv=batch.longest_root,
        )
        inputs = (x.squeeze(1).contiguous() for x in (query, key, value))
        return self.stock(*inputs, *args, packed_seq_params=params, **kwargs).reshape(
            len(query), 1, -1
        )
