"""AdamW whose state is kept in host memory, and copied to the device one slice at a time.

The arithmetic stays on the device, so an update is the same as without offloading.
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
    """`master` is Megatron's tensor of master weights, to which Megatron attaches the gradient."""
    weights: Tensor
    """`weights` is a flat view of the same elements in the model's parameter."""
    weight_decay: float


class OffloadedAdam:
    """An AdamW that updates Megatron's master weights with state from host memory."""

    def __init__(self, config: OptimizerConfig) -> None:
        self._config = config
        self._shards: list[_Shard] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        """`state` maps each master tensor to its flat moments on the host.

        If the model is less precise than float32, the master weights themselves are there too, as
        `param`.
        """
        self.updates = 0

    def offload(self, master: Tensor, parameter: Tensor, offset: int, weight_decay: float) -> None:
        """Allocate one master tensor's state on the host, and update it in every later `step`.

        Args:
            master: Megatron's float32 master weights. If they are a copy of the parameter, their
                device memory is freed.
            parameter: The model's parameter.
            offset: Where `master` starts in the flattened parameter.
            weight_decay: The weight decay for this parameter.
        """
        size = master.numel()
        has_master_copy = master.dtype != parameter.dtype
        names = (*MOMENTS, "param") if has_master_copy else MOMENTS
        self.state[master] = {name: torch.zeros(size, pin_memory=master.is_cuda) for name in names}
        if has_master_copy:
            self.state[master]["param"].copy_(master.detach().view(-1))
            # Megatron needs only the shape from now on. NaN would expose any read of the values.
            master.data = master.new_full((), torch.nan).expand_as(master)
        weights = parameter.detach().view(-1)[offset : offset + size]
        self._shards.append(_Shard(master, weights, weight_decay))

    def step(self, lr: float, divisor: Tensor | None) -> None:
        """Make one AdamW update at rate `lr`, dividing the gradients by `divisor` if given."""
        for shard in self._shards:
            for start in range(0, len(shard.weights), SLICE_ELEMENTS):
                self._update(shard, slice(start, start + SLICE_ELEMENTS), lr, divisor)
        self.updates += 1
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # a checkpoint may read the host's copy next

    def _update(self, shard: _Shard, span: slice, lr: float, divisor: Tensor | None) -> None:
        assert shard.master.grad is not None
        weights = shard.weights[span]
        gradient = shard.master.grad.view(-1)[span]
        on_host = {name: tensor[span] for name, tensor in self.state[shard.master].items()}
        on_device = {
            name: part.to(weights.device, non_blocking=True) for name, part in on_host.items()
        }
        master = on_device.get("param", weights)
        adamw(
            params=[master],
            grads=[gradient],
            exp_avgs=[on_device["exp_avg"]],
            exp_avg_sqs=[on_device["exp_avg_sq"]],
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
        for name, part in on_host.items():
            part.copy_(on_device[name], non_blocking=True)
