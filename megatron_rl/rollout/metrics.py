"""What is logged of a step's or an evaluation's episodes."""

import math
from collections import Counter
from collections.abc import Sequence

from megatron_rl.data.sample import Group, Trajectory

# Metrics that count the samples with this flag in their metadata.
_COUNTED = {
    "reward_failures": "reward_failed",
    "reward_retries": "reward_retried",
    "reward_not_finite": "reward_not_finite",
    "episode_failures": "episode_failed",
    "episode_retries": "episode_retried",
}


def episode_metrics(episodes: Sequence[Trajectory]) -> dict[str, float]:
    """For rollouts from any source."""
    rewards = [each.reward for each in episodes]
    turns = [turn for each in episodes for turn in each.turns]
    statuses = Counter(filter(None, (each.exit_status for each in episodes)))
    truncated = sum(any(turn.truncated for turn in each.turns) for each in episodes)
    return {
        "reward_mean": finite_mean(rewards),
        "response_length_mean": sum(len(turn.response_ids) for turn in turns) / max(len(turns), 1),
        "truncated_ratio": truncated / max(len(episodes), 1),
        "turns_mean": len(turns) / max(len(episodes), 1),
        "unscored_trajectories": sum(map(math.isnan, rewards)),
        **{f"exit_status/{name}": count for name, count in sorted(statuses.items())},
    }


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Each function's mean, unweighted, over the responses that it scored."""
    scores: dict[str, list[float]] = {}
    samples = [sample for group in groups for sample in group]
    for sample in samples:
        for name, score in sample.metadata.get("rewards", {}).items():
            scores.setdefault(name, []).append(score)
    means = {f"reward/{name}": finite_mean(values) for name, values in scores.items()}
    counts = {
        metric: sum(sample.metadata.get(flag, False) for sample in samples)
        for metric, flag in _COUNTED.items()
    }
    return means | counts


def finite_mean(values: Sequence[float]) -> float:
    """NaN if there is no finite value."""
    finite = list(filter(math.isfinite, values))
    return sum(finite) / len(finite) if finite else math.nan
