"""A mixture-of-experts layer with grouped experts, which needs no Transformer Engine."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from megatron_rl.model.kit import Kit
from megatron_rl.model.layers.dispatch import Dispatch
from megatron_rl.model.layers.experts import GroupedExperts
from megatron_rl.model.layers.mlp import GatedMlp
from megatron_rl.model.layers.routers import Router
from megatron_rl.model.shapes import Experts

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

    def forward(self, hidden: Tensor, padding: Tensor) -> Tensor:
        """`padding` is [1, the sequence shard], and is true at positions that hold no token."""
        if not self._uses_our_dispatcher:
            return super().forward(hidden, padding_mask=padding)[0]
        if self.moe_layer_recompute:
            return tensor_parallel.checkpoint(self._mix, False, hidden, padding)
        return self._mix(hidden, padding)

    def route(self, hidden: Tensor, padding: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Return the tables of [positions, all experts] that Megatron's dispatchers take."""
        gates, experts = self.router(hidden, padding.reshape(-1, 1))
        weights = gates.new_zeros(len(gates), self._shape.count).scatter_add(1, experts, gates)
        return weights, torch.zeros_like(weights, dtype=torch.bool).scatter_(1, experts, True)

    def _mix(self, hidden: Tensor, padding: Tensor) -> Tensor:
        gates, experts = self.router(hidden, padding.t())
        # Queued first, so that the device has work while the host waits within `Dispatch`.
        shared = self.shared_experts(hidden) if self._shape.shared else None
        dispatch = Dispatch(experts, self._shape.count, self._slices)
        rows, gates = dispatch.send(hidden.flatten(0, 1), gates)
        rows, _ = self.experts(rows, dispatch.counts, gates)
        output = dispatch.collect(rows).view_as(hidden)
        return output if shared is None else output + shared


class _SharedExpert(GatedMlp):
    """Takes the arguments with which Megatron's MoE layer builds its shared expert."""

    def __init__(self, shape: Experts, config: TransformerConfig, **_: Any) -> None:
        assert shape.shared is not None
        super().__init__(shape.shared, Kit(config), shape.shared_gate_name is not None)
