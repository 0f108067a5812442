"""The load-balancing loss of MoE layers, scaled to be independent of the parallel layout."""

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
    """Hooks that add Switch Transformer's load-balancing loss to every router's gradient.

    A micro-batch's loss is `experts * sum(share of choices * mean probability)`, summed over
    experts. It is added once for each token that is not padding, so the caller can set `scale` to
    turn the sum into a mean over the update. Megatron's version counts only one sequence shard's
    tokens, and so shrinks as tensor and context parallelism grow.
    """

    def __init__(self, stages: Sequence[torch.nn.Module]) -> None:
        self.scale = 0.0
        for stage in stages:
            for module in stage.modules():
                if isinstance(module, TopKRouter):
                    module.register_forward_hook(self._attach)

    def _attach(self, router: TopKRouter, inputs: Any, outputs: Any) -> Any:
        """Attach the loss to the router's gates, so that their backward pass also runs its own."""
        if not torch.is_grad_enabled():
            return None
        hidden, padding = inputs[:2]
        is_token = ~padding.reshape(-1, 1)
        experts = chosen_experts(router, outputs)
        choices = experts.new_zeros(router.num_experts)
        choices.index_add_(0, experts.flatten(), is_token.expand_as(experts).flatten().long())
        # The shares must be those of the whole micro-batch, whose positions are split over the
        # tensor-parallel and context-parallel ranks. So sum the [experts] counts over both.
        dist.all_reduce(choices, group=parallel_state.get_tensor_and_context_parallel_group())
        logits = router.gating(hidden).flatten(0, 1)
        if isinstance(router, Router) and router.sigmoid:
            # The softmax of these is each sigmoid divided by the sum of all sigmoids.
            logits = F.logsigmoid(logits)
        probabilities = logits.softmax(dim=-1) * is_token
        share = choices / choices.sum().clamp(min=1)
        loss: Tensor = self.scale * router.num_experts * (share * probabilities).sum()
        return MoEAuxLossAutoScaler.apply(outputs[0], loss), outputs[1]
