"""The choice of GPUs and memory limits for the inference servers that a run starts for itself."""

import os
from typing import NamedTuple

import torch

from megatron_rl.config import Config
from megatron_rl.engine.memory import USABLE_SHARE, MemoryEstimator
from megatron_rl.inference.servers.memory import ServerMemory
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.runtime.errors import UserError


class ServerPlacement(NamedTuple):
    """The GPUs and the memory limits of the inference servers that a run starts for itself."""

    devices: list[list[int]]
    """Each inner list holds one server's GPUs. On a CPU, only the number of lists matters."""
    sleeps: bool
    """If true, the servers share the trainer's devices, and free them while it trains."""
    memory_share: float | None = None
    """A server may take this share of each GPU. It is None unless the trainer shares the GPUs."""
    max_sequences: int | None = None
    """A server has memory to run this many sequences at once. It is None on a CPU."""


def place_servers(
    config: Config,
    model: Architecture,
    world_size: int,
    dtype: torch.dtype,
    teacher: Architecture | None = None,
    lora: Lora | None = None,
) -> ServerPlacement:
    """Decide on which GPUs a run starts its inference servers, and how much memory they get.

    The trainer has the node's first `world_size` GPUs. The servers share those, unless
    `server.devices` names only others.

    Args:
        config: The run's config.
        model: The architecture of the policy.
        world_size: The number of the trainer's ranks.
        dtype: The dtype of the weights, in the trainer and in the servers.
        teacher: The architecture of a teacher model that the ranks also hold, if there is one.
        lora: The adapter that is trained, if there is one.

    Raises:
        UserError: The job spans several nodes, or this node's GPUs cannot hold what is asked for.
    """
    if int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) < world_size:
        raise UserError(
            "a run can start servers on one node only, and this job has several: start the "
            "servers separately and set rollout.urls, as launch/slurm_with_servers.sbatch does"
        )
    has_gpu = torch.cuda.is_available()
    gpus_per_server = config.server.tensor_parallel
    devices = config.server.devices or list(range(world_size if has_gpu else gpus_per_server))
    if len(devices) % gpus_per_server:
        raise UserError(
            f"server.tensor_parallel does not divide the trainer's {world_size} GPUs: "
            "change it, or name the servers' GPUs in server.devices"
        )
    by_server = [
        devices[first : first + gpus_per_server]
        for first in range(0, len(devices), gpus_per_server)
    ]
    if not has_gpu:
        return ServerPlacement(by_server, sleeps=not config.rollout.max_staleness)

    visible_gpus = torch.cuda.device_count()
    if max(devices) >= visible_gpus:
        raise UserError(
            f"server.devices names GPU {max(devices)}, and this node shows {visible_gpus} GPUs, "
            "which are numbered from 0"
        )
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory
    server = ServerMemory(model, gpus_per_server, dtype.itemsize, config.server.quantization)
    if min(devices) >= world_size:
        # The user's command may quantise the model or offload it, so its size is not checked here.
        cache_bytes = server.cache_bytes(USABLE_SHARE * gpu_bytes)
        max_sequences = _max_sequences(config, server, cache_bytes)
        return ServerPlacement(by_server, sleeps=False, max_sequences=max_sequences)

    if config.rollout.max_staleness or config.server.weight_sync == "collective":
        setting = "rollout.max_staleness" if config.rollout.max_staleness else "a collective sync"
        raise UserError(
            f"{setting} needs servers on GPUs of their own: the trainer has the first "
            f"{world_size}, so name other GPUs in server.devices"
        )
    # A server is awake only while the trainer holds no activations.
    trainer = MemoryEstimator(config, model, dtype.itemsize, teacher, lora)
    trainer_bytes = trainer.between_steps(config, world_size)
    server_bytes = USABLE_SHARE * gpu_bytes - trainer_bytes
    cache_bytes = server.cache_bytes(server_bytes)
    # With no `max_prompt_tokens`, the run later leaves out the prompts that the cache cannot hold.
    tasks = config.task_configs.values()
    tokens = max((task.data.max_prompt_tokens or 1) + task.rollout.max_new_tokens for task in tasks)
    if cache_bytes <= server.sequence_bytes(tokens):
        raise UserError(
            f"the trainer keeps {trainer_bytes / 1e9:.0f} GB on each GPU, which leaves no room for "
            f"a server with the cache for a sample of {tokens:,} tokens: name other GPUs in "
            "server.devices, or set optimizer.offload"
        )
    return ServerPlacement(
        by_server,
        sleeps=True,
        memory_share=round(server_bytes / gpu_bytes, 2),
        max_sequences=_max_sequences(config, server, cache_bytes),
    )


def _max_sequences(config: Config, server: ServerMemory, cache: float) -> int:
    """Return `server.concurrency`, or the number of recurrent states in `cache` bytes if lower.

    vLLM refuses to start a hybrid model unless its cache has a state for every sequence.
    """
    state = server.state_bytes
    if not state or cache < state:
        return config.server.concurrency
    return min(config.server.concurrency, int(cache / state))
