"""RMS norms, for when Transformer Engine's are not used."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.parallel.sharding import sum_over_sequence_shards


class RMSNorm(torch.nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.is_centred = eps, config.layernorm_zero_centered_gamma
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        sum_over_sequence_shards(self.weight, config)

    def forward(self, hidden: Tensor) -> Tensor:
        # Added in float32, which keeps all the digits of a small weight.
        return rms_norm(
            hidden, self.weight.float() + 1 if self.is_centred else self.weight, self.eps
        )


class OutputNorm(RMSNorm):
    """In the place of Megatron's bias-dropout-add: normalises what joins the residual."""

    def forward(self, *_: Any) -> Any:
        def add(
            output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, _: float
        ) -> Tensor:
            output, bias = output_and_bias
            return residual + RMSNorm.forward(self, output if bias is None else output + bias)

        return add


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    if hidden.is_cuda and hidden.dtype == weight.dtype:
        return F.rms_norm(hidden, weight.shape, weight, eps)
    return _LeanRMSNorm.apply(hidden, weight, eps)


class _LeanRMSNorm(torch.autograd.Function):
    """Keeps only its input for backward. Unfused, torch's also keeps a normalised copy."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(hidden.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        normed, d_output = hidden * scale, gradients[0].float()
        products = (d_output * normed).flatten(0, -2)
        along = (products @ weight.float()).view_as(scale) / len(weight)
        d_hidden = (d_output * weight).addcmul_(normed, along, value=-1).mul_(scale)
        d_weight = products.sum(dim=0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return d_hidden.to(hidden.dtype), d_weight, None
