"""The router of an MoE layer, which chooses each token's experts in float32."""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_rl.model.shapes import Experts, SigmoidRouting
from megatron_rl.parallel.accumulation import whole_linear
from megatron_rl.runtime.fusion import fused


class Router(TopKRouter):
    """Holds Megatron's parameters, and returns only the chosen experts instead of dense tables.

    Megatron's sigmoid routing would also train the selection bias, always renormalise, and rank
    groups of experts by another count than Transformers does.
    """

    def __init__(self, shape: Experts, config: Any, groups: Any) -> None:
        super().__init__(config=config, pg_collection=groups)
        self.sigmoid = shape.sigmoid
        self._renormalizes = shape.renormalize
        if shape.sigmoid:
            self.expert_bias = torch.nn.Parameter(torch.empty(shape.count), requires_grad=False)

    def forward(self, hidden: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gates and the experts' numbers, each [positions, experts a token].

        `padding` is [positions, 1]. Only the hook of the balancing loss reads it.
        """
        logits = self.gating(hidden).flatten(0, -2)
        scores = logits.detach()
        if self.sigmoid:
            scores = scores.sigmoid() + self.expert_bias
        if self.router_replay is None:
            _, experts = self._best(scores, self.topk)
        else:
            replay = self.router_replay
            _, experts = replay.get_replay_topk(scores, self.topk, None, None, self._best)
        return _gates(logits, experts, self._renormalizes, self.sigmoid), experts

    def gating(self, hidden: Tensor) -> Tensor:
        """Return the logits, [positions, 1, experts], in float32 since near ties decide routes."""
        logits = whole_linear(hidden, self.weight, in_float32=True)
        return logits if self.bias is None else logits + self.bias

    def _best(self, scores: Tensor, count: int, *_: Any) -> tuple[Tensor, Tensor]:
        """Choose within the best groups, if there are any. A group's two best experts rank it."""
        if self.sigmoid and self.sigmoid.groups > 1:
            grouped = scores.unflatten(1, (self.sigmoid.groups, -1))
            best = grouped.topk(2).values.sum(dim=2).topk(self.sigmoid.groups_per_token).indices
            barred = scores.new_full(grouped.shape[:2], -torch.inf).scatter_(1, best, 0.0)
            scores = (grouped + barred[..., None]).flatten(1)
        return scores.topk(count, sorted=False)


def chosen_experts(router: TopKRouter, outputs: tuple[Tensor, Tensor]) -> Tensor:
    """Return [positions, experts a token] from the outputs of our router or of Megatron's."""
    if isinstance(router, Router):
        return outputs[1]
    return outputs[1].to(torch.uint8).topk(router.topk).indices


@fused(token_arguments=2)
def _gates(
    logits: Tensor, experts: Tensor, renormalizes: bool, sigmoid: SigmoidRouting | None
) -> Tensor:
    if sigmoid is None and renormalizes:
        return logits.gather(1, experts).softmax(dim=1)
    if sigmoid is None:
        return logits.softmax(dim=1).gather(1, experts)
    gates = logits.gather(1, experts).sigmoid()
    if renormalizes:
        gates = gates / (gates.sum(dim=1, keepdim=True) + 1e-20)
    return gates * sigmoid.scale
