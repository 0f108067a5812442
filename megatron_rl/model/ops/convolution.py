"""A short causal convolution of each channel, along the paths of a prefix tree."""

from typing import Any

import torch
from torch import Tensor


def convolve(
    inputs: Tensor, taps: Tensor, ancestors: Tensor, before: Tensor | None = None
) -> Tensor:
    """A causal convolution of each channel of [positions, channels], by [channels, taps].

    `ancestors` index `inputs`, and after those the rows of `before`, which is by default one of 0s.
    """
    before = inputs.new_zeros(1, inputs.shape[1]) if before is None else before
    return _Convolution.apply(torch.cat([inputs, before]), taps.t().contiguous(), ancestors)


class _Convolution(torch.autograd.Function):
    """Keeps its input once, where autograd would keep a copy for each tap."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor, ancestors: Tensor) -> Tensor:
        ctx.save_for_backward(rows, taps, ancestors)
        output = rows[: ancestors.shape[1]] * taps[-1].float()
        for tap, own in zip(taps, ancestors, strict=False):
            output.addcmul_(rows.index_select(0, own), tap)
        return output.to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, taps, ancestors), d_output = ctx.saved_tensors, gradients[0].float()
        d_rows, size = d_output.new_zeros(rows.shape), len(d_output)
        d_rows[:size].addcmul_(d_output, taps[-1])
        d_taps = []
        for tap, own in zip(taps, ancestors, strict=False):
            d_rows.index_add_(0, own, d_output * tap)
            d_taps.append((d_output * rows.index_select(0, own)).sum(dim=0))
        d_taps.append((d_output * rows[:size]).sum(dim=0))
        return d_rows.to(rows.dtype), torch.stack(d_taps).to(taps.dtype), None
