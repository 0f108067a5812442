"""Reordering rows, with a backward pass that is one more gather and needs no atomic additions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Permutation(NamedTuple):
    """Row i of the result is row `order[i]` of the input, and `inverse` says where each went."""

    order: Tensor
    inverse: Tensor

    def apply(self, rows: Tensor) -> Tensor:
        return _Permute.apply(rows, self.order, self.inverse)

    def undo(self, rows: Tensor) -> Tensor:
        return _Permute.apply(rows, self.inverse, self.order)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0].index_select(0, *ctx.saved_tensors), None, None
