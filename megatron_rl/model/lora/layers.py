"""Apply LoRA's factors inside Megatron's linear layers, routers and grouped experts.

Where tensor parallelism (TP) splits a matrix, it splits one factor the same way, and every rank has
a copy of the other. The only extra data that a layer sends is the low-rank product.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.moe.router import Router
from torch import Tensor

from megatron_rl.model.layers.experts import GroupedLinear, grouped_linear
from megatron_rl.model.layers.mlp import gated_activation
from megatron_rl.model.lora.adapter import AdaptedMatrix
from megatron_rl.model.parameter_slices import ParameterSlice
from megatron_rl.model.shapes import SWIGLU
from megatron_rl.parallel.sharding import mark_tensor_parallel_sum


class LoraFactors(torch.nn.Module):
    """This rank's LoRA matrices A and B for one linear layer or router.

    For grouped experts, both have a first dimension for this rank's experts.
    """

    def __init__(
        self, layer: Any, matrices: Sequence[tuple[AdaptedMatrix, Sequence[ParameterSlice]]]
    ) -> None:
        """Create zeroed factors, and patch `layer` so that it adds their product to its output.

        Args:
            layer: The frozen linear layer, router or `GroupedLinear` to adapt.
            matrices: The description of the layer's matrix, or of each local expert's matrix,
                together with the slices of it that this rank holds.
        """
        super().__init__()
        self._matrices = matrices
        adapted, base = matrices[0]
        self._pairs = adapted.pairs
        matrix = layer.weight
        *experts, rows, columns = matrix.shape
        self.a = torch.nn.Parameter(matrix.new_zeros(*experts, adapted.a.shape[0], columns))
        self.b = torch.nn.Parameter(matrix.new_zeros(*experts, rows, adapted.b.shape[1]))
        self._scales = self._row_scales(base, rows).to(matrix.device)
        self.initial: tuple[Tensor, Tensor] | None = None
        """`initial` holds copies of A and B from the start of the run, or None if B was 0."""
        self.uses_initial = False

        self._gate_and_up: list[Tensor] = []
        self._replicated_factor: Tensor | None = None
        is_grouped = isinstance(layer, GroupedLinear)
        axis = _axis_split_by_tp(layer)
        if axis == 0:
            self._mark_split(self.b, replicated=self.a)
        elif axis == 1:
            self._mark_split(self.a, replicated=self.b)
        elif is_grouped:  # each TP rank has different experts
            for factor in (self.a, self.b):
                vars(factor)["tensor_model_parallel"] = True
        # These flags tell Megatron over which ranks to sum a parameter's gradient.
        for name in {"allreduce", "sequence_parallel"} & vars(matrix).keys():
            for factor in (self.a, self.b):
                vars(factor)[name] = vars(matrix)[name]

        layer.factors = self
        if is_grouped:
            layer.forward = functools.partial(self._forward_grouped, layer.forward)
        elif self._replicated_factor is not None:
            layer._forward_impl = functools.partial(self._forward_parallel, layer._forward_impl)
        elif isinstance(layer, Router):
            layer.gating = functools.partial(self._forward_replicated, layer.gating)
        else:
            layer.forward = functools.partial(self._forward_replicated, layer.forward)

    def recompute_swiglu_of(self, linear_fc1: torch.nn.Module) -> None:
        """Recompute this layer's input in the backward pass, as SwiGLU of `linear_fc1`'s output.

        SwiGLU saves that output for its own backward pass anyway, so the input need not be saved
        too.
        """

        def keep_output(_module: Any, _inputs: Any, outputs: tuple[Tensor, Any]) -> None:
            self._gate_and_up.append(outputs[0].detach())

        linear_fc1.register_forward_hook(keep_output)

    def parameter_slices(self) -> Iterator[ParameterSlice]:
        """Yield where this rank's parts of A and B lie in the unsharded factors."""
        a_shape = self.a.shape[-2:]
        rank = self.b.shape[-1]
        for adapted, base in self._matrices:
            first_slice = base[0]
            expert = first_slice.offset // (self.b.shape[-2] * a_shape[1])
            offset = expert * a_shape.numel()
            start = 0, first_slice.start[1]
            yield ParameterSlice(
                adapted.a, start, a_shape, self.a, offset, self._replica(self.a, first_slice)
            )
            # B has the rows of the base matrix, so it is sliced in the same way.
            for base_slice in base:
                offset = base_slice.offset // base_slice.shape[1] * rank
                start = base_slice.start[0], 0
                shape = base_slice.shape[0], rank
                yield ParameterSlice(
                    adapted.b, start, shape, self.b, offset, self._replica(self.b, first_slice)
                )

    def forward(
        self,
        inputs: Tensor,
        outputs: Tensor,
        is_sequence_shard: bool = False,
        ends: Tensor | None = None,
    ) -> Tensor:
        """Return `outputs` plus the adapter's term `scale * inputs @ A.T @ B.T`.

        Args:
            inputs: The frozen layer's input.
            outputs: The frozen layer's output. It is overwritten.
            is_sequence_shard: Whether `inputs` has only this rank's sequence shard while `outputs`
                has all positions, as in a column-parallel layer under sequence parallelism.
            ends: For grouped experts, [this rank's experts] in int32: where each one's rows end.
        """
        gate_and_up = self._gate_and_up
        self._gate_and_up = []
        if not (factors := self.initial if self.uses_initial else (self.a, self.b)):
            return outputs
        a, b = factors
        dtype = outputs.dtype
        # `scaled_b` is [rows, sum of the pairs' ranks]. A row is 0 outside its pair's columns.
        pairs = zip(self._pairs, self._scales, strict=True)
        scaled_b = torch.cat([b[..., : pair.rank] * scales for pair, scales in pairs], -1).to(dtype)
        if ends is not None:
            return outputs.add_(grouped_linear(grouped_linear(inputs, a, ends), scaled_b, ends))
        if gate_and_up:
            low_rank = _LinearAfterSwiglu.apply(inputs, a, *gate_and_up)
        else:
            low_rank = F.linear(inputs.to(dtype), a.to(dtype))
        if is_sequence_shard:
            # B needs every position. Gathering after A sends `rank` numbers each, not `hidden`.
            low_rank = tensor_parallel.gather_from_sequence_parallel_region(low_rank)
        return _AddProduct.apply(outputs, low_rank, scaled_b)

    def _replica(self, factor: Tensor, base: ParameterSlice) -> tuple[int, int, int]:
        stage, tensor, data = base.replica
        if factor is self._replicated_factor:
            tensor = parallel_state.get_tensor_model_parallel_rank()
        return stage, tensor, data

    def _forward_grouped(
        self, frozen: Callable[..., Tensor], inputs: Tensor, ends: Tensor, *bias_scales: Any
    ) -> Tensor:
        return self(inputs, frozen(inputs, ends, *bias_scales), ends=ends)

    def _forward_replicated(self, frozen: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        return self(inputs, frozen(inputs))

    def _forward_parallel(
        self, frozen: Callable[..., Tensor], input: Tensor, **options: Any
    ) -> Tensor:
        """Add the adapter inside a tensor-parallel layer, before the layer's collective.

        A row-parallel layer then sums the frozen term and the adapter's term in one collective.
        """
        if options["allreduce_dgrad"]:
            # One all-reduce then sums both terms of the input's gradient over the TP ranks.
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input)
        outputs = frozen(input=input, **options | {"allreduce_dgrad": False})
        return self(input, outputs, is_sequence_shard=options["sequence_parallel"])

    def _mark_split(self, split: Any, replicated: Tensor) -> None:
        """Mark one factor as split by TP, and the other as a copy whose gradients are summed."""
        split.tensor_model_parallel = True
        # Plain assignment would register the factor as a parameter a second time.
        vars(self)["_replicated_factor"] = mark_tensor_parallel_sum(replicated)

    def _row_scales(self, base: Sequence[ParameterSlice], rows: int) -> Tensor:
        """Return [pairs, this rank's rows, 1]: a pair's scale in the rows it covers, else 0."""
        scales = torch.zeros(len(self._pairs), rows, 1)
        for base_slice in base:
            slice_scales = scales[:, base_slice.offset // base_slice.shape[1] % rows :]
            for name, _, part_rows in base_slice.weight.hf_rows_in(base_slice.block().region[0]):
                for number, pair in enumerate(self._pairs):
                    if name.removesuffix(".weight") in pair.covers:
                        slice_scales[number, part_rows] = pair.scale
        return scales


def _axis_split_by_tp(layer: Any) -> int | None:
    """Return 0 if TP splits the layer's outputs, 1 if its inputs, and None if it splits neither."""
    if isinstance(layer, GroupedLinear):
        return layer.sliced_axis
    if isinstance(layer, tensor_parallel.ColumnParallelLinear):
        return 0
    return 1 if isinstance(layer, tensor_parallel.RowParallelLinear) else None


class _LinearAfterSwiglu(torch.autograd.Function):
    """The product `inputs @ a.T`, whose backward pass recomputes `inputs` from `gate_and_up`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, a: Tensor, gate_and_up: Tensor) -> Tensor:
        """Return `inputs @ a.T`, where `inputs` must be SwiGLU of `gate_and_up`."""
        ctx.save_for_backward(a, gate_and_up)
        return F.linear(inputs, a)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `inputs` and `a`, computing SwiGLU again for the latter."""
        a, gate_and_up = ctx.saved_tensors
        (d_low_rank,) = gradients
        inputs = gated_activation(gate_and_up, None, SWIGLU).flatten(0, -2)
        return d_low_rank @ a, d_low_rank.flatten(0, -2).t() @ inputs, None


class _AddProduct(torch.autograd.Function):
    """The update `outputs += low_rank @ b.T`, without autograd's copies for in-place views."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, low_rank: Tensor, b: Tensor) -> Tensor:
        """Add `low_rank @ b.T` into the memory of `outputs`, and return the sum."""
        ctx.save_for_backward(low_rank, b)
        # No backward pass reads the frozen layer's output, so it is safe to overwrite.
        outputs = outputs.data.contiguous()
        outputs.flatten(0, -2).addmm_(low_rank.flatten(0, -2), b.t())
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of `outputs`, `low_rank` and `b`."""
        low_rank, b = ctx.saved_tensors
        d_outputs = gradients[0].flatten(0, -2)
        d_low_rank = (d_outputs @ b).view_as(low_rank)
        return gradients[0], d_low_rank, d_outputs.t() @ low_rank.flatten(0, -2)
