"""Reorder a tensor's rows, with a backward pass that is a gather and needs no atomic adds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Permutation(NamedTuple):
    """A reordering of rows, in which row i of the result is row `order[i]` of the input.

    `inverse` is the inverse permutation, `order.argsort()`.
    """

    order: Tensor
    inverse: Tensor

    def apply(self, rows: Tensor) -> Tensor:
        """Return `rows[order]`, differentiably."""
        return _Permute.apply(rows, self.order, self.inverse)

    def undo(self, rows: Tensor) -> Tensor:
        """Return rows that `apply` has reordered to their original order, differentiably."""
        return _Permute.apply(rows, self.inverse, self.order)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        """Return `rows[order]`. `inverse` must be the inverse permutation of `order`."""
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient with its rows in the input's order."""
        return gradients[0].index_select(0, *ctx.saved_tensors), None, None
