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
from megatron_rl.model.layers.routers import SigmoidRouter, SoftmaxRouter
from megatron_rl.model.shapes import Experts


class MixtureOfExperts(MoELayer):
    """Maps [the sequence shard, 1, hidden] to the same shape."""

    def __init__(
        self, shape: Experts, config: TransformerConfig, layer_number: int, groups: Any
    ) -> None:
        parts = MoESubmodules(
            experts=ModuleSpec(GroupedExperts, {"shape": shape.expert}),
            shared_experts=ModuleSpec(_SharedExpert, {"shape": shape}),
        )
        super().__init__(config, parts, layer_number, groups)
        self._shape = shape
        router = SigmoidRouter if shape.sigmoid else SoftmaxRouter
        self.router = router(shape, config, groups)
        self.set_layer_number(layer_number)

    def forward(self, hidden: Tensor, padding: Tensor) -> Tensor:
        """`padding` is [1, the sequence shard], and is true at positions that hold no token."""
        if self.config.moe_token_dispatcher_type != "alltoall":
            # The user has chosen another of Megatron's dispatchers, such as DeepEP.
            return super().forward(hidden, padding_mask=padding)[0]
        if self.moe_layer_recompute:
            return tensor_parallel.checkpoint(self._mix, False, hidden, padding)
        return self._mix(hidden, padding)

    def _mix(self, hidden: Tensor, padding: Tensor) -> Tensor:
        weights, is_chosen = self.router(hidden, padding.t())
        experts = is_chosen.to(torch.uint8).topk(self._shape.per_token, sorted=False).indices
        # Queued first, so that the device has work while the host waits within `Dispatch`.
        shared = self.shared_experts(hidden) if self._shape.shared else None
        dispatch = Dispatch(experts, self._shape.count)
        rows, gates = dispatch.send(hidden.flatten(0, 1), weights.gather(1, experts))
        rows, _ = self.experts(rows, dispatch.counts, gates)
        output = dispatch.collect(rows).view_as(hidden)
        return output if shared is None else output + shared


class _SharedExpert(GatedMlp):
    """Takes the arguments with which Megatron's MoE layer builds its shared expert."""

    def __init__(self, shape: Experts, config: TransformerConfig, **_: Any) -> None:
        assert shape.shared is not None
        super().__init__(shape.shared, Kit(config), shape.shared_gate_name is not None)
