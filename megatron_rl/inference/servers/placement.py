"""Where the servers that a run starts for itself will lie, and with how much memory."""

import os
from typing import NamedTuple

import torch

from megatron_rl.config import Config
from megatron_rl.engine.memory import estimate_memory
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.families.deepseek_v3 import LatentAttention
from megatron_rl.model.families.qwen3_5 import DeltaNet
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.runtime.errors import UserError

# Of a shared GPU: what the trainer's resting state and a server may take together.
USABLE_SHARE = 0.85
# What a server needs on each GPU for activations and CUDA graphs, beside its weights and cache.
WORKING_BYTES = 2e9


class Placement(NamedTuple):
    """On a CPU, `server.devices` only decides how many servers there are."""

    devices: list[list[int]]
    """Each server's."""
    sleeps: bool
    """The servers free their devices while the trainer uses them."""
    memory_share: float | None = None
    """Of each GPU, if the trainer shares it."""
    max_sequences: int | None = None
    """How many sequences a server has memory to run at once. None on a CPU."""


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
    total = torch.cuda.get_device_properties(0).total_memory
    if min(devices) >= world_size:
        # The user's command may quantise the model or offload it, so nothing is refused here.
        cache = _cache_bytes(config, model, dtype, USABLE_SHARE * total)
        return Placement(by_server, False, None, _max_sequences(config, model, cache))
    if config.rollout.max_staleness or server.weight_sync == "collective":
        setting = "rollout.max_staleness" if config.rollout.max_staleness else "a collective sync"
        raise UserError(
            f"{setting} needs servers on GPUs of their own: the trainer has the first "
            f"{world_size}, so name others in server.devices"
        )
    # A server is awake only while the trainer holds no activations.
    parts = estimate_memory(config, model, world_size, dtype.itemsize, 0, teacher, lora)
    resting = sum(parts.values()) - parts["activations"]
    left = USABLE_SHARE * total - resting
    cache = _cache_bytes(config, model, dtype, left)
    # Without a limit on prompts, those that the server's cache cannot hold are left out.
    tokens = (config.data.max_prompt_tokens or 1) + config.rollout.max_new_tokens
    if cache <= _key_value_bytes(model, size, dtype, tokens) + _state_bytes(model, size):
        raise UserError(
            f"the trainer keeps {resting / 1e9:.0f} GB on each GPU, which leaves no room for a "
            f"server with the cache for a sample of {tokens:,} tokens: name other GPUs in "
            "server.devices, or set optimizer.offload"
        )
    return Placement(by_server, True, round(left / total, 2), _max_sequences(config, model, cache))


def _cache_bytes(config: Config, model: Architecture, dtype: torch.dtype, memory: float) -> float:
    """Return what is left for the cache when a server gets `memory` bytes on each of its GPUs."""
    weights = model.parameter_count * dtype.itemsize / config.server.tensor_parallel
    return memory - weights - WORKING_BYTES


def _max_sequences(config: Config, model: Architecture, cache: float) -> int:
    """Limit the running sequences to those that the run sends, and whose recurrent state fits.

    vLLM refuses to start a hybrid model unless its cache has a state for every sequence.
    """
    state = _state_bytes(model, config.server.tensor_parallel)
    if not state or cache < state:
        return config.server.concurrency
    return min(config.server.concurrency, int(cache / state))


def _key_value_bytes(model: Architecture, gpus: int, dtype: torch.dtype, tokens: int) -> float:
    """Return the size of one sample's attention cache on each of a server's GPUs."""
    elements = 0.0
    for layer in model.attentions.values():
        if isinstance(layer, LatentAttention):
            per_token: float = layer.kv_rank + layer.rope.width
        else:
            per_token = max(layer.kv_heads / gpus, 1) * (layer.head_dim + layer.value_dim)
        elements += per_token * min(tokens, layer.window or tokens, model.context)
    return elements * dtype.itemsize


def _state_bytes(model: Architecture, gpus: int) -> float:
    """Return the size of one sequence's recurrent state, in float32, on each of a server's GPUs."""
    elements = 0
    for layer in model.layers:
        if isinstance(mixer := layer.mixer, DeltaNet):
            elements += mixer.value_heads * mixer.key_dim * mixer.value_dim
            elements += mixer.key_heads * sum(mixer.qkv) * (mixer.taps - 1)
    return elements * torch.float32.itemsize / gpus
