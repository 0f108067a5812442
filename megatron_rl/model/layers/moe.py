"""A mixture-of-experts layer with grouped experts, which needs no Transformer Engine."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from megatron_rl.model.layers.dispatch import Dispatch
from megatron_rl.model.layers.experts import GroupedExperts
from megatron_rl.model.layers.kit import Kit
from megatron_rl.model.layers.mlp import GatedMlp
from megatron_rl.model.layers.routers import Router
from megatron_rl.model.shapes import Experts
from megatron_rl.runtime.fusion import fused

# Our dispatcher takes the place of this one. A user may choose another, such as DeepEP's.
REPLACED_DISPATCHER = "alltoall"


class MixtureOfExperts(MoELayer):
    """Maps [the sequence shard, 1, hidden] to the same shape."""

    def __init__(
        self, shape: Experts, config: TransformerConfig, layer_number: int, groups: Any
    ) -> None:
        uses_ours = config.moe_token_dispatcher_type == REPLACED_DISPATCHER
        ranks = config.expert_model_parallel_size, config.tensor_model_parallel_size
        is_sliced = not (uses_ours and shape.stay_whole(*ranks))
        parts = MoESubmodules(
            experts=ModuleSpec(GroupedExperts, {"shape": shape.expert, "is_sliced": is_sliced}),
            shared_experts=ModuleSpec(_SharedExpert, {"shape": shape}),
        )
        super().__init__(config, parts, layer_number, groups)
        self._shape = shape
        self._uses_our_dispatcher = uses_ours
        self._slices = config.tensor_model_parallel_size if is_sliced else 1
        self.router = Router(shape, config, groups)
        self.set_layer_number(layer_number)

    def forward(self, hidden: Tensor, padding: Tensor, residual: Tensor) -> Tensor:
        """Return `residual` plus the layer's output, which one kernel adds up.

        `padding` is [1, the sequence shard], and is true at positions that hold no token.
        """
        if not self._uses_our_dispatcher:
            return residual + super().forward(hidden, padding_mask=padding)[0]
        if self.moe_layer_recompute:
            return tensor_parallel.checkpoint(self._mix, False, hidden, padding, residual)
        return self._mix(hidden, padding, residual)

    def route(self, hidden: Tensor, padding: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Return the tables of [positions, all experts] that Megatron's dispatchers take."""
        gates, experts = self.router(hidden, padding.reshape(-1, 1))
        weights = gates.new_zeros(len(gates), self._shape.count).scatter_add(1, experts, gates)
        return weights, torch.zeros_like(weights, dtype=torch.bool).scatter_(1, experts, True)

    def _mix(self, hidden: Tensor, padding: Tensor, residual: Tensor) -> Tensor:
        to_router, to_experts, to_shared, to_shared_gate = _FanOut.apply(hidden, 4)
        gates, experts = self.router(to_router, padding.t())
        shared = None
        if self._shape.shared:
            # Queued first, so that the device has work while the host waits within `Dispatch`.
            shared = self.shared_experts.output_and_gate(to_shared, to_shared_gate)
        dispatch = Dispatch(experts, gates, self._shape.count, self._slices)
        rows = dispatch.send(to_experts.flatten(0, 1))
        rows = self.experts.outputs_of(rows, dispatch.ends, dispatch.gates)
        return dispatch.collect(rows, residual, *shared or ())


class _SharedExpert(GatedMlp):
    """The MLP that every token takes. In some families, the sigmoid of a gate scales its output."""

    def __init__(self, shape: Experts, config: TransformerConfig, **_: Any) -> None:
        assert shape.shared is not None
        kit = Kit(config)
        super().__init__(shape.shared, kit)
        self.gate = kit.whole_linear(kit.hidden, 1, bias=False) if shape.shared_gate_name else None

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the scaled output. Megatron's dispatchers call this."""
        output, gate = self.output_and_gate(hidden, hidden)
        return output if gate is None else output * gate.sigmoid()

    def output_and_gate(self, hidden: Tensor, gate_input: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output before it is scaled, and the gate's logits if there is a gate."""
        return super().forward(hidden), None if self.gate is None else self.gate(gate_input)


class _FanOut(torch.autograd.Function):
    """Return several aliases of a tensor. One kernel adds their gradients, where autograd would
    launch one for each.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, count: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(hidden.view_as(hidden) for _ in range(count))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _total(*(gradient for gradient in gradients if gradient is not None)), None


@fused(token_arguments=4)
def _total(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)
