"""A small random model of the user's design, and a batch that tries every mask."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from megatron_rl.checkpoint.hf import SINGLE_FILE
from megatron_rl.config import Config, ParallelConfig, RolloutConfig
from megatron_rl.data.sample import Group, Sample
from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.engine.verification.reference import Example, score_fully
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Adapter, Lora

GROUP_SIZE, PROMPT_TOKENS, RESPONSE_TOKENS = 4, 80, 48


def shrunk_config(model: Architecture, layout: ParallelConfig) -> Any:
    """Keeps the heads, the experts, the biases and the RoPE, which the layout has to split."""
    given, attention = model.hf_config.to_dict(), next(iter(model.attentions.values()))
    layers = min(len(model.layers), layout.pipeline * layout.virtual_pipeline + 1)
    fields = {name: 16 * layout.tensor for name in given if name.endswith("intermediate_size")}
    limits = {"sliding_window": RESPONSE_TOKENS, "first_k_dense_replace": 1}
    limits |= dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 32)
    fields |= {name: min(given[name], limit) for name, limit in limits.items() if given.get(name)}
    kinds = itertools.cycle(dict.fromkeys(given.get("layer_types") or ()))
    shrunk = (
        given
        | fields
        | {
            "num_hidden_layers": layers,
            "hidden_size": math.lcm(attention.heads, 16),
            "head_dim": given.get("head_dim")
            or attention.head_dim,  # attention has a kernel for each
            "vocab_size": 1009,
            **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
        }
    )
    if "layer_types" in given:
        shrunk["layer_types"] = list(itertools.islice(kinds, layers))
    shrunk.pop("quantization_config", None)
    return type(model.hf_config).from_dict(shrunk)


def shrunk_lora(lora: Lora, small: Architecture) -> Lora:
    """Adapt a matrix in every layer of the small model if `lora` adapts it in any layer.

    The real adapter may be only on late layers, which the small model does not have.
    """
    modules: dict[str, Sequence[Any]] = {}
    for name, rank_and_scale in lora.modules.items():
        for layer in range(len(small.layers)):
            modules.setdefault(re.sub(r"layers\.\d+", f"layers.{layer}", name), rank_and_scale)
    return replace(lora, modules=modules)


@torch.no_grad()
def random_model(config: Any, kind: Any = AutoModelForCausalLM) -> Any:
    """No weight is left at 0 or 1, where a mix-up would not show."""
    model = kind.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in _stored_tensors(model).items():
        # A decay that is slow enough for a state to matter many positions later.
        mean = -3.0 if name.endswith("A_log") else float(tensor.mean()) * ("norm" in name)
        spread = tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.2
        tensor.normal_(mean, spread, generator=generator)
    return model


def save_random_model(config: Any, folder: Path) -> None:
    """On any rank. `save_pretrained` writes only on rank 0."""
    tensors = _stored_tensors(random_model(config))
    tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    _damp_later_layers(tensors, config.num_hidden_layers)
    save_file(tensors, folder / SINGLE_FILE)
    config.to_json_file(folder / "config.json")


def _damp_later_layers(tensors: dict[str, torch.Tensor], layers: int) -> None:
    """Let all the layers after the first two add no more to the residual than one layer would.

    A long pipeline needs many layers. At full strength, random ones amplify rounding errors until
    the limits that follow from those errors would let any gradient pass.
    """
    for name, tensor in tensors.items():
        output = re.search(r"layers\.(\d+)\..*(o_proj|out_proj|down_proj)", name)
        if output and int(output[1]) >= 2:
            tensor /= layers - 2


def _stored_tensors(model: Any) -> dict[str, torch.Tensor]:
    """A tied output layer is left out."""
    stored = model.state_dict()
    return dict(model.named_parameters()) | {n: b for n, b in model.named_buffers() if n in stored}


def random_adapter(lora: Lora) -> Adapter:
    """B is not 0 either, or A would have no gradient."""
    fresh, scale = Adapter.fresh(lora, 0), max(scale for _, scale in lora.modules.values())

    def factor(name: str, shape: Sequence[int]) -> torch.Tensor:
        drawn = fresh.factor(f"{name}.drawn", shape)
        return (drawn / scale if name.endswith("lora_B") else drawn).bfloat16().float()

    return Adapter(lora, factor)


def random_groups(
    model: Architecture, count: int, rollout: RolloutConfig, seed: int, token_budget: int
) -> list[Group]:
    """Return responses of all lengths with holes in their masks, and with what `rollout` replays.

    The last sample fills a micro-batch of `token_budget` alone, since attention has a separate
    kernel for that.
    """
    rng = np.random.default_rng(seed)
    room = max(model.hf_config.max_position_embeddings // 2, 2)
    groups = []
    for number in range(count):
        prompt = rng.integers(model.vocab, size=rng.integers(1, min(PROMPT_TOKENS, room)))
        group = []
        for member in range(GROUP_SIZE):
            length = int(rng.integers(1, min(RESPONSE_TOKENS, room)))
            if (number, member) == (count - 1, GROUP_SIZE - 1):
                length = min(max(token_budget + 1 - len(prompt), length), room)
            response = rng.integers(model.vocab, size=length)
            sample = Sample(prompt, response, reward=rng.random(), group_id=number)
            sample.loss_mask = (rng.random(len(response)) < 0.8) | (np.arange(len(response)) == 0)
            if rollout.truncates:
                others = (rng.integers(model.vocab, size=rng.integers(20)) for _ in response)
                sample.sampling_mask = SamplingMask.of(list(map(np.append, others, response)))
            if rollout.replay_routing:
                layers, choices, experts, _ = model.route_shape
                scores = rng.random((len(prompt) + len(response), layers, experts))
                sample.routed_experts = scores.argsort()[..., :choices]
            group.append(sample)
        groups.append(group)
    return groups


@torch.no_grad()
def with_other_logprobs(
    reference: Any, examples: Sequence[Example], config: Config, off_policy: bool
) -> None:
    """Near the model's own: a reference's, a teacher's, and the old and the sampler's ones."""
    rng = np.random.default_rng(1)

    def near(logprobs: torch.Tensor, spread: float) -> torch.Tensor:
        return (logprobs + torch.tensor(rng.normal(0, spread, len(logprobs)))).float().double()

    for number, example in enumerate(examples):
        sample = example.sample
        whole, _, as_sampled = score_fully(reference, sample, config.rollout.temperature)
        example.ref = near(whole, 0.2)
        example.teacher = near(whole, 0.5) if config.distillation.teacher else None
        if off_policy:
            example.old, example.old_whole = near(as_sampled, 0.2), near(whole, 0.2)
            # Every other sample is close enough for a sequence mask to keep it.
            sample.rollout_logprobs = np.zeros(len(sample.response_ids))
            sample.rollout_logprobs[sample.trainable] = near(example.old, (1e-4, 0.2)[number % 2])
