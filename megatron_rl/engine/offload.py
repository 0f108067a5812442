"""AdamW whose state lives on the host, and visits the device a slice at a time.

The arithmetic stays on the device, so an update is what it would be without offloading.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_rl.config import OptimizerConfig

MOMENTS = ("exp_avg", "exp_avg_sq")
SLICE_ELEMENTS = 2**24


class _Shard(NamedTuple):
    master: Tensor
    """Megatron's master weights, which it gives the gradient."""
    weights: Tensor
    """The same elements of the model's parameter, flat."""
    weight_decay: float


class OffloadedAdam:
    """Updates the shards that it has taken over from Megatron's optimizer."""

    def __init__(self, config: OptimizerConfig) -> None:
        self._config = config
        self._shards: list[_Shard] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        """By master: the flat moments, and `param` if the model is less precise than float32."""
        self.updates = 0

    def take_over(
        self, master: Tensor, parameter: Tensor, offset: int, weight_decay: float
    ) -> None:
        size, has_copy = master.numel(), master.dtype != parameter.dtype
        self.state[master] = {
            name: torch.zeros(size, pin_memory=master.is_cuda)
            for name in (*MOMENTS, *["param"] * has_copy)
        }
        if has_copy:
            self.state[master]["param"].copy_(master.detach().view(-1))
            # Megatron needs only its shape from here on.
            master.data = master.new_full((), torch.nan).expand_as(master)
        weights = parameter.detach().view(-1)[offset : offset + size]
        self._shards.append(_Shard(master, weights, weight_decay))

    def step(self, lr: float, divisor: Tensor | None) -> None:
        """Update every shard, with its gradient divided by `divisor` if that is given."""
        for shard in self._shards:
            for start in range(0, len(shard.weights), SLICE_ELEMENTS):
                self._update(shard, slice(start, start + SLICE_ELEMENTS), lr, divisor)
        self.updates += 1
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # a checkpoint may read the host's copy next

    def _update(self, shard: _Shard, span: slice, lr: float, divisor: Tensor | None) -> None:
        assert shard.master.grad is not None
        weights, gradient = shard.weights[span], shard.master.grad.view(-1)[span]
        at_home = {name: whole[span] for name, whole in self.state[shard.master].items()}
        here = {name: part.to(weights.device, non_blocking=True) for name, part in at_home.items()}
        master = here.get("param", weights)
        adamw(
            params=[master],
            grads=[gradient],
            exp_avgs=[here["exp_avg"]],
            exp_avg_sqs=[here["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[master.new_full((), self.updates)],
            fused=True,
            grad_scale=divisor,
            amsgrad=False,
            maximize=False,
            lr=lr,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            eps=self._config.eps,
            weight_decay=shard.weight_decay,
        )
        weights.copy_(master)
        for name, part in at_home.items():
            part.copy_(here[name], non_blocking=True)
