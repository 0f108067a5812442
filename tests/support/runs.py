"""Configs for tiny runs, and running them while watching every gradient."""

import gc
import json
from dataclasses import dataclass, field
from unittest import mock

import torch.distributed as dist
from safetensors.torch import load_file

import megatron_rl
from megatron_rl.config import Config
from megatron_rl.engine.trainable import Trainable
from megatron_rl.model.architecture import Architecture
from megatron_rl.parallel.world import joined_job
from tests.support import models
from tests.support.rollouts import TEMPERATURE

TOKEN_MASK = {"token_mask_eps_low": 0.2, "token_mask_eps_high": 0.28}
# A large epsilon keeps Adam from blowing up the rounding error of a gradient near 0.
OPTIMIZER = {"lr": 3e-3, "eps": 1e-2, "betas": [0.8, 0.9], "weight_decay": 0.1, "clip_grad": 0.5}


def merge(base, changes):
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged


def file_config(model, rollouts, output_dir, /, **changes):
    base = {
        "output_dir": output_dir,
        "model": {"path": str(model)},
        "rollout": {
            "source": "file",
            "path": str(rollouts),
            "groups_per_step": 4,
            "temperature": TEMPERATURE,
            "max_new_tokens": 12,
            "filters": ["mask_truncated"],
        },
        "off_policy_correction": TOKEN_MASK
        | {"tis_ratio_type": "token", "token_tis_ratio_clip_high": 1.1},
        "optimizer": OPTIMIZER,
        "train": {"preflight": False},
        "checkpoint": {"every": 0},
    }
    if changes.get("off_policy_correction") is not None:
        del base["off_policy_correction"]
    return Config.model_validate(merge(base, changes))


def sampling_config(model, prompts, output_dir, /, **changes):
    base = {
        "output_dir": output_dir,
        "model": {"path": str(model)},
        "data": {"path": str(prompts)},
        "rewards": ["tests.support.hooks:share_of_letters"],
        "rollout": {
            "groups_per_step": 2,
            "group_size": 4,
            "max_new_tokens": 6,
            "temperature": TEMPERATURE,
        },
        "optimizer": OPTIMIZER,
        "train": {"preflight": False},
        "checkpoint": {"every": 0},
    }
    return Config.model_validate(merge(base, changes))


def read_metrics(output_dir):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    lines = (output_dir / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def saved_rows(config, step):
    lines = (config.output_dir / "rollouts" / f"step_{step}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def assert_responses_end_in_place(rows, config):
    """For a tiny model: at an EOS, at the token that completes a stop string, or at the limit."""
    rollout, decode, endings = config.rollout, models.tokenizer().decode, set()
    for ids, reason in ((row["response_ids"], row["finish_reason"]) for row in rows):
        assert not any(stop in decode(ids[:-1]) for stop in rollout.stop), decode(ids)
        stops = {stop for stop in rollout.stop if stop in decode(ids)}
        has_ended = bool(stops) or ids[-1] in (models.EOS, models.OTHER_EOS)
        assert reason == ("stop" if has_ended else "length")
        assert has_ended or len(ids) == rollout.max_new_tokens
        endings |= stops
    assert len(endings) > 1


def read_weights(output_dir):
    return weights_in(output_dir / "hf")


def weights_in(folder):
    return Architecture.read(folder).storage.views(load_file(folder / "model.safetensors"))


@dataclass
class History:
    """A run, as the tests compare it. Tensors are under Hugging Face's names."""

    metrics: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    critic_gradients: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)


def train_each(configs):
    """Run on every rank."""
    with joined_job():
        for config in configs:
            megatron_rl.train(config)


def train_watched(*configs):
    """Run on every rank. Rank 0 returns each run's `History`."""
    with joined_job():
        return [_train_watched(config) for config in configs]


def _train_watched(config):
    history, apply = History(), Trainable.apply

    def record_and_apply(self, gradient, lr):
        if gradient.usable:
            is_critic = self.network.architecture.value_head
            (history.critic_gradients if is_critic else history.gradients).append(
                {name: each.cpu() for name, each in self.hf_gradients()}
            )
        apply(self, gradient, lr)

    with mock.patch.object(Trainable, "apply", record_and_apply):
        megatron_rl.train(config)
    gc.collect()  # a closed group keeps its threads for as long as a model refers to it
    if dist.get_rank() == 0:
        history.metrics, history.weights = (
            read_metrics(config.output_dir),
            read_weights(config.output_dir),
        )
    return history
