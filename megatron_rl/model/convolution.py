"""A short causal convolution of each channel, along the paths of a prefix tree."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.model.segments import Segments
from megatron_rl.runtime.fusion import fused, is_fusing


def convolve_and_silu(inputs: Tensor, taps: Tensor, segments: Segments) -> Tensor:
    """Convolve [the tree, heads, width] by [heads x width, taps], and apply SiLU."""
    ancestors = segments.ancestors(taps.shape[1])
    if not is_fusing():
        return F.silu(convolve(inputs.flatten(1), taps, ancestors)).view_as(inputs)
    by_tap = taps.t().contiguous().view(-1, *inputs.shape[1:])
    jumps = segments.jumps(taps.shape[1])
    return _FusedConvolution.apply(inputs, by_tap, ancestors.t().contiguous(), jumps)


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


class _FusedConvolution(torch.autograd.Function):
    """The convolution and its SiLU, with a backward pass that has almost no atomic additions.

    Nearly every position's ancestors are the positions just before it, so the backward pass reads
    the positions just after. Only the starts of branches are added to their ancestors separately.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, taps: Tensor, ancestors: Tensor, jumps: Tensor) -> Tensor:
        """`taps` is [taps, heads, width], and `ancestors` is [positions, taps - 1]."""
        ctx.save_for_backward(inputs, taps, ancestors, jumps)
        return _convolved(inputs, ancestors, taps)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, taps, ancestors, (tap, position, ancestor) = ctx.saved_tensors
        d_sums, d_taps = _gradient_of_sums(inputs, ancestors, gradients[0].contiguous(), taps)
        d_inputs = _gradient_from_neighbours(d_sums, ancestors, taps)
        d_inputs.index_add_(0, ancestor, d_sums[position] * taps[tap])
        return d_inputs, d_taps, None, None


def _window(inputs: Tensor, ancestors: Tensor) -> list[Tensor]:
    """Return what each tap reads, in float32. Above a root, that is 0."""
    size = inputs.shape[0]
    earlier = [
        inputs[line.clamp(max=size - 1)].where((line < size)[:, None, None], 0)
        for line in ancestors.unbind(dim=1)
    ]
    return [rows.float() for rows in (*earlier, inputs)]


def _sums(window: list[Tensor], taps: Tensor) -> Tensor:
    total = window[0] * taps[0]
    for tap in range(1, len(window)):
        total = total + window[tap] * taps[tap]
    return total


@fused(token_arguments=2)
def _convolved(inputs: Tensor, ancestors: Tensor, taps: Tensor) -> Tensor:
    return F.silu(_sums(_window(inputs, ancestors), taps)).to(inputs.dtype)


@fused(token_arguments=3)
def _gradient_of_sums(
    inputs: Tensor, ancestors: Tensor, d_outputs: Tensor, taps: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradient of the sums that go into SiLU, and the gradient of the taps."""
    window = _window(inputs, ancestors)
    d_sums = torch.ops.aten.silu_backward(d_outputs.float(), _sums(window, taps))
    d_taps = torch.stack([(d_sums * rows).sum(dim=0) for rows in window])
    return d_sums.to(inputs.dtype), d_taps.to(taps.dtype)


@fused(token_arguments=2)
def _gradient_from_neighbours(d_sums: Tensor, ancestors: Tensor, taps: Tensor) -> Tensor:
    """Return each input's gradient from itself and from the descendants that directly follow it."""
    size, reach = ancestors.shape
    position = torch.arange(size, device=d_sums.device)
    total = d_sums.float() * taps[-1]
    for tap in range(reach):
        later = (position + reach - tap).clamp(max=size - 1)
        descends = (later == position + reach - tap) & (ancestors[later, tap] == position)
        total = total + (d_sums[later].float() * taps[tap]).where(descends[:, None, None], 0)
    return total.to(d_sums.dtype)
