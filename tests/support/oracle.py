"""A whole run, the plain way: loops over Python lists, the float64 reference, torch's AdamW."""

import contextlib
import copy
import functools
import json
import pkgutil
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from megatron_rl.checkpoint.peft import first_adapter
from megatron_rl.config import Config, Hook
from megatron_rl.data.sample import Sample
from megatron_rl.engine.verification.adapted import Adaptation
from megatron_rl.engine.verification.reference import (
    Example,
    load_reference,
    policy_backward,
    reduce,
    score,
    score_fully,
)
from megatron_rl.engine.verification.routes import Replayed, settled
from megatron_rl.model.architecture import Architecture
from tests.support.runs import History
from tests.support.scores import logprobs_with_one_end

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
        lora = config.model.lora
        adapter = lora and first_adapter(config, self.architecture, lora.path and Path(lora.path))
        if adapter:
            Adaptation(adapter, self.architecture).merge_into(self.policy)
        self.start, self.critic = copy.deepcopy(self.policy), _Critic(self.policy)
        teacher = config.distillation.teacher
        self.teacher = load_reference(teacher) if teacher else None
        optimizers = {self.policy: config.optimizer, self.critic: config.critic.optimizer}
        self.adaptations = {
            m: adapter and Adaptation(adapter, self.architecture) for m in optimizers
        }
        self.adam = {model: _adam(self.trained(model), each) for model, each in optimizers.items()}

    def run(self):
        groups, size = _read(self.config), self.config.rollout.groups_per_step
        for step, start in enumerate(range(0, len(groups), size)[: self.config.train.steps], 1):
            self.history.metrics.append(self.step(step, groups[start : start + size]))
        self.history.weights = self.architecture.storage.views(self.policy.state_dict())
        if self.architecture.tied:
            del self.history.weights["lm_head.weight"]
        return self.history

    def step(self, step, groups):
        episodes = [episode for group in groups for episode in group]
        scored = [reward for reward in map(_reward, episodes) if reward is not None]
        truncated = sum(any(turn.sample.truncated for turn in episode) for episode in episodes)
        metrics = {
            "step": step,
            "reward_mean": np.mean(scored) if scored else None,
            "reward_std": np.std(scored) if scored else None,
            "response_length_mean": np.mean(
                [len(t.sample.response_ids) for e in episodes for t in e]
            ),
            "truncated_ratio": truncated / len(episodes),
            "filter/mask_truncated": truncated,
            "unscored_trajectories": (len(episodes) - len(scored)) * bool(scored),
        }
        if self.config.advantage.discounts:
            self.discounted_advantages(episodes)
        else:
            _advantages_of_episodes(groups, self.config.advantage)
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
        replay = contextlib.nullcontext()
        if self.config.rollout.replay_routing:
            replay = Replayed(self.policy, settled([t.sample for own in updates for t in own]))
        updates = [[self.example(turn, replay) for turn in turns] for turns in updates]
        losses, norms, outcomes, skipped = [], [], [], 0
        for examples in updates:
            with replay:
                loss, own = policy_backward(self.policy, examples, self.config)
            kept = any(outcome.kept.any() for outcome in own)
            skipped += not kept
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
            "skipped_updates": skipped,
        }
        samples = [example.sample for examples in updates for example in examples]
        logprobs = [
            s.rollout_logprobs[s.trainable] for s in samples if s.rollout_logprobs is not None
        ]
        metrics["missing_rollout_logprobs"] = sum(np.isnan(each).sum() for each in logprobs)
        if self.teacher:
            gaps = [each.old_whole - each.teacher for examples in updates for each in examples]
            metrics["distillation/kl"] = torch.cat(gaps).mean().item()
        if self.config.rollout.replay_routing:
            passes = zip(samples, replay.differed[-len(samples) :], strict=True)
            differed = [
                layer[: len(sample.prompt_ids) + np.flatnonzero(sample.trainable)[-1]]
                for sample, layers in passes
                for layer in layers
            ]
            metrics["routing_mismatch_ratio"] = torch.cat(differed).double().mean().item()
        return metrics | _token_metrics(outcomes, self.config, bool(logprobs))

    @torch.no_grad()
    def example(self, turn, replay):
        arguments = turn.sample, self.config.rollout.temperature
        with replay:
            old_whole, _, old = score_fully(self.policy, *arguments)
        has_reference = self.config.loss.kl_coef or self.config.loss.own_function
        ref = score(self.start, *arguments)[0] if has_reference else None
        teacher = None
        if self.teacher:
            teacher = logprobs_with_one_end(self.teacher, *arguments)
            with replay:
                old_whole = logprobs_with_one_end(self.policy, *arguments)
        return Example(turn.sample, _tensor(turn.advantages), old, ref, teacher, old_whole)

    def trained(self, model):
        every, adaptation = dict(model.named_parameters()), self.adaptations[model]
        head = {name: each for name, each in every.items() if name.startswith("score.")}
        return adaptation.factors | head if adaptation else every

    def update(self, model, settings, gradients):
        views, trained = self.architecture.storage.views, self.trained(model)
        if adaptation := self.adaptations[model]:
            whole = views({name: each.grad for name, each in model.named_parameters()})
            for name, gradient in adaptation.gradients(whole).items():
                trained[name].grad = gradient
            adaptation.merge_into(model, sign=-1)
        gradients.append(views({name: each.grad.clone() for name, each in trained.items()}))
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), settings.clip_grad)
        self.adam[model].step()
        if adaptation:
            adaptation.merge_into(model)
        return norm.item()


def _read(config):
    """Groups of episodes of turns, with truncated and unscored episodes masked."""
    groups = {}
    for number, line in enumerate(Path(config.rollout.path).read_text().splitlines()):
        row = json.loads(line)
        episodes = groups.setdefault(row["group_id"], {})
        episodes.setdefault(row.get("trajectory_id", f"row {number}"), []).append(
            _Turn(Sample(**row))
        )
    every = [episode for episodes in groups.values() for episode in episodes.values()]
    has_rewards = any(_reward(episode) is not None for episode in every)
    for episode in every:
        for turn in episode:
            is_unscored = has_rewards and _reward(episode) is None
            turn.sample.remove_sample = is_unscored or any(t.sample.truncated for t in episode)
    return [list(episodes.values()) for episodes in groups.values()]


def _reward(episode):
    return None if episode[-1].sample.reward is None else sum(t.sample.reward or 0 for t in episode)


def _advantages_of_episodes(groups, config):
    scored = [[episode for episode in group if _reward(episode) is not None] for group in groups]
    found = [
        pair for own in scored if own for pair in zip(own, _in_group(own, config), strict=True)
    ]
    scale = statistics.stdev(a for _, a in found) + 1e-6 if config.normalize_std == "batch" else 1
    for turn in (turn for group in groups for episode in group for turn in episode):
        given = turn.sample.advantages if config.estimator == "given" else 0.0
        turn.advantages = (np.ones(len(turn.sample.response_ids)) * given)[turn.sample.trainable]
    for episode, advantage in found:
        for turn in episode:
            turn.advantages = [advantage / scale] * turn.size


def _in_group(episodes, config):
    rewards = list(map(_reward, episodes))
    if isinstance(config.estimator, Hook):
        scores = {"style": [each[-1].sample.metadata["rewards"]["style"] for each in episodes]}
        samples = [[turn.sample for turn in episode] for episode in episodes]
        function = pkgutil.resolve_name(config.estimator.name)
        return function(rewards, scores, samples, **config.estimator.options).tolist()
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    mean, std = statistics.mean(rewards), statistics.stdev(rewards)
    return [
        {
            "grpo": (reward - mean) / (std + 1e-6 if config.normalize_std is True else 1),
            "rloo": reward - (sum(rewards) - reward) / (len(rewards) - 1),
            "maxrl": (reward - mean) / (mean + 1e-6),
        }[config.estimator]
        for reward in rewards
    ]


def _token_metrics(outcomes, config, has_logprobs):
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
            if has_logprobs
        },
        **{
            f"loss/{name}": torch.cat([o.logged[name] for o in outcomes])[kept]
            .double()
            .mean()
            .item()
            for name in outcomes[0].logged
        },
        **{
            name: joined(of)[kept].sum().item() / max(int(kept.sum()), 1)
            for name, of in over_kept.items()
        },
    }


def _adam(trained, settings):
    groups = [
        {
            "params": [p for n, p in trained.items() if (p.ndim > 1 and "bias" not in n) == decays],
            "weight_decay": settings.weight_decay * decays,
        }
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps)


def _tensor(values):
    return torch.tensor(values, dtype=torch.float64)
