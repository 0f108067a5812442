"""The MoE load-balancing loss, scaled so that neither the layout nor the token count moves it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_rl.model.layers.routers import Router, chosen_experts


class LoadBalancing:
    """Adds Switch Transformer's loss to each router's gradient.

    A micro-batch's loss is experts x sum(share of choices x mean probability). It is added once
    for each real token, so that `scale` can turn the sum into a mean over the update. Megatron's
    own version counts one sequence shard's tokens, and so shrinks as TP and CP grow.
    """

    def __init__(self, stages: Sequence[torch.nn.Module]) -> None:
        self.scale = 0.0
        for stage in stages:
            for module in stage.modules():
                if isinstance(module, TopKRouter):
                    module.register_forward_hook(self._attach)

    def _attach(self, router: TopKRouter, inputs: Any, outputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return None
        hidden, padding = inputs[:2]
        real = ~padding.reshape(-1, 1)
        experts = chosen_experts(router, outputs)
        choices = experts.new_zeros(router.num_experts)
        choices.index_add_(0, experts.flatten(), real.expand_as(experts).flatten().long())
        # [experts]: the shares are the whole micro-batch's, whose positions TP and CP have split.
        dist.all_reduce(choices, group=parallel_state.get_tensor_and_context_parallel_group())
        logits = router.gating(hidden).flatten(0, 1)
        if isinstance(router, Router) and router.sigmoid:  # each sigmoid's share of their sum
            logits = F.logsigmoid(logits)
        probabilities = logits.softmax(dim=-1) * real
        share = choices / choices.sum().clamp(min=1)
        loss: Tensor = self.scale * router.num_experts * (share * probabilities).sum()
        return MoEAuxLossAutoScaler.apply(outputs[0], loss), outputs[1]
