"""Compute the advantages of trajectories (complete episodes) from their rewards, in float64."""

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
_IGNORES_NORMALIZE_STD = ("rloo", "maxrl", "reinforce++", "gae")


@dataclass
class TokenRewards:
    """The rewards of one trajectory, whose turns' response tokens are joined into one sequence."""

    group: Hashable
    """Trajectories with the same group label answer the same prompt."""
    reward: float
    """The reward is the total over all turns. It is NaN if the trajectory is unscored."""
    trainable: np.ndarray
    """This boolean mask, [tokens], marks the tokens that are trained on."""
    reward_positions: np.ndarray
    """`reward_parts[i]` was earned at the token with the index `reward_positions[i]`."""
    reward_parts: np.ndarray
    values: np.ndarray | None = None
    """GAE needs these values from the critic, one for each trainable token."""
    turns: list[Sample] = field(default_factory=list)
    """A user-defined estimator can read the trajectory's samples from this list."""


Estimate = tuple[np.ndarray, np.ndarray]
"""An estimate is one trajectory's advantages and returns, both [tokens] and unmasked."""


def estimate_advantages(
    episodes: Sequence[TokenRewards],
    config: AdvantageConfig,
    estimator: GroupEstimator | None = None,
) -> list[Estimate]:
    """Compute the advantages and returns of one step's trajectories.

    Both the trainer and `compute_advantages` use this implementation.

    Args:
        episodes: All trajectories of the step. An unscored one gets zeros, and is left out of its
            group's baseline.
        config: The estimator's name and settings.
        estimator: The group estimator for `config`, if the caller has already built it.

    Returns:
        A pair (advantages, returns) for each trajectory. For an estimator that scores a
        trajectory as a unit, such as GRPO, the returns equal the advantages.
    """
    if config.discounts:
        return _discounted_estimates(episodes, config)
    members: dict[Hashable, list[int]] = {}
    for index, episode in enumerate(episodes):
        if not np.isnan(episode.reward):
            members.setdefault(episode.group, []).append(index)
    estimator = estimator or GroupEstimator(config)
    scores = np.zeros(len(episodes))
    for indices in members.values():
        rewards = np.array([episodes[index].reward for index in indices])
        scores[indices] = estimator(rewards, [episodes[index].turns for index in indices])
    scored = [index for indices in members.values() for index in indices]
    if config.normalize_std == "batch" and len(set(scores[scored])) > 1:
        scores /= scores[scored].std(ddof=1) + EPSILON
    # Broadcasting takes no memory, and lets the packer send one number for the sample.
    per_token = (
        np.broadcast_to(score, episode.trainable.shape)
        for score, episode in zip(scores, episodes, strict=True)
    )
    return [(advantages, advantages) for advantages in per_token]


def _discounted_estimates(
    episodes: Sequence[TokenRewards], config: AdvantageConfig
) -> list[Estimate]:
    """Run GAE or REINFORCE++, and whiten the advantages over all trainable tokens of the step."""
    lengths = [len(episode.trainable) for episode in episodes]
    estimates = [(np.zeros(length), np.zeros(length)) for length in lengths]
    trained = [
        index
        for index, episode in enumerate(episodes)
        if episode.trainable.any() and not np.isnan(episode.reward)
    ]
    for index in trained:
        estimates[index] = _gae(episodes[index], config)
    trainable_advantages = [estimates[index][0][episodes[index].trainable] for index in trained]
    pooled = np.concatenate([[], *trainable_advantages])
    # If all advantages are equal, they whiten to exactly 0.
    mean = 0
    scale = 0
    if len(pooled) > 1 and pooled.min() < pooled.max():
        mean = pooled.mean()
        scale = (pooled.var(ddof=1) + WHITEN_EPSILON) ** -0.5
    for index in trained:
        advantages, returns = estimates[index]
        estimates[index] = (advantages - mean) * scale, returns
    return estimates


def _gae(episode: TokenRewards, config: AdvantageConfig) -> Estimate:
    """Run GAE over one trajectory's trainable tokens. REINFORCE++ is GAE with no values."""
    # A masked token shares the time step of the trainable token before it, or else of the first.
    time_step = np.maximum(np.cumsum(episode.trainable) - 1, 0)
    length = time_step[-1] + 1
    earned_at = time_step[np.maximum(episode.reward_positions, 0)]
    rewards = np.bincount(earned_at, np.nan_to_num(episode.reward_parts), minlength=length)
    values = np.zeros(length)
    if config.estimator == "gae":
        assert episode.values is not None
        values += episode.values
    td_errors = rewards + config.gamma * np.append(values[1:], 0.0) - values
    advantages = _discounted_sums(td_errors, config.gamma * config.lambd)
    return advantages[time_step], (advantages + values)[time_step]


def _discounted_sums(terms: np.ndarray, discount: float) -> np.ndarray:
    """Return `sums` with sums[t] = terms[t] + discount * sums[t + 1], in log2(length) passes."""
    sums = terms.copy()
    reach = 1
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
    """Compute per-token advantages and returns for a batch of N responses.

    An estimator ignores the arguments that do not apply to it.

    Args:
        token_level_rewards: The reward at each response token, [N, seqlen]. An outcome reward goes
            on one token, usually the last. NaN in a trajectory's last row marks the trajectory as
            unscored: it gets zeros, and is left out of its group's baseline.
        response_mask: The tokens that are trained on, as nonzero entries of [N, seqlen].
        index: N group labels. Rows with the same label answer the same prompt.
        estimator: `"grpo"`, `"rloo"`, `"maxrl"`, `"reinforce++"` or `"gae"`.
        values: The critic's values, [N, seqlen]. `gae` needs them.
        gamma: The discount from one trainable token to the next, for `gae` and `reinforce++`.
        lambd: The lambda of `gae`.
        return_raw_scores: If true, the results are not multiplied by `response_mask`.
        normalize_std: Whether `grpo` divides by the group's standard deviation. With `"batch"`, it
            divides by the standard deviation of the centred rewards of all groups.
        trajectory_ids: N trajectory labels. Rows of one group that share a label are the turns of
            one trajectory, in order. By default every row is a trajectory.

    Returns:
        The advantages and the returns, both [N, seqlen], on the rewards' device and in float32 or
        wider. For `grpo`, `rloo` and `maxrl` the two are equal.

    Raises:
        UserError: The shapes do not match, `gae` has no `values`, or `maxrl` gets a negative
            reward.

    Example:
        >>> rewards = torch.tensor([[0.0, 1.0], [0.0, 0.0]])
        >>> advantages, returns = compute_advantages(
        ...     rewards, torch.ones(2, 2), ["q", "q"], "grpo", normalize_std=False
        ... )
        >>> advantages.tolist()
        [[0.5, 0.5], [-0.5, -0.5]]
    """
    if estimator == "given":
        raise UserError("`given` advantages come with the rollouts, and are not computed")
    reward_tensor = torch.as_tensor(token_level_rewards)
    rewards = _as_float64(reward_tensor)
    mask = _as_float64(response_mask) != 0
    critic_values = None if values is None or estimator != "gae" else _as_float64(values)
    if estimator == "gae" and critic_values is None:
        raise UserError("gae needs the critic's `values`")
    groups = _hashable_labels(index)
    trajectory_labels = (
        range(len(groups)) if trajectory_ids is None else _hashable_labels(trajectory_ids)
    )
    shapes = {array.shape for array in (rewards, mask, critic_values) if array is not None}
    if (
        rewards.ndim != 2
        or len(shapes) > 1
        or not len(groups) == len(trajectory_labels) == len(rewards)
    ):
        raise UserError(
            "rewards, mask and values must all be [N, seqlen], with N labels in index and "
            f"trajectory_ids; got shapes {sorted(shapes)}, {len(groups)} labels in index and "
            f"{len(trajectory_labels)} in trajectory_ids"
        )
    config = AdvantageConfig(
        estimator=estimator,
        normalize_std=True if estimator in _IGNORES_NORMALIZE_STD else normalize_std,
        gamma=gamma if estimator in ("gae", "reinforce++") else 1.0,
        lambd=lambd if estimator == "gae" else 1.0,
    )
    rows_by_trajectory: dict[tuple[Hashable, Hashable], list[int]] = {}
    for row, key in enumerate(zip(groups, trajectory_labels, strict=True)):
        rows_by_trajectory.setdefault(key, []).append(row)
    episodes = [
        TokenRewards(
            group=group,
            reward=total_reward(rewards[rows].sum(axis=1)),
            trainable=mask[rows].ravel(),
            reward_positions=np.arange(rewards[rows].size),
            reward_parts=rewards[rows].ravel(),
            values=None if critic_values is None else critic_values[rows][mask[rows]],
        )
        for (group, _), rows in rows_by_trajectory.items()
    ]
    result = np.zeros((2, *rewards.shape))
    for rows, pair in zip(
        rows_by_trajectory.values(), estimate_advantages(episodes, config), strict=True
    ):
        result[:, rows] = np.reshape(pair, (2, len(rows), rewards.shape[1]))
    dtype = torch.promote_types(reward_tensor.dtype, torch.float32)
    advantages, returns = result if return_raw_scores else np.where(mask, result, 0.0)
    return (
        torch.tensor(advantages).to(reward_tensor.device, dtype),
        torch.tensor(returns).to(reward_tensor.device, dtype),
    )


def _as_float64(values: Any) -> np.ndarray:
    return torch.as_tensor(values).detach().cpu().double().numpy()


def _hashable_labels(labels: Any) -> list[Hashable]:
    # A tensor's elements hash by identity, which would put every row in a separate group.
    return [label.item() if hasattr(label, "item") else label for label in labels]
