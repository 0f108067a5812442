"""What Megatron's MoE layer lacks for some families."""

from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_rl.model.kit import WholeLinear
from megatron_rl.model.shapes import Experts
from megatron_rl.parallel.sharding import sum_over_sequence_shards

# megatron-core 0.16 reads this name in its router, and defines it only with Transformer Engine.
vars(moe_utils).setdefault("te_general_gemm", None)


def complete_experts(layer: Any, shape: Experts) -> None:
    """For a TransformerLayer that Megatron has just built."""
    moe, config = layer.mlp, layer.config
    if shape.sigmoid:
        moe.router = SigmoidRouter(shape, config, layer.pg_collection)
        moe.router.set_layer_number(layer.layer_number)
    if shape.shared_gate_name:
        # Megatron's own gate is no module, so it could not take an adapter.
        moe.shared_experts.gate = WholeLinear(config.hidden_size, 1, False, config)
        moe.shared_experts.register_forward_hook(_gated)
    for expert in moe.experts.local_experts if shape.expert.bias else ():
        expert.linear_fc2.register_forward_hook(lambda _, __, outputs: (outputs[0], None))
        expert.register_forward_hook(_with_its_bias)
        sum_over_sequence_shards(expert.linear_fc2.bias, config)


def _gated(shared: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output * shared.gate(inputs[0]).sigmoid()


def _with_its_bias(expert: Any, inputs: tuple[Tensor, Tensor], outputs: Any) -> tuple[Tensor, None]:
    """TP ranks' outputs are summed, so each adds a share. In Megatron each would add all."""
    shares = inputs[1][:, None] / expert.config.tensor_model_parallel_size
    return torch.addcmul(outputs[0], shares.to(outputs[0].dtype), expert.linear_fc2.bias), None


class SigmoidRouter(TopKRouter):
    """Megatron's would train the bias, always renormalise, and rank groups by another count."""

    def __init__(self, shape: Experts, config: Any, groups: Any) -> None:
        super().__init__(config=config, pg_collection=groups)
        assert shape.sigmoid is not None
        self._rule, self._renormalizes = shape.sigmoid, shape.renormalize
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
