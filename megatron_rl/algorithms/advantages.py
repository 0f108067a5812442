"""Advantages of whole trajectories, in float64."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from megatron_rl.algorithms.group_estimators import EPSILON, GroupEstimator
from megatron_rl.config.objective import AdvantageConfig, Estimator
from megatron_rl.data.sample import Sample, total_reward
from megatron_rl.runtime.errors import UserError

WHITEN_EPSILON = 1e-8
_WITHOUT_STD = ("rloo", "maxrl", "reinforce++", "gae")


@dataclass
class TokenRewards:
    """One trajectory, with its turns' response tokens joined end to end."""

    group: Hashable
    reward: float
    """The total, or NaN if unscored."""
    trainable: np.ndarray
    reward_positions: np.ndarray
    """The tokens at which the parts of the reward were earned."""
    reward_parts: np.ndarray
    values: np.ndarray | None = None
    """The critic's value of each trainable token."""
    turns: list[Sample] = field(default_factory=list)


Estimate = tuple[np.ndarray, np.ndarray]
"""An episode's advantages and returns, for every token and before any mask."""


def estimate(
    episodes: Sequence[TokenRewards],
    config: AdvantageConfig,
    estimator: GroupEstimator | None = None,
) -> list[Estimate]:
    """The one implementation behind the trainer and `compute_advantages`."""
    if config.discounts:
        return _discounted_estimates(episodes, config)
    members: dict[Hashable, list[int]] = {}
    for index, episode in enumerate(episodes):
        if not np.isnan(episode.reward):
            members.setdefault(episode.group, []).append(index)
    estimator, scores = estimator or GroupEstimator(config), np.zeros(len(episodes))
    for indices in members.values():
        rewards = np.array([episodes[index].reward for index in indices])
        scores[indices] = estimator(rewards, [episodes[index].turns for index in indices])
    scored = [index for indices in members.values() for index in indices]
    if config.normalize_std == "batch" and len(set(scores[scored])) > 1:
        scores /= scores[scored].std(ddof=1) + EPSILON
    spread = (np.broadcast_to(s, e.trainable.shape) for s, e in zip(scores, episodes, strict=True))
    return [(advantages, advantages) for advantages in spread]


def _discounted_estimates(
    episodes: Sequence[TokenRewards], config: AdvantageConfig
) -> list[Estimate]:
    estimates = [(np.zeros(len(e.trainable)), np.zeros(len(e.trainable))) for e in episodes]
    live = [i for i, e in enumerate(episodes) if e.trainable.any() and not np.isnan(e.reward)]
    for index in live:
        estimates[index] = _recursion(episodes[index], config)
    pooled = np.concatenate([[], *(estimates[i][0][episodes[i].trainable] for i in live)])
    varies = len(pooled) > 1 and pooled.min() < pooled.max()
    mean, scale = (
        (pooled.mean(), (pooled.var(ddof=1) + WHITEN_EPSILON) ** -0.5) if varies else (0, 0)
    )
    for index in live:
        advantages, returns = estimates[index]
        estimates[index] = (advantages - mean) * scale, returns
    return estimates


def _recursion(episode: TokenRewards, config: AdvantageConfig) -> Estimate:
    """GAE over the trainable tokens. REINFORCE++ is the case of zero values and lambda 1."""
    # A masked token belongs to the nearest trainable token before it, else to the first.
    time = np.maximum(np.cumsum(episode.trainable) - 1, 0)
    length = time[-1] + 1
    earned_at = time[np.maximum(episode.reward_positions, 0)]
    rewards = np.bincount(earned_at, np.nan_to_num(episode.reward_parts), minlength=length)
    values = np.zeros(length)
    if config.estimator == "gae":
        assert episode.values is not None
        values += episode.values
    errors = rewards + config.gamma * np.append(values[1:], 0.0) - values
    advantages = _discounted_sums(errors, config.gamma * config.lambd)
    return advantages[time], (advantages + values)[time]


def _discounted_sums(terms: np.ndarray, discount: float) -> np.ndarray:
    """sums[t] = terms[t] + discount * sums[t + 1], in log2(length) vector passes."""
    sums, reach = terms.copy(), 1
    while reach < len(sums):
        sums[:-reach] += discount**reach * sums[reach:]
        reach *= 2
    return sums


def compute_advantages(
    token_level_rewards: torch.Tensor,
    response_mask: torch.Tensor,
    index: Sequence[Hashable] | np.ndarray | torch.Tensor,
    estimator: Estimator,
    *,
    values: torch.Tensor | None = None,
    gamma: float = 1.0,
    lambd: float = 1.0,
    return_raw_scores: bool = False,
    normalize_std: bool | Literal["batch"] = True,
    trajectory_ids: Sequence[Hashable] | np.ndarray | torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advantages and returns, each [N, seqlen], for N samples whose groups are `index`.

    Rows of a group that share a `trajectory_ids` entry are one episode's turns, in order.
    A NaN reward in an episode's last row leaves it unscored: zeros, and out of the baseline.
    With `return_raw_scores`, the results are not multiplied by `response_mask`.
    An estimator ignores the arguments that are not its own.
    """
    if estimator == "given":
        raise UserError("`given` advantages come with the rollouts, and are not computed")
    like = torch.as_tensor(token_level_rewards)
    rewards, mask = _array(like), _array(response_mask) != 0
    critic = None if values is None or estimator != "gae" else _array(values)
    if estimator == "gae" and critic is None:
        raise UserError("gae needs the critic's `values`")
    groups = _labels(index)
    names = range(len(groups)) if trajectory_ids is None else _labels(trajectory_ids)
    shapes = {array.shape for array in (rewards, mask, critic) if array is not None}
    if rewards.ndim != 2 or len(shapes) > 1 or not len(groups) == len(names) == len(rewards):
        raise UserError(
            "rewards, mask and values must all be [N, seqlen], with N labels in index and "
            f"trajectory_ids; got shapes {sorted(shapes)} and {len(groups)}, {len(names)} labels"
        )
    config = AdvantageConfig(
        estimator=estimator,
        normalize_std=True if estimator in _WITHOUT_STD else normalize_std,
        gamma=gamma if estimator in ("gae", "reinforce++") else 1.0,
        lambd=lambd if estimator == "gae" else 1.0,
    )
    turns: dict[tuple[Hashable, Hashable], list[int]] = {}
    for row, key in enumerate(zip(groups, names, strict=True)):
        turns.setdefault(key, []).append(row)
    episodes = [
        TokenRewards(
            group=group,
            reward=total_reward(rewards[rows].sum(axis=1)),
            trainable=mask[rows].ravel(),
            reward_positions=np.arange(rewards[rows].size),
            reward_parts=rewards[rows].ravel(),
            values=None if critic is None else critic[rows][mask[rows]],
        )
        for (group, _), rows in turns.items()
    ]
    result = np.zeros((2, *rewards.shape))
    for rows, pair in zip(turns.values(), estimate(episodes, config), strict=True):
        result[:, rows] = np.reshape(pair, (2, len(rows), rewards.shape[1]))
    dtype = torch.promote_types(like.dtype, torch.float32)
    advantages, returns = result if return_raw_scores else np.where(mask, result, 0.0)
    return (
        torch.tensor(advantages).to(like.device, dtype),
        torch.tensor(returns).to(like.device, dtype),
    )


def _array(values: Any) -> np.ndarray:
    return torch.as_tensor(values).detach().cpu().double().numpy()


def _labels(labels: Any) -> list[Hashable]:
    # A tensor's elements hash by identity, which would put each row in a group of its own.
    return [label.item() if hasattr(label, "item") else label for label in labels]
