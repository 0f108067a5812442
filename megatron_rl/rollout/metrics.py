"""Compute the metrics that describe the episodes of a training step or an evaluation."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from megatron_rl.data.sample import TOOL_CALLS, TOOL_FAILURES, Group, Trajectory, trajectories

# Each of these metrics counts the samples that have the given flag in their metadata.
_FLAG_OF_METRIC = {
    "reward_failures": "reward_failed",
    "reward_retries": "reward_retried",
    "reward_not_finite": "reward_not_finite",
    "unreadable_verdicts": "verdict_unreadable",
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
        **_tool_metrics(episodes),
    }


def _tool_metrics(episodes: Sequence[Trajectory]) -> dict[str, float]:
    """Return TRL's metrics of tool use, over the episodes that had tools."""
    used = [episode for episode in episodes if TOOL_CALLS in episode.turns[0].metadata]
    if not used:
        return {}
    turns = [turn for episode in used for turn in episode.turns]
    calls = sum(turn.metadata.get(TOOL_CALLS, 0) for turn in turns)
    failures = sum(turn.metadata.get(TOOL_FAILURES, 0) for turn in turns)
    return {
        "tools/call_frequency": calls / len(used),
        "tools/failure_frequency": failures / max(calls, 1),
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


def task_metrics(groups_by_task: Mapping[str, Sequence[Group]]) -> dict[str, float]:
    """Return each task's number of groups, and its episode and reward metrics if it has any."""
    metrics: dict[str, float] = {}
    for task, groups in groups_by_task.items():
        of_task: dict[str, float] = {"groups": len(groups)}
        if episodes := [episode for group in groups for episode in trajectories(group)]:
            of_task |= episode_metrics(episodes) | reward_metrics(groups)
            of_task["reward_std"] = reward_std(episodes)
        metrics |= {f"task/{task}/{name}": value for name, value in of_task.items()}
    return metrics


def reward_std(episodes: Sequence[Trajectory]) -> float:
    """Return the standard deviation of the scored episodes' rewards, or NaN if there are none."""
    rewards = np.array([episode.reward for episode in episodes])
    scored = rewards[~np.isnan(rewards)]
    return float(scored.std()) if len(scored) else math.nan


def finite_mean(values: Sequence[float]) -> float:
    """Return the mean of the finite values, or NaN if there are none."""
    finite = list(filter(math.isfinite, values))
    return sum(finite) / len(finite) if finite else math.nan
