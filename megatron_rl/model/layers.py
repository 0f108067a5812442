"""Megatron's spec for a layer of a given shape, with attention that follows a prefix tree."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megatron_rl.model.attention import tree_attention
from megatron_rl.model.kernels import Kernels
from megatron_rl.model.kit import Kit, OwnMixer, Placed, shards_of
from megatron_rl.model.microbatch import MicroBatch
from megatron_rl.model.norms import OutputNorm, RMSNorm
from megatron_rl.model.shapes import Attention, Experts, Layer


def layer_spec(
    layer: Layer, config: TransformerConfig, kernels: Kernels, is_last: bool
) -> ModuleSpec:
    """`is_last` is for the whole model's last layer, and not for each stage's."""
    experts = layer.mlp.count if isinstance(layer.mlp, Experts) else None
    if kernels.transformer_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            num_experts=experts, moe_grouped_gemm=bool(experts), qk_layernorm=config.qk_layernorm
        )
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=experts, moe_grouped_gemm=False)
        norm, parts = norm_class(kernels), spec.submodules
        parts.input_layernorm = parts.pre_mlp_layernorm = norm
        attention = parts.self_attention.submodules
        attention.q_layernorm = attention.k_layernorm = norm if config.qk_layernorm else IdentityOp
        if experts:
            # Transformer Engine fuses this norm only into a dense MLP. Use its name for it.
            del parts.sharded_state_dict_keys_map["pre_mlp_layernorm."]
            parts.sharded_state_dict_keys_map["mlp.shared_experts.gate."] = (
                "mlp.shared_experts.gate_"
            )

    parts = spec.submodules
    if isinstance(layer.mixer, OwnMixer):
        parts.self_attention = ModuleSpec(_FamilysMixer, {"shape": layer.mixer})
        del parts.sharded_state_dict_keys_map["input_layernorm."]
    else:
        assert isinstance(layer.mixer, Attention)
        _follow_trees(parts.self_attention, layer.mixer, kernels)
    if layer.output_norm_names:
        sizes = {"config": config, "hidden_size": config.hidden_size}
        parts.self_attn_bda = parts.mlp_bda = ModuleSpec(
            OutputNorm, sizes | {"eps": config.layernorm_epsilon}
        )
    # A router's metrics and its balancing loss are over all positions.
    if is_last and not experts:
        spec.module = _LastLayer
    return spec


def norm_class(kernels: Kernels) -> type:
    if kernels.transformer_engine:
        return importlib.import_module("megatron.core.extensions.transformer_engine").TENorm
    return RMSNorm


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


@dataclass
class BatchParams(PackedSeqParams):
    """Carries the micro-batch through Megatron's layers to attention, in recomputation too."""

    batch: Any = None


class _LastLayer(TransformerLayer):
    """Nothing attends to its output, so its MLP runs only at the positions that score a target."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch: MicroBatch = kwargs["packed_seq_params"].batch
        self._rows = batch.scored_in_shard if self.config.sequence_parallel else batch.scored_in_all
        return super().forward(*args, **kwargs)

    def _forward_mlp(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scored = super()._forward_mlp(hidden.index_select(0, self._rows), *args, **kwargs)
        return hidden.index_copy(0, self._rows, scored)


class _FamilysMixer(torch.nn.Module):
    """Stands where Megatron's layer expects its attention."""

    def __init__(self, shape: OwnMixer, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.mixer = shape.build(Kit(config))

    def forward(self, hidden: Tensor, packed_seq_params: BatchParams, **_: Any) -> Any:
        return self.mixer(hidden, packed_seq_params.batch)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        return shards_of(self.mixer, prefix, sharded_offsets, metadata)


class _SelfAttention(SelfAttention):
    """Megatron's, with this layer's own RoPE, at each position's depth."""

    def __init__(self, *args: Any, shape: Attention, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._frequencies = Kit(self.config).constant(2 * shape.rope.frequencies)

    def forward(self, hidden: Tensor, **kwargs: Any) -> Any:
        angles = kwargs["packed_seq_params"].batch.depth[:, None, None, None] * self._frequencies
        return super().forward(hidden, **kwargs | {"rotary_pos_emb": angles})

    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> Any:
        """When ranks share a KV head, megatron-core 0.16 gives each the gates of all."""
        query, key, value, *gates = super().get_query_key_value_tensors(*args, **kwargs)
        for number, gate in enumerate(gates):
            shares = gate.split(query.shape[2], dim=2)
            gates[number] = shares[parallel_state.get_tensor_model_parallel_rank() % len(shares)]
        return query, key, value, *gates


class TreeAttention(Placed):
    def __init__(self, shape: Attention, *, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self._shape, self._kit = shape, Kit(config)
        self.softmax_offset = self._kit.split_by_head(shape.heads) if shape.sinks else None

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
        shape, rope, batch = self._shape, self._shape.rope, packed_seq_params.batch
        if rope.factor != 1 and rope.width < shape.head_dim:  # the scale has it for the whole head
            query = torch.cat(
                [query[..., : rope.width], query[..., rope.width :] / rope.factor**2], -1
            )
        context = self._kit.whole_context(key.squeeze(1), value.squeeze(1))
        output = tree_attention(
            query.squeeze(1),
            *context,
            batch.mask,
            shape.window,
            shape.whole_scale,
            self.softmax_offset,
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
