"""The choice of layers: Transformer Engine's, else torch's with Apex's norm, else torch's."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.attention import tree_attention
from megatron_rl.model.microbatch import MicroBatch


@dataclass(frozen=True)
class Kernels:
    dtype: torch.dtype
    transformer_engine: bool
    apex: bool
    thd_attention: bool

    @classmethod
    def choose(cls, config: Config, model: Architecture) -> "Kernels":
        gpu = torch.cuda.is_available()
        dtype = {"auto": "bfloat16" if gpu else "float32"}.get(
            config.model.dtype, config.model.dtype
        )
        engine = gpu and _importable("transformer_engine.pytorch")
        # TE's fused THD kernels take only 16-bit inputs, and split a context in their own way.
        plain = not config.train.share_prefixes and config.parallel.context == 1
        return cls(
            dtype=getattr(torch, dtype),
            transformer_engine=engine,
            # The compiled extension, which the unrelated `apex` on PyPI does not have.
            apex=gpu and not engine and _importable("fused_layer_norm_cuda"),
            thd_attention=engine and plain and dtype == "bfloat16" and model.window is None,
        )

    def __str__(self) -> str:
        layers = "torch layers with Apex's norm" if self.apex else "torch layers"
        attention = "FlexAttention" if torch.cuda.is_available() else "blockwise SDPA"
        return ", ".join(
            [
                str(self.dtype).removeprefix("torch."),
                "Transformer Engine layers" if self.transformer_engine else layers,
                "Transformer Engine THD attention" if self.thd_attention else attention,
            ]
        )


# megatron-core 0.16 reads this name in its router, and defines it only with Transformer Engine.
vars(moe_utils).setdefault("te_general_gemm", None)


def _importable(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def layer_spec(model: Architecture, kernels: Kernels) -> ModuleSpec:
    experts = model.experts or None
    if kernels.transformer_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            num_experts=experts, moe_grouped_gemm=bool(experts), qk_layernorm=model.qk_norm
        )
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=experts)
        norm, parts = norm_class(kernels), spec.submodules
        parts.input_layernorm = parts.pre_mlp_layernorm = norm
        attention = parts.self_attention.submodules
        attention.q_layernorm = attention.k_layernorm = norm if model.qk_norm else IdentityOp
        if experts:
            # Transformer Engine fuses this norm only into a dense MLP. Use its name for it.
            del parts.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    attention = spec.submodules.self_attention.submodules
    if kernels.thd_attention:
        attention.core_attention = functools.partial(ThdAttention, attention.core_attention)
    else:
        attention.core_attention = functools.partial(TreeAttention, model)
    attention.linear_qkv = _with_bias(attention.linear_qkv, model.qkv_bias)
    attention.linear_proj = _with_bias(attention.linear_proj, model.attention_output_bias)
    return spec


def norm_class(kernels: Kernels) -> type:
    if kernels.transformer_engine:
        return importlib.import_module("megatron.core.extensions.transformer_engine").TENorm
    return ApexRMSNorm if kernels.apex else RMSNorm


def _with_bias(linear: Any, bias: bool) -> type:
    """Megatron has one switch for the biases of attention and MLP. Hugging Face has two."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        linear.__init__(self, *args, **kwargs | {"bias": bias})

    return type(linear.__name__, (linear,), {"__init__": __init__})


def sum_over_sequence_shards(parameter: Any, config: Any) -> None:
    """Tell Megatron that each TP rank's copy of this parameter sees only that rank's tokens."""
    parameter.sequence_parallel = config.sequence_parallel


class RMSNorm(torch.nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        sum_over_sequence_shards(self.weight, config)

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.is_cuda:
            return F.rms_norm(hidden, self.weight.shape, self.weight, self.eps)
        return _LeanRMSNorm.apply(hidden, self.weight, self.eps)


class _LeanRMSNorm(torch.autograd.Function):
    """Keeps only its input for backward. On a CPU, torch's also keeps the normalised copy."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = hidden.float().square().mean(dim=-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        normed, d_output = hidden * scale, gradients[0].float()
        products = (d_output * normed).flatten(0, -2)
        along = (products @ weight.float()).view_as(scale) / len(weight)
        d_hidden = (d_output * weight).addcmul_(normed, along, value=-1).mul_(scale)
        return d_hidden.to(hidden.dtype), products.sum(dim=0).to(weight.dtype), None


class ApexRMSNorm(RMSNorm):
    def forward(self, hidden: Tensor) -> Tensor:
        apex = importlib.import_module("apex.normalization.fused_layer_norm")
        return apex.fused_rms_norm_affine(hidden, self.weight, self.weight.shape, self.eps)


@dataclass
class BatchParams(PackedSeqParams):
    """Carries the micro-batch through Megatron's layers to attention, in recomputation too."""

    batch: MicroBatch | None = None


class TreeAttention(torch.nn.Module):
    def __init__(self, model: Architecture, *, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.window, self.scale = model.window_of(layer_number - 1), config.softmax_scale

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
        assert packed_seq_params.batch is not None
        if parallel_state.get_context_parallel_world_size() > 1:
            key, value = _gather_context(torch.cat([key, value], dim=1)).split(1, dim=1)
        inputs = query.squeeze(1), key.squeeze(1), value.squeeze(1)
        output = tree_attention(*inputs, packed_seq_params.batch.mask, self.window, self.scale)
        return output.reshape(len(query), 1, -1)


def _gather_context(local: Tensor) -> Tensor:
    """Every CP rank's positions, back in tree order. Backward is a reduce-scatter."""
    group = parallel_state.get_context_parallel_group()
    by_rank = tensor_parallel.gather_from_sequence_parallel_region(local, group=group)
    return by_rank.unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(0, 1)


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
        batch = packed_seq_params.batch
        assert batch is not None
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
