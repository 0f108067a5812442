"""Adding weight gradients straight into DDP's float32 buffer, without Apex.

Otherwise each micro-batch would make a gradient of every whole matrix, and DDP would then add it.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import layers
from torch import Tensor

from megatron_rl.parallel.cpu_tuning import suits_onednn
from megatron_rl.runtime.fusion import empty_gradient


def accumulate_gradients_in_place() -> None:
    """Give Megatron's linear layers and its embedding these kernels, for the whole process."""
    layers.F = SimpleNamespace(**vars(F) | {"embedding": _embedding})
    kernels = SimpleNamespace(
        wgrad_gemm_accum_fp32=_add_weight_gradient, wgrad_gemm_accum_fp16=_add_weight_gradient
    )
    layers.fused_weight_gradient_mlp_cuda = kernels
    layers._grad_accum_fusion_available = True


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`, which may be float32 where the two are bfloat16."""
    if total.is_cuda and total.dtype != left.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif total.dtype == left.dtype and not (total.is_cpu and suits_onednn(left, right)):
        total.addmm_(left, right)
    else:
        total += left @ right


def whole_linear(inputs: Tensor, weight: Tensor, in_float32: bool = False) -> Tensor:
    """Return `inputs @ weight.T` for a matrix that TP does not split.

    With `in_float32`, the result is not rounded to the dtype of the two.
    """
    outputs = _WholeLinear.apply(inputs.flatten(0, -2), weight, in_float32)
    return outputs.view(*inputs.shape[:-1], len(weight))


class _WholeLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, in_float32: bool) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.total = getattr(weight, "main_grad", None)
        if not in_float32 or inputs.dtype == torch.float32:
            return inputs @ weight.t()
        if inputs.is_cuda:
            return torch.mm(inputs, weight.t(), out_dtype=torch.float32)
        return inputs.float() @ weight.float().t()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        d_outputs = gradients[0].to(weight.dtype)
        d_weight = None
        if ctx.needs_input_grad[1] and ctx.total is None:
            d_weight = d_outputs.t() @ inputs
        elif ctx.needs_input_grad[1]:
            add_product(ctx.total, d_outputs.t(), inputs)
            d_weight = empty_gradient(weight)
        return d_outputs @ weight, d_weight, None


def _add_weight_gradient(inputs: Tensor, d_outputs: Tensor, total: Tensor) -> None:
    add_product(total, d_outputs.flatten(0, -2).t(), inputs.flatten(0, -2))


def _embedding(ids: Tensor, weight: Tensor) -> Tensor:
    if hasattr(weight, "main_grad"):
        return _Embedding.apply(ids, weight)
    return F.embedding(ids, weight)


class _Embedding(torch.autograd.Function):
    """Its backward pass touches only the rows of the ids that occurred."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Any) -> Tensor:
        ctx.save_for_backward(ids, weight)
        ctx.total = weight.main_grad
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        ids, weight = ctx.saved_tensors
        ctx.total.index_add_(0, ids.flatten(), gradients[0].flatten(0, -2).to(ctx.total.dtype))
        return None, empty_gradient(weight)
