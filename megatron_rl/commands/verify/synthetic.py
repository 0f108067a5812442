"""A small random model of the user's design, and a batch that tries every mask."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from megatron_rl.checkpoint.hf import SINGLE_FILE
from megatron_rl.commands.verify.reference import Example, score_fully
from megatron_rl.config import Config, ParallelConfig, RolloutConfig
from megatron_rl.data.sample import Group, Sample
from megatron_rl.data.sampling_mask import SamplingMask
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


def random_groups(model: Architecture, count: int, rollout: RolloutConfig) -> list[Group]:
    """Responses of all lengths with holes in their masks, and with what `rollout` replays."""
    rng, room = np.random.default_rng(0), model.hf_config.max_position_embeddings // 2
    groups = []
    for number in range(count):
        prompt = rng.integers(model.vocab, size=rng.integers(1, min(PROMPT_TOKENS, room)))
        group = []
        for _ in range(GROUP_SIZE):
            response = rng.integers(model.vocab, size=rng.integers(1, min(RESPONSE_TOKENS, room)))
            sample = Sample(prompt, response, reward=rng.random(), group_id=number)
            sample.loss_mask = (rng.random(len(response)) < 0.8) | (np.arange(len(response)) == 0)
            if rollout.truncates:
                others = (rng.integers(model.vocab, size=rng.integers(20)) for _ in response)
                sample.sampling_mask = SamplingMask.of(list(map(np.append, others, response)))
            if rollout.replay_routing:
                scores = rng.random((len(prompt) + len(response), model.layers, model.experts))
                sample.routed_experts = scores.argsort()[..., : model.experts_per_token]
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
