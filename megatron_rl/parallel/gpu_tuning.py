"""Speed on a GPU, above all on one that has neither Transformer Engine nor Apex."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from megatron.core import utils
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.optimizer import clip_grads
from megatron.core.tensor_parallel import layers
from torch import Tensor

# Smaller tensors gain nothing, and each size of 0 or 1 would be compiled for itself.
LEAST_ELEMENTS_TO_FUSE = 2**16
RECOMPILE_LIMIT = 64

Result = TypeVar("Result")


def fused_on_gpus(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compiled once for all sizes of its first argument, so that it passes over that only once."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True, fullgraph=True))

    @functools.wraps(function)
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Result:
        is_large = tensor.numel() >= LEAST_ELEMENTS_TO_FUSE
        if not (tensor.is_cuda and is_large and min(len(tensor), tensor.shape[-1]) > 1):
            return function(tensor, *args, **kwargs)
        with compiling_freely():
            return compiled()(tensor, *args, **kwargs)

    return call


def compiling_freely() -> Any:
    """torch's own limit on compilations is low, and each thread has one, autograd's too."""
    return torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT)


@functools.cache
def replace_slow_fallbacks() -> None:
    """What Megatron does when it finds no compiled extension."""
    # Its gradient norm would read each tensor's on the host, and its clipping copy each.
    if clip_grads.l2_norm_impl is utils.local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = _l2_norm, _scale_in_place
    if not torch.cuda.is_available():
        return
    rope_utils._apply_rotary_pos_emb_bshd = fused_on_gpus(rope_utils._apply_rotary_pos_emb_bshd)
    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)
        layers._grad_accum_fusion_available = True


def _l2_norm(_: int, __: Tensor, tensor_lists: list[list[Tensor]], *___: Any) -> Any:
    # With no tensors, torch's zero is on the host.
    return torch.nn.utils.get_total_norm(tensor_lists[0]).reshape(1).cuda(), None


def _scale_in_place(_: int, __: Tensor, tensor_lists: list[list[Tensor]], scale: float) -> None:
    if tensor_lists[1]:
        torch._foreach_mul_(tensor_lists[1], scale)


def _accumulate(inputs: Tensor, d_outputs: Tensor, gradient: Tensor) -> None:
    """A matrix's gradient, added to its float32 buffer by the product that computes it."""
    left, right = d_outputs.flatten(0, -2).t(), inputs.flatten(0, -2)
    if not len(right):  # an expert that got no token
        return
    if right.dtype == gradient.dtype:
        gradient.addmm_(left, right)
    else:
        torch.addmm(gradient, left, right, out_dtype=gradient.dtype, out=gradient)
