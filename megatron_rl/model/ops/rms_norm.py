"""The RMS norm as a function of tensors, which families can use without Megatron."""

from typing import Any

import torch
from torch import Tensor

from megatron_rl.runtime.fusion import fused


def _unfused_rms_norm(hidden: Tensor, weight: Tensor, eps: float, is_centred: bool) -> Tensor:
    return _LeanRMSNorm.apply(hidden, weight.float() + 1 if is_centred else weight, eps)


@fused(token_arguments=1, unfused=_unfused_rms_norm)
def rms_norm(hidden: Tensor, weight: Tensor, eps: float, is_centred: bool) -> Tensor:
    """Apply an RMS norm to the last dimension of `hidden`, computing in float32.

    The result is scaled by `weight`, or by `1 + weight` if `is_centred`, and has `hidden`'s dtype.
    `weight` may have further dimensions, which match the last ones of `hidden`.
    """
    states = hidden.float()
    normalised = states * (states.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    scale = weight.float() + 1 if is_centred else weight.float()
    return (normalised * scale).to(hidden.dtype)


class _LeanRMSNorm(torch.autograd.Function):
    """An uncompiled RMS norm that saves no normalised copy of its input, as torch's does."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Return the RMS-normalised `hidden` times `weight`, saving one scale for each row."""
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(hidden.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `hidden` and `weight`, normalising `hidden` again."""
        hidden, weight, scale = ctx.saved_tensors
        normed = hidden * scale
        d_output = gradients[0].float()
        products = (d_output * normed).reshape(-1, *weight.shape)
        if weight.ndim == 1:  # A matrix product needs no temporary tensor.
            projection = products @ weight.float()
        else:
            projection = (products * weight).sum(dim=-1)
        projection = projection.view_as(scale) / weight.shape[-1]
        d_hidden = (d_output * weight).addcmul_(normed, projection, value=-1).mul_(scale)
        d_weight = products.sum(dim=0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return d_hidden.to(hidden.dtype), d_weight, None
