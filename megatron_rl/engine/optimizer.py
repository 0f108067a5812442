"""Megatron's AdamW optimizer, its learning-rate schedule, and access to its sharded state."""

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
from megatron_rl.model.kernels import Kernels
from megatron_rl.model.parameter_slices import ParameterSlice
from megatron_rl.model.weights import Block
from megatron_rl.parallel.world import local_device

# Added to the gradient norm before clipping, as in torch and Megatron.
CLIP_EPSILON = 1e-6


def learning_rate(
    config: OptimizerConfig, update: float, steps: int, updates_per_step: int
) -> float:
    """Return the learning rate for one optimizer update: linear warm-up, then the schedule.

    Args:
        config: The optimizer's settings.
        update: The number of the update, counted from 0.
        steps: The number of steps in the run. After them, the rate stays at its final value.
        updates_per_step: The number of optimizer updates in each step.
    """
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
    """AdamW with float32 master weights, run by Transformer Engine's kernel or by torch's.

    To update the model, call `gradient_norm` and then `step` on every rank.
    """

    def __init__(
        self, chunks: Sequence[Any], config: OptimizerConfig, kernels: Kernels, distributed: bool
    ) -> None:
        """Build the optimizer, and allocate Adam's state.

        Args:
            chunks: This rank's pipeline stages, each wrapped in Megatron's DDP.
            config: The optimizer's settings.
            kernels: The run's dtype, and whether it uses Transformer Engine.
            distributed: Whether to shard the optimizer's state over the data-parallel ranks.
        """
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
        with contextlib.nullcontext() if kernels.transformer_engine else _using_torch_adam():
            self._chain = megatron.get_megatron_optimizer(
                settings, list(chunks), use_gloo_process_groups=False
            )
        self._parts = [
            part for part in self._chain.chained_optimizers if part.optimizer is not None
        ]
        for part in self._parts:
            for group in part.optimizer.param_groups:
                # Megatron's scheduler would apply `wd_mult`, but that scheduler is not used here.
                group["weight_decay"] = config.weight_decay * group["wd_mult"]
                if isinstance(part.optimizer, torch.optim.AdamW):
                    group["fused"] = True
        self._offloaded = None
        if config.offload:
            self._offloaded = OffloadedAdam(config)
            for parameter, adam, master, offset in self._masters():
                self._offloaded.offload(master, parameter, offset, _weight_decay_of(master, adam))
        # Allocates Adam's state now, so that the first step already shows whether memory suffices.
        self.set_step(0)

    def __str__(self) -> str:
        name = "distributed AdamW" if self._distributed else "AdamW"
        if self._offloaded:
            return f"{name} from torch, offloaded"
        library = type(self._parts[0].optimizer).__module__.partition(".")[0]
        return f"{name} from {library}"

    def gradient_norm(self) -> float:
        """Hand the model's gradients to the master weights, and return their global L2 norm.

        This is a collective, and its result is the same on every rank.
        """
        self._chain.prepare_grads()
        return float(self._chain.get_grad_norm())

    @torch.no_grad()
    def step(self, lr: float, gradient_norm: float) -> None:
        """Clip the gradients and update the weights.

        Megatron's `step` is not used, because it would compute the norm again and apply even a NaN
        gradient.

        Args:
            lr: The learning rate for this update.
            gradient_norm: The result of `gradient_norm`, which must have been called first.
        """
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
        """Clear the gradients that the optimizer holds. DDP's buffers must be zeroed separately."""
        self._chain.zero_grad()

    def state_blocks(
        self, parameter_slices: Sequence[ParameterSlice], name: str, main_only: bool
    ) -> Iterator[Block]:
        """Yield views of one kind of this rank's optimizer state, as blocks of the model's weights.

        Args:
            parameter_slices: The slices of this rank's parameters.
            name: The kind of state: `param` (the master weights), `grad`, `exp_avg` or
                `exp_avg_sq`.
            main_only: Whether to skip duplicates, so that the blocks of all ranks together cover
                each trained weight exactly once.
        """
        masters = {entry[0]: entry[1:] for entry in self._masters()}
        for local in parameter_slices:
            # Under the distributed optimizer, data-parallel ranks hold different parts, not copies.
            replica = local.replica[:2] if self._distributed else local.replica
            if local.parameter not in masters or (main_only and any(replica)):
                continue
            adam, master, master_offset = masters[local.parameter]
            if self._offloaded and name != "grad":
                flat = self._offloaded.state[master][name]
            else:
                flat = _state_tensor(adam, master, name).detach().view(-1)
            # Intersect the slice with the master weights, both as ranges of the flat parameter.
            first = max(master_offset, local.offset)
            stop = min(master_offset + len(flat), local.offset + math.prod(local.shape))
            if first < stop:
                block = replace(local.block(), prefix=f"optimizer.state.{name}.")
                overlap = flat[first - master_offset : stop - master_offset]
                yield from block.cover(first - local.offset, overlap)

    def set_step(self, updates: int) -> None:
        """Set the number of updates made so far, which Adam's bias correction depends on."""
        if self._offloaded:
            self._offloaded.updates = updates
            return
        for part in self._parts:
            for group in part.optimizer.param_groups:
                if not isinstance(part.optimizer, torch.optim.AdamW):
                    group["step"] = updates
                    continue
                for master in group["params"]:  # torch keeps a count for each parameter
                    _state_tensor(part.optimizer, master, "step").fill_(updates)

    def _masters(self) -> Iterator[tuple[Tensor, Any, Tensor, int]]:
        """Yield each parameter, its Adam, its master weights and their offset in the parameter."""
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
def _using_torch_adam() -> Iterator[None]:
    """Make Megatron build torch's AdamW, even if Transformer Engine or Apex is installed."""
    previous = megatron.USING_PYTORCH_OPTIMIZER
    megatron.USING_PYTORCH_OPTIMIZER = True
    try:
        yield
    finally:
        megatron.USING_PYTORCH_OPTIMIZER = previous


def _weight_decay_of(master: Tensor, adam: Any) -> float:
    (decay,) = (
        group["weight_decay"]
        for group in adam.param_groups
        if any(parameter is master for parameter in group["params"])
    )
    return decay


def _state_tensor(adam: Any, master: Tensor, name: str) -> Tensor:
    if name == "param":
        return master
    if name == "grad":
        assert master.grad is not None
        return master.grad
    state = adam.state[master]
    if not state:  # Adam would create its state only in its first step
        state.update({moment: torch.zeros_like(master) for moment in MOMENTS})
        if isinstance(adam, torch.optim.AdamW):
            state["step"] = master.new_zeros(())
    return state[name]
