"""A small random model of the user's design, and a batch that tries every mask."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from megatron_rl.checkpoint.hf import SINGLE_FILE
from megatron_rl.commands.verify.reference import score
from megatron_rl.config import ParallelConfig
from megatron_rl.data.sample import Group, Sample
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.weights import stored_views

GROUP_SIZE, PROMPT_TOKENS, RESPONSE_TOKENS = 4, 80, 48


def shrunk_config(model: Architecture, layout: ParallelConfig) -> Any:
    """Keeps the heads, the experts, the biases and the RoPE, which the layout has to split."""
    layers = min(model.layers, layout.pipeline * layout.virtual_pipeline + 1)
    fields = model.hf_config.to_dict() | {
        "num_hidden_layers": layers,
        "hidden_size": math.lcm(model.heads, 16),
        "head_dim": model.head_dim,  # attention has a kernel for each
        "intermediate_size": 16 * layout.tensor,
        "vocab_size": 1009,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if "moe_intermediate_size" in fields:
        fields["moe_intermediate_size"] = fields["intermediate_size"]
    if model.window is not None:
        fields["sliding_window"] = min(model.window, RESPONSE_TOKENS)
    if model.layer_types is not None:
        fields["layer_types"] = [
            model.layer_types[0],
            *model.layer_types[model.layers - layers + 1 :],
        ]
    return type(model.hf_config).from_dict(fields)


def random_model(config: Any) -> Any:
    """No weight is left at 0 or 1, where a mix-up would not show."""
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.2
            parameter.normal_(float("norm" in name), spread, generator=generator)
    return model


def save_random_model(config: Any, folder: Path) -> None:
    """On any rank. `save_pretrained` writes only on rank 0."""
    weights = stored_views(dict(random_model(config).named_parameters()), Architecture.of(config))
    save_file({name: each.detach().clone() for name, each in weights.items()}, folder / SINGLE_FILE)
    config.to_json_file(folder / "config.json")


@torch.no_grad()
def random_groups(reference: Any, count: int, temperature: float) -> list[Group]:
    """Responses of all lengths with holes in their masks, sampled a little off-policy."""
    rng, vocab = np.random.default_rng(0), reference.config.vocab_size
    room = reference.config.max_position_embeddings // 2
    groups = []
    for _ in range(count):
        prompt = rng.integers(vocab, size=rng.integers(1, min(PROMPT_TOKENS, room)))
        group = []
        for number in range(GROUP_SIZE):
            response = rng.integers(vocab, size=rng.integers(1, min(RESPONSE_TOKENS, room)))
            sample = Sample(prompt, response, reward=rng.random())
            # Every other sample is close enough for a sequence mask to keep it.
            noise = rng.normal(0, 0.2 if number % 2 else 1e-4, len(response))
            sample.rollout_logprobs = score(reference, sample, temperature)[0].numpy() + noise
            sample.loss_mask = (rng.random(len(response)) < 0.8) | (np.arange(len(response)) == 0)
            group.append(sample)
        groups.append(group)
    return groups
