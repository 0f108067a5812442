"""Compute the metrics that describe the episodes of a training step or an evaluation."""

import math
from collections import Counter
from collections.abc import Sequence

from megatron_rl.data.sample import Group, Trajectory

# Each of these metrics counts the samples that have the given flag in their metadata.
_FLAG_OF_METRIC = {
    "reward_failures": "reward_failed",
    "reward_retries": "reward_retried",
    "reward_not_finite": "reward_not_finite",
    "episode_failures": "episode_failed",
    "episode_retries": "episode_retried",
}


def episode_metrics(episodes: Sequence[Trajectory]) -> dict[str, float]:
    """Return the episodes' mean reward, lengths, share of truncations and exit status counts.

    The episodes may have been sampled by this run, or read from a rollout file.
    """
    rewards = [episode.reward for episode in episodes]
    turns = [turn for episode in episodes for turn in episode.turns]
    statuses = Counter(filter(None, (episode.exit_status for episode in episodes)))
    truncated = sum(any(turn.truncated for turn in episode.turns) for episode in episodes)
    return {
        "reward_mean": finite_mean(rewards),
        "response_length_mean": sum(len(turn.response_ids) for turn in turns) / max(len(turns), 1),
        "truncated_ratio": truncated / max(len(episodes), 1),
        "turns_mean": len(turns) / max(len(episodes), 1),
        "unscored_trajectories": sum(map(math.isnan, rewards)),
        **{f"exit_status/{name}": count for name, count in sorted(statuses.items())},
    }


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Return each reward function's mean score, and the counts of failures and retries.

    A mean is unweighted, and covers only the responses that the function scored.
    """
    samples = [sample for group in groups for sample in group]
    scores: dict[str, list[float]] = {}
    for sample in samples:
        for name, score in sample.metadata.get("rewards", {}).items():
            scores.setdefault(name, []).append(score)
    means = {f"reward/{name}": finite_mean(values) for name, values in scores.items()}
    counts = {
        metric: sum(sample.metadata.get(flag, False) for sample in samples)
        for metric, flag in _FLAG_OF_METRIC.items()
    }
    return means | counts


def finite_mean(values: Sequence[float]) -> float:
    """Return the mean of the finite values, or NaN if there are none."""
    finite = list(filter(math.isfinite, values))
    return sum(finite) / len(finite) if finite else math.nan
