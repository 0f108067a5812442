"""The routers of MoE layers, which choose each token's experts in float32."""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_rl.model.shapes import Experts


class SoftmaxRouter(TopKRouter):
    """Megatron's router, without its float32 copy of the hidden states."""

    def __init__(self, shape: Experts, config: Any, groups: Any) -> None:
        super().__init__(config=config, pg_collection=groups)

    def gating(self, hidden: Tensor) -> Tensor:
        """Return the float32 logits, [positions, 1, experts]."""
        logits = _Float32Logits.apply(hidden.flatten(0, -2), self.weight)
        logits = logits.view(*hidden.shape[:-1], -1)
        return logits if self.bias is None else logits + self.bias


class _Float32Logits(torch.autograd.Function):
    """`hidden @ weight.T`, not rounded to the model's dtype, since near ties decide the routes."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        if hidden.is_cuda and hidden.dtype != torch.float32:
            return torch.mm(hidden, weight.t(), out_dtype=torch.float32)
        return hidden.float() @ weight.float().t()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        d_logits = gradients[0].to(hidden.dtype)
        return d_logits @ weight, d_logits.t() @ hidden if ctx.needs_input_grad[1] else None


class SigmoidRouter(SoftmaxRouter):
    """Chooses by sigmoids plus a fixed bias, within the best groups of experts.

    Megatron's own would train the bias, always renormalise, and rank groups by another count.
    """

    def __init__(self, shape: Experts, config: Any, groups: Any) -> None:
        super().__init__(shape, config, groups)
        assert shape.sigmoid is not None
        self._rule = shape.sigmoid
        self._renormalizes = shape.renormalize
        self.expert_bias = torch.nn.Parameter(torch.empty(shape.count), requires_grad=False)

    def routing(self, logits: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """[positions, experts]: the gates, and which were chosen."""
        scores = logits.flatten(0, -2).sigmoid()
        arguments = scores.detach() + self.expert_bias, self.topk, None, None
        if self.router_replay is None:
            experts = self._best(*arguments)[1]
        else:
            experts = self.router_replay.get_replay_topk(*arguments, self._best)[1]
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, experts, True)
        gates = scores * chosen
        if self._renormalizes:
            gates = gates / (gates.sum(dim=1, keepdim=True) + 1e-20)
        return gates * self._rule.scale, chosen

    def _best(self, scores: Tensor, count: int, *_: Any) -> Any:
        """A group is as good as its two best experts."""
        grouped = scores.unflatten(1, (self._rule.groups, -1))
        best = grouped.topk(2).values.sum(dim=2).topk(self._rule.groups_per_token).indices
        barred = scores.new_full(grouped.shape[:2], -torch.inf).scatter_(1, best, 0.0)
        return (grouped + barred[..., None]).flatten(1).topk(count)
