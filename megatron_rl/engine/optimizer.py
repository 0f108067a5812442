"""Megatron's AdamW, its learning-rate schedule, and its state in the model's own coordinates."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core import optimizer as megatron
from torch import Tensor

from megatron_rl.config import OptimizerConfig
from megatron_rl.engine.offload import MOMENTS, OffloadedAdam
from megatron_rl.model.distributed.placement import Placement
from megatron_rl.model.kernels import Kernels
from megatron_rl.model.weights import Block
from megatron_rl.parallel.world import local_device

# Added to the gradient norm before clipping, as in torch and Megatron.
CLIP_EPSILON = 1e-6


def learning_rate(
    config: OptimizerConfig, update: float, steps: int, updates_per_step: int
) -> float:
    """The rate for an update, counted from 0, in a run of `steps` steps."""
    warmup = config.warmup_steps * updates_per_step
    if update < warmup:
        return config.lr * min(update + 1, warmup) / warmup
    progress = min((update - warmup) / max(steps * updates_per_step - warmup, 1), 1)
    decay = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return config.min_lr + (config.lr - config.min_lr) * decay[config.schedule]


class Optimizer:
    """AdamW with float32 master weights. Its kernel is Transformer Engine's or torch's."""

    def __init__(
        self, chunks: Sequence[Any], config: OptimizerConfig, kernels: Kernels, distributed: bool
    ) -> None:
        self._clip = config.clip_grad
        self._distributed = distributed
        dtype = kernels.dtype
        settings = megatron.OptimizerConfig(
            optimizer="adam",
            lr=config.lr,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            weight_decay=config.weight_decay,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=distributed,
        )
        with contextlib.nullcontext() if kernels.transformer_engine else _preferring_torchs_adam():
            self._chain = megatron.get_megatron_optimizer(
                settings, list(chunks), use_gloo_process_groups=False
            )
        self._parts = [
            part for part in self._chain.chained_optimizers if part.optimizer is not None
        ]
        for part in self._parts:
            for group in part.optimizer.param_groups:
                # Megatron leaves this product to its own scheduler.
                group["weight_decay"] = config.weight_decay * group["wd_mult"]
                if isinstance(part.optimizer, torch.optim.AdamW):
                    group["fused"] = True
        self._offloaded = None
        if config.offload:
            self._offloaded = OffloadedAdam(config)
            for parameter, adam, master, offset in self._masters():
                self._offloaded.take_over(master, parameter, offset, _decay_of(master, adam))
        # Makes Adam's state now, so that the first step already shows whether memory suffices.
        self.set_step(0)

    def __str__(self) -> str:
        if self._offloaded:
            return f"{'distributed ' * self._distributed}AdamW from torch, offloaded"
        library = type(self._parts[0].optimizer).__module__.partition(".")[0]
        return f"{'distributed ' * self._distributed}AdamW from {library}"

    def gradient_norm(self) -> float:
        """Takes over the model's gradients. The same on every rank."""
        self._chain.prepare_grads()
        return float(self._chain.get_grad_norm())

    @torch.no_grad()
    def step(self, lr: float, gradient_norm: float) -> None:
        """Clip and update. Megatron's own `step` takes the norm too, and would apply a NaN."""
        divisor = None
        if self._clip and gradient_norm + CLIP_EPSILON > self._clip:
            excess = (gradient_norm + CLIP_EPSILON) / self._clip
            divisor = torch.full((), excess, dtype=torch.float32, device=local_device())
        if self._offloaded:
            self._offloaded.step(lr, divisor)
            return
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["lr"] = lr
            if isinstance(part.optimizer, torch.optim.AdamW):
                # The fused kernel divides by this as it reads the gradient, which saves a pass.
                vars(part.optimizer)["grad_scale"] = divisor
            elif divisor is not None and (masters := part.get_parameters()):
                torch._foreach_div_([master.grad for master in masters], divisor)
        self._chain.step_with_ready_grads()

    def zero_grad(self) -> None:
        self._chain.zero_grad()

    def state_blocks(
        self, placements: Sequence[Placement], name: str, main_only: bool
    ) -> Iterator[Block]:
        """This rank's `param` (the master weights), `grad` or a moment, as views.

        With `main_only`, the ranks' blocks together cover the model exactly once.
        """
        masters = {entry[0]: entry[1:] for entry in self._masters()}
        for local in placements:
            copy = local.replica[:2] if self._distributed else local.replica
            if local.parameter not in masters or (main_only and any(copy)):
                continue
            adam, master, offset = masters[local.parameter]
            if self._offloaded and name != "grad":
                flat = self._offloaded.state[master][name]
            else:
                flat = _state(adam, master, name).detach().view(-1)
            first = max(offset, local.first)
            stop = min(offset + len(flat), local.first + math.prod(local.shape))
            if first < stop:
                block = replace(local.block(), prefix=f"optimizer.state.{name}.")
                yield from block.cover(first - local.first, flat[first - offset : stop - offset])

    def set_step(self, updates: int) -> None:
        """Adam's count, for its bias correction. torch needs a tensor for each parameter."""
        if self._offloaded:
            self._offloaded.updates = updates
            return
        for part in self._parts:
            for group in part.optimizer.param_groups:
                if not isinstance(part.optimizer, torch.optim.AdamW):
                    group["step"] = updates
                    continue
                for master in group["params"]:
                    _state(part.optimizer, master, "step").fill_(updates)

    def _masters(self) -> Iterator[tuple[Tensor, Any, Tensor, int]]:
        """Each parameter, its Adam, its master weights, and where in it those start."""
        for part in self._parts:
            adam = part.optimizer
            if self._distributed:
                for parameter, (group, index) in part.model_param_group_index_map.items():
                    offset = part._get_model_param_range_map(parameter)["param"].start
                    yield parameter, adam, adam.param_groups[group]["params"][index], offset
            elif hasattr(part, "float16_groups"):
                for pair in zip(part.float16_groups, part.fp32_from_float16_groups, strict=True):
                    for parameter, master in zip(*pair, strict=True):
                        yield parameter, adam, master, 0
            else:
                for parameter in part.get_parameters():
                    yield parameter, adam, parameter, 0


@contextlib.contextmanager
def _preferring_torchs_adam() -> Iterator[None]:
    """Megatron otherwise takes Transformer Engine's or Apex's Adam wherever one is installed."""
    before = megatron.USING_PYTORCH_OPTIMIZER
    megatron.USING_PYTORCH_OPTIMIZER = True
    try:
        yield
    finally:
        megatron.USING_PYTORCH_OPTIMIZER = before


def _decay_of(master: Tensor, adam: Any) -> float:
    (group,) = (g for g in adam.param_groups if any(each is master for each in g["params"]))
    return group["weight_decay"]


def _state(adam: Any, master: Tensor, name: str) -> Tensor:
    if name == "param":
        return master
    if name == "grad":
        assert master.grad is not None
        return master.grad
    state = adam.state[master]
    if not state:  # Adam makes its state on its first step
        state.update({moment: torch.zeros_like(master) for moment in MOMENTS})
        if isinstance(adam, torch.optim.AdamW):
            state["step"] = master.new_zeros(())
    return state[name]
