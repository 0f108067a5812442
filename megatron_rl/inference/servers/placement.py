"""Where the servers that a run starts for itself will lie, and with how much memory."""

import os
from typing import NamedTuple

import torch

from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora import Lora
from megatron_rl.model.memory import estimate_memory
from megatron_rl.runtime.errors import UserError

# Of a shared GPU: what the trainer's resting state and a server may take together.
USABLE_SHARE = 0.85


class Placement(NamedTuple):
    """On a CPU, `server.devices` only decides how many servers there are."""

    devices: list[list[int]]
    """Each server's."""
    sleeps: bool
    """The servers free their devices while the trainer uses them."""
    memory_share: float | None = None
    """Of each GPU, if the trainer shares it."""


def place_servers(
    config: Config,
    model: Architecture,
    world_size: int,
    dtype: torch.dtype,
    teacher: Architecture | None = None,
    lora: Lora | None = None,
) -> Placement:
    """Refuses what one node cannot run."""
    server, has_gpu = config.server, torch.cuda.is_available()
    if int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) < world_size:
        raise UserError(
            "a run starts its own servers on one node only: on several, set rollout.urls, "
            "as launch/slurm_with_servers.sbatch does"
        )
    size = server.tensor_parallel
    devices = server.devices or list(range(world_size if has_gpu else size))
    if len(devices) % size:
        raise UserError(f"server.tensor_parallel does not divide the trainer's {world_size} GPUs")
    by_server = [devices[first : first + size] for first in range(0, len(devices), size)]
    if not has_gpu:
        return Placement(by_server, sleeps=not config.rollout.max_staleness)
    if max(devices) >= (visible := torch.cuda.device_count()):
        raise UserError(f"server.devices names GPU {max(devices)}, and this node shows {visible}")
    if min(devices) >= world_size:
        return Placement(by_server, sleeps=False)
    if config.rollout.max_staleness or server.weight_sync == "collective":
        setting = "rollout.max_staleness" if config.rollout.max_staleness else "a collective sync"
        raise UserError(
            f"{setting} needs servers on GPUs of their own: the trainer has the first "
            f"{world_size}, so name others in server.devices"
        )
    # A server is awake only while the trainer holds no activations.
    parts = estimate_memory(config, model, world_size, dtype.itemsize, 0, teacher, lora)
    resting = sum(parts.values()) - parts["activations"]
    return Placement(by_server, True, _memory_share(config, model, dtype, resting))


def _memory_share(config: Config, model: Architecture, dtype: torch.dtype, resting: float) -> float:
    total = torch.cuda.get_device_properties(0).total_memory
    left = USABLE_SHARE * total - resting
    if left <= model.parameter_count * dtype.itemsize / config.server.tensor_parallel:
        raise UserError(
            f"the trainer keeps {resting / 1e9:.0f} GB on each GPU, which leaves no room for a "
            "server: name other GPUs in server.devices, or set optimizer.offload"
        )
    return round(left / total, 2)
