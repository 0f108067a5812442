"""Rotary position embeddings, at each position's depth in the prefix tree."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.runtime.fusion import fused


def rotation_tables(depth: Tensor, frequencies: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    """Return the cosines and signed sines that `rotate` takes, each [tokens, 1, rotated width]."""
    angles = depth[:, None, None] * frequencies
    cos = angles.cos() * factor
    sin = angles.sin() * factor
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def _unfused_rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    return _Rotation.apply(heads, cos[..., half:].to(heads.dtype), sin[..., half:].to(heads.dtype))


@fused(token_arguments=3, unfused=_unfused_rotate, is_linear=True)
def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate [tokens, heads, d]. Each number is paired with the one half the tables' width away.

    If the tables are narrower than a head, the end of each head stays as it is.
    """
    width = cos.shape[-1]
    pairs = heads[..., :width]
    partners = pairs.roll(width // 2, dims=-1) * sin
    # Padding fuses with a norm before it, where concatenating would not.
    rest = 0, heads.shape[-1] - width
    return (heads * F.pad(cos, rest, value=1.0) + F.pad(partners, rest)).to(heads.dtype)


class _Rotation(torch.autograd.Function):
    """Writes straight into its output. Without a compiler, `rotate` would make five copies."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        output = heads.new_empty(heads.shape)
        half = cos.shape[-1]
        widths = [half, half, heads.shape[-1] - 2 * half]
        x, y, rest = heads.split(widths, -1)
        new_x, new_y, same = output.split(widths, -1)
        torch.mul(x, cos, out=new_x).addcmul_(y, sin, value=-1)
        torch.mul(y, cos, out=new_y).addcmul_(x, sin)
        same.copy_(rest)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _Rotation.apply(gradients[0], cos, -sin), None, None
