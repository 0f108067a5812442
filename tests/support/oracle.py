"""A whole run, the plain way: loops over Python lists, the float64 reference, torch's AdamW."""

import copy
import functools
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from megatron_rl.commands.verify.reference import (
    Example,
    load_reference,
    policy_backward,
    reduce,
    score,
)
from megatron_rl.config import Config
from megatron_rl.data.sample import Sample
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.weights import stored_views
from tests.support.runs import History

LAYOUT_KEYS = {
    "output_dir": True,
    "parallel": True,
    "train": {"micro_batch_tokens", "share_prefixes"},
}


def expected_history(config):
    """Cached, and blind to the layout and the packing."""
    return _history(config.model_dump_json(exclude=LAYOUT_KEYS))


@functools.cache
def _history(settings):
    return _Oracle(Config.model_validate(json.loads(settings) | {"output_dir": "unused"})).run()


@dataclass(eq=False)
class _Turn:
    sample: Sample
    advantages: list = field(default_factory=list)
    returns: list = field(default_factory=list)
    values: list = field(default_factory=list)

    @property
    def size(self):
        return int(self.sample.trainable.sum())


class _Critic(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.model = copy.deepcopy(policy.model)
        self.score = torch.nn.Linear(policy.config.hidden_size, 1, dtype=torch.float64)
        torch.nn.init.zeros_(self.score.weight)
        torch.nn.init.zeros_(self.score.bias)

    def forward(self, sample):
        ids = torch.tensor([[*sample.prompt_ids, *sample.response_ids]], dtype=torch.int64)
        hidden = self.model(ids).last_hidden_state[0, len(sample.prompt_ids) - 1 : -1]
        return self.score(hidden)[torch.tensor(sample.trainable), 0]


class _Oracle:
    def __init__(self, config):
        self.config, self.history = config, History()
        self.architecture = Architecture.read(Path(config.model.path))
        self.policy = load_reference(config.model.path)
        self.start, self.critic = copy.deepcopy(self.policy), _Critic(self.policy)
        self.adam = {
            self.policy: _adam(self.policy, config.optimizer),
            self.critic: _adam(self.critic, config.critic.optimizer),
        }

    def run(self):
        groups, size = _read(self.config), self.config.rollout.groups_per_step
        for step, start in enumerate(range(0, len(groups), size)[: self.config.train.steps], 1):
            self.history.metrics.append(self.step(step, groups[start : start + size]))
        self.history.weights = self.named(self.policy, lambda parameter: parameter.detach())
        return self.history

    def step(self, step, groups):
        episodes = [episode for group in groups for episode in group]
        scored = [reward for reward in map(_reward, episodes) if reward is not None]
        truncated = sum(any(turn.sample.truncated for turn in episode) for episode in episodes)
        metrics = {
            "step": step,
            "reward_mean": np.mean(scored),
            "reward_std": np.std(scored),
            "response_length_mean": np.mean(
                [len(t.sample.response_ids) for e in episodes for t in e]
            ),
            "truncated_ratio": truncated / len(episodes),
            "filter/mask_truncated": truncated,
            "unscored_trajectories": len(episodes) - len(scored),
        }
        if self.config.advantage.compares_within_group:
            for group in groups:
                _group_advantages(group, self.config.advantage)
        else:
            self.discounted_advantages(episodes)
        count = self.config.train.minibatches
        sizes = [len(groups) // count + (index < len(groups) % count) for index in range(count)]
        runs = [groups[sum(sizes[:index]) :][:size] for index, size in enumerate(sizes)]
        updates = [
            [t for group in run for episode in group for t in episode if t.size] for run in runs
        ]
        if self.config.has_critic:
            metrics |= self.train_critic(updates)
        if step > self.config.critic.warmup_steps:
            metrics |= self.train_policy(updates)
        return metrics

    def discounted_advantages(self, episodes):
        gamma, lambd = self.config.advantage.gamma, self.config.advantage.lambd
        for episode in episodes:
            tokens, rewards, early = [], [], 0.0
            for turn in episode:
                with torch.no_grad():
                    turn.values = self.critic(turn.sample).tolist()
                tokens += [(turn, value) for value in turn.values]
                rewards += [0.0] * turn.size
                if rewards:
                    rewards[-1] += turn.sample.reward or 0.0
                else:
                    early += turn.sample.reward or 0.0
            if rewards:
                rewards[0] += early
            advantage = next_value = 0.0
            for (turn, value), reward in zip(tokens[::-1], rewards[::-1], strict=True):
                advantage = reward + gamma * next_value - value + gamma * lambd * advantage
                next_value = value
                turn.advantages.insert(0, advantage)
                turn.returns.insert(0, advantage + value)
        turns = [turn for episode in episodes for turn in episode]
        pooled = [advantage for turn in turns for advantage in turn.advantages]
        mean, spread = statistics.mean(pooled), (statistics.variance(pooled) + 1e-8) ** 0.5
        for turn in turns:
            turn.advantages = [(advantage - mean) / spread for advantage in turn.advantages]

    def train_critic(self, updates):
        losses, norms, clip = [], [], self.config.critic.value_clip
        for turns in updates:
            errors = []
            for turn in turns:
                values, old, returns = (
                    self.critic(turn.sample),
                    _tensor(turn.values),
                    _tensor(turn.returns),
                )
                clipped = old + (values - old).clamp(-clip, clip)
                errors.append(torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2)
            loss = reduce(
                errors,
                [torch.ones(len(each), dtype=torch.bool) for each in errors],
                [turn.sample.group_id for turn in turns],
                self.config,
            )
            self.critic.zero_grad()
            loss.backward()
            losses.append(loss.item())
            norms.append(
                self.update(
                    self.critic, self.config.critic.optimizer, self.history.critic_gradients
                )
            )
        turns = [turn for turns in updates for turn in turns]
        returns, values = (
            np.concatenate([getattr(t, name) for t in turns]) for name in ("returns", "values")
        )
        return {
            "critic/loss": np.mean(losses),
            "critic/grad_norm": np.mean(norms),
            "critic/explained_variance": 1 - (returns - values).var() / returns.var(),
        }

    def train_policy(self, updates):
        updates = [[self.example(turn) for turn in turns] for turns in updates]
        losses, norms, outcomes = [], [], []
        for examples in updates:
            loss, own = policy_backward(self.policy, examples, self.config)
            kept = any(outcome.kept.any() for outcome in own)
            norms.append(
                self.update(self.policy, self.config.optimizer, self.history.gradients)
                if kept
                else 0
            )
            losses.append(loss)
            outcomes += own
        metrics = {
            "loss": np.mean(losses),
            "grad_norm": np.mean(norms),
            "skipped_updates": norms.count(0),
        }
        samples = [example.sample for examples in updates for example in examples]
        missing = sum(np.isnan(each.rollout_logprobs[each.trainable]).sum() for each in samples)
        return (
            metrics | {"missing_rollout_logprobs": missing} | _token_metrics(outcomes, self.config)
        )

    @torch.no_grad()
    def example(self, turn):
        temperature = self.config.rollout.temperature
        old = score(self.policy, turn.sample, temperature)[0]
        ref = score(self.start, turn.sample, temperature)[0] if self.config.loss.kl_coef else None
        return Example(turn.sample, _tensor(turn.advantages), old, ref)

    def update(self, model, settings, gradients):
        gradients.append(self.named(model, lambda parameter: parameter.grad.clone()))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_grad)
        self.adam[model].step()
        return norm.item()

    def named(self, model, pick):
        return stored_views(
            {name: pick(each) for name, each in model.named_parameters()}, self.architecture
        )


def _read(config):
    """Groups of episodes of turns, with truncated and unscored episodes masked."""
    groups = {}
    for number, line in enumerate(Path(config.rollout.path).read_text().splitlines()):
        row = json.loads(line)
        episodes = groups.setdefault(row["group_id"], {})
        episodes.setdefault(row.get("trajectory_id", f"row {number}"), []).append(
            _Turn(Sample(**row))
        )
    for episode in (episode for episodes in groups.values() for episode in episodes.values()):
        for turn in episode:
            turn.sample.remove_sample = _reward(episode) is None or any(
                t.sample.truncated for t in episode
            )
    return [list(episodes.values()) for episodes in groups.values()]


def _reward(episode):
    return None if episode[-1].sample.reward is None else sum(t.sample.reward or 0 for t in episode)


def _group_advantages(group, config):
    rewards = [reward for reward in map(_reward, group) if reward is not None]
    for episode in group:
        advantage = 0.0
        if _reward(episode) is not None and len(set(rewards)) > 1:
            centred, count = _reward(episode) - statistics.mean(rewards), len(rewards)
            advantage = {
                "grpo": centred / (statistics.stdev(rewards) + 1e-6)
                if config.normalize_std
                else centred,
                "rloo": _reward(episode) - (sum(rewards) - _reward(episode)) / (count - 1),
                "maxrl": centred / (statistics.mean(rewards) + 1e-6),
            }[config.estimator]
        for turn in episode:
            turn.advantages = [advantage] * turn.size


def _token_metrics(outcomes, config):
    if not outcomes:
        return {"trainable_tokens": 0, "kept_tokens": 0}

    def joined(name):
        return torch.cat([getattr(outcome, name) for outcome in outcomes])

    kept, rho = joined("kept"), joined("rho")
    over_kept = {"entropy": "entropy", "clip_ratio": "clipped"} | (
        {"kl": "kl"} if config.loss.kl_coef else {}
    )
    return {
        "trainable_tokens": len(kept),
        "kept_tokens": int(kept.sum()),
        "token_mask_ratio": joined("token_masked").double().mean().item(),
        **{
            f"is_ratio_{name}": getattr(rho.numpy(), name)()
            for name in ("mean", "std", "min", "max")
        },
        **{
            name: joined(of)[kept].sum().item() / max(int(kept.sum()), 1)
            for name, of in over_kept.items()
        },
    }


def _adam(model, settings):
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": settings.weight_decay * decays,
        }
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps)


def _tensor(values):
    return torch.tensor(values, dtype=torch.float64)
