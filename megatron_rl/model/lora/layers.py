"""LoRA's factors within Megatron's layers, which send nothing more than the low-rank products.

Where TP splits a matrix, it splits one factor the same way, and each rank has the other whole.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.moe.router import Router
from torch import Tensor

from megatron_rl.model.distributed.placement import Placement
from megatron_rl.model.layers.experts import GroupedLinear, grouped_linear
from megatron_rl.model.layers.mlp import gated_activation
from megatron_rl.model.lora.adapter import Adapted
from megatron_rl.model.shapes import SWIGLU
from megatron_rl.parallel.sharding import sum_over_tensor_ranks


class Factors(torch.nn.Module):
    """The A and B of one linear layer or router on this rank. Building it attaches them there.

    For grouped experts, both factors have a first dimension for this rank's experts.
    """

    def __init__(self, layer: Any, matrices: Sequence[tuple[Adapted, Sequence[Placement]]]) -> None:
        """`matrices` has the layer's matrix, or each expert's, with the rows that lie here."""
        super().__init__()
        self._matrices = matrices
        adapted, base = matrices[0]
        self._pairs = adapted.pairs
        matrix = layer.weight
        *experts, rows, columns = matrix.shape
        self.a = torch.nn.Parameter(matrix.new_zeros(*experts, adapted.a.shape[0], columns))
        self.b = torch.nn.Parameter(matrix.new_zeros(*experts, rows, adapted.b.shape[1]))
        self._scales = self._scales_of_rows(base, rows).to(matrix.device)
        self.start: tuple[Tensor, Tensor] | None = None
        """The two as the run began, unless B was 0."""
        self.is_at_start = False

        self._gate_and_up: list[Tensor] = []
        self._whole: Tensor | None = None
        is_grouped = isinstance(layer, GroupedLinear)
        axis = _axis_split_by_tp(layer)
        if axis == 0:
            self._split(self.b, whole=self.a)
        elif axis == 1:
            self._split(self.a, whole=self.b)
        elif is_grouped:  # each TP rank has experts of its own
            for factor in (self.a, self.b):
                vars(factor)["tensor_model_parallel"] = True
        for name in {"allreduce", "sequence_parallel"} & vars(matrix).keys():
            vars(self.a)[name] = vars(self.b)[name] = vars(matrix)[name]  # who sums the gradient

        layer.factors = self
        if is_grouped:
            layer.forward = functools.partial(self._beside_experts, layer.forward)
        elif self._whole is not None:
            layer._forward_impl = functools.partial(self._beside_split, layer._forward_impl)
        elif isinstance(layer, Router):
            layer.gating = functools.partial(self._beside, layer.gating)
        else:
            layer.forward = functools.partial(self._beside, layer.forward)

    def follow_swiglu(self, before: torch.nn.Module) -> None:
        """The input is SwiGLU of that layer's output, which is kept anyway, so it need not be."""
        before.register_forward_hook(lambda _, __, out: self._gate_and_up.append(out[0].detach()))

    def placements(self) -> Iterator[Placement]:
        """Yield where this rank's factors lie in the whole ones."""
        a_shape = self.a.shape[-2:]
        rank = self.b.shape[-1]
        for adapted, base in self._matrices:
            first = base[0]
            expert = first.first // (self.b.shape[-2] * a_shape[1])
            offset = expert * a_shape.numel()
            start = 0, first.start[1]
            yield Placement(adapted.a, start, a_shape, self.a, offset, self._replica(self.a, first))
            for rows in base:
                offset = rows.first // rows.shape[1] * rank
                start = rows.start[0], 0
                shape = rows.shape[0], rank
                yield Placement(
                    adapted.b, start, shape, self.b, offset, self._replica(self.b, first)
                )

    def forward(
        self, inputs: Tensor, outputs: Tensor, gathers: bool = False, ends: Tensor | None = None
    ) -> Tensor:
        """Add the adapter's part to `outputs`, which the frozen matrix has made of `inputs`.

        With `gathers`, `inputs` is a sequence shard. `ends` says where each expert's rows end.
        """
        source = self._gate_and_up
        self._gate_and_up = []
        if not (factors := self.start if self.is_at_start else (self.a, self.b)):
            return outputs
        a, b = factors
        dtype = outputs.dtype
        # [rows, all pairs' ranks]: each row has its B among the columns of its own pair.
        pairs = zip(self._pairs, self._scales, strict=True)
        spread = torch.cat([b[..., : pair.rank] * scales for pair, scales in pairs], -1).to(dtype)
        if ends is not None:
            return outputs.add_(grouped_linear(grouped_linear(inputs, a, ends), spread, ends))
        if source:
            low = _AfterSwiglu.apply(inputs, a, *source)
        else:
            low = F.linear(inputs.to(dtype), a.to(dtype))
        if gathers:
            low = tensor_parallel.gather_from_sequence_parallel_region(low)
        return _AddProduct.apply(outputs, low, spread)

    def _replica(self, factor: Tensor, base: Placement) -> tuple[int, int, int]:
        stage, tensor, data = base.replica
        if factor is self._whole:
            tensor = parallel_state.get_tensor_model_parallel_rank()
        return stage, tensor, data

    def _beside_experts(
        self, frozen: Callable[..., Tensor], inputs: Tensor, ends: Tensor, *others: Any
    ) -> Tensor:
        return self(inputs, frozen(inputs, ends, *others), ends=ends)

    def _beside(self, frozen: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        return self(inputs, frozen(inputs))

    def _beside_split(self, frozen: Callable[..., Tensor], input: Tensor, **options: Any) -> Tensor:
        """Within the layer, so that a row-parallel one sums both parts over TP at once."""
        if options["allreduce_dgrad"]:  # likewise both parts of the input's gradient
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input)
        outputs = frozen(input=input, **options | {"allreduce_dgrad": False})
        return self(input, outputs, gathers=options["sequence_parallel"])

    def _split(self, split: Any, whole: Tensor) -> None:
        split.tensor_model_parallel = True
        vars(self)["_whole"] = sum_over_tensor_ranks(whole)  # not as a parameter once more

    def _scales_of_rows(self, base: Sequence[Placement], rows: int) -> Tensor:
        """[pairs, this rank's rows, 1]: the pair's scale in the rows that it covers, else 0."""
        scales = torch.zeros(len(self._pairs), rows, 1)
        for placed in base:
            own = scales[:, placed.first // placed.shape[1] % rows :]
            for name, _, place in placed.weight.runs_in(placed.block().region[0]):
                for number, pair in enumerate(self._pairs):
                    own[number, place] = pair.scale * (name.removesuffix(".weight") in pair.covers)
        return scales


def _axis_split_by_tp(layer: Any) -> int | None:
    """Return 0 if TP splits the layer's outputs, 1 if its inputs, and None if it splits neither."""
    if isinstance(layer, GroupedLinear):
        return layer.sliced_axis
    if isinstance(layer, tensor_parallel.ColumnParallelLinear):
        return 0
    return 1 if isinstance(layer, tensor_parallel.RowParallelLinear) else None


class _AfterSwiglu(torch.autograd.Function):
    """`inputs @ a.T`. Backward makes the inputs again."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, a: Tensor, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(a, gate_and_up)
        return F.linear(inputs, a)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (a, gate_and_up), (d_low,) = ctx.saved_tensors, gradients
        inputs = gated_activation(gate_and_up, None, SWIGLU).flatten(0, -2)
        return d_low @ a, d_low.flatten(0, -2).t() @ inputs, None


class _AddProduct(torch.autograd.Function):
    """`outputs += low @ b.T`, without the copies that autograd makes of a view written to."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, low: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(low, b)
        # No backward reads the frozen product, so its memory is ours.
        outputs = outputs.data.contiguous()
        outputs.flatten(0, -2).addmm_(low.flatten(0, -2), b.t())
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        (low, b), d_outputs = ctx.saved_tensors, gradients[0].flatten(0, -2)
        return gradients[0], (d_outputs @ b).view_as(low), d_outputs.t() @ low.flatten(0, -2)
