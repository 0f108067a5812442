"""Advantage estimators that give one number to each trajectory of a group.

A group is the trajectories for one prompt. This module has GRPO, RLOO and MaxRL, and the wrapper
that calls either one of those or a user's function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from megatron_rl.config import AdvantageConfig, Hook
from megatron_rl.data.sample import EPISODE_REWARD, Sample, reward_scores
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.hooks import KeywordFunction
from megatron_rl.runtime.time_limit import time_limit

EPSILON = 1e-6
ARGUMENTS = ("rewards", "scores", "trajectories")


def grpo(rewards: np.ndarray, normalize_std: bool | str = True) -> np.ndarray:
    """Return each reward minus the group's mean, by default divided by the standard deviation.

    Args:
        rewards: The total rewards of one group's scored trajectories, [trajectories].
        normalize_std: Only True divides here. With `"batch"`, the caller divides over all groups.
    """
    centred = _centred(rewards)
    if normalize_std is not True or not centred.any():
        return centred
    return centred / (rewards.std(ddof=1) + EPSILON)


def rloo(rewards: np.ndarray) -> np.ndarray:
    """Return each of a group's rewards minus the mean of the group's other rewards."""
    return _centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def maxrl(rewards: np.ndarray) -> np.ndarray:
    """Return (reward - mean) / mean for each of a group's rewards, which favours hard prompts.

    Raises:
        UserError: A reward is negative.
    """
    if rewards.min() < 0:
        raise UserError(
            f"maxrl divides by the mean reward, so a negative reward ({rewards.min():g}) "
            "could flip the advantages' sign: shift the rewards, or use grpo or rloo"
        )
    return _centred(rewards) / (rewards.mean() + EPSILON)


ESTIMATORS: dict[str, Callable[..., np.ndarray]] = {
    function.__name__: function for function in (grpo, rloo, maxrl)
}


def _centred(rewards: np.ndarray) -> np.ndarray:
    # Equal rewards must give exactly 0, but their mean can differ from them by rounding.
    return rewards - (rewards[0] if rewards.min() == rewards.max() else rewards.mean())


class GroupEstimator:
    """A callable that runs the configured estimator on one group and checks its result.

    Args:
        config: Names a built-in estimator or a user's function.
        timeout: The limit in seconds on each call of a user's function, or None for no limit.
    """

    def __init__(self, config: AdvantageConfig, timeout: float | None = None) -> None:
        hook = config.estimator
        self._is_user_defined = isinstance(hook, Hook)
        self._timeout = timeout if self._is_user_defined else None
        if not isinstance(hook, Hook):
            options = {"normalize_std": config.normalize_std} if hook == "grpo" else {}
            hook = Hook(name=hook, options=options)
        function = hook.find(ESTIMATORS, "advantage", in_worker=False)
        self._function = KeywordFunction(
            function, hook.options, ARGUMENTS, f"the advantage `{hook.name}`"
        )

    def __call__(self, rewards: np.ndarray, trajectories: Sequence[list[Sample]]) -> np.ndarray:
        """Return one advantage for each scored trajectory of a group.

        Args:
            rewards: The trajectories' total rewards, [trajectories].
            trajectories: Each trajectory's samples, one for every turn.

        Raises:
            UserError: The function returned the wrong shape, NaN or infinity.
            RunError: The function raised an exception or timed out.
        """
        function = self._function
        first = next(iter(trajectories[0]), None)
        where = f" on the group of {first.origin}" if first and first.origin else ""
        scores = _scores_by_function(trajectories) if self._is_user_defined else {}
        if "scores" in function.names and not scores:
            where += ", whose rows have no `rewards` to fill `scores` from"
        with time_limit(self._timeout, function.description), function.reporting_failures(where):
            result = function(rewards=rewards, scores=scores, trajectories=list(trajectories))
        advantages = _as_numbers(result)
        if advantages is None or advantages.shape != rewards.shape:
            raise UserError(
                f"{function.description} must return a number for each of the {len(rewards)} "
                f"scored trajectories, and returned {result!r:.80}{where}"
            )
        if not np.isfinite(advantages).all():
            raise UserError(
                f"{function.description} gave NaN or infinity{where}: {advantages} "
                f"for the rewards {rewards}"
            )
        return advantages


def group_estimator(config: AdvantageConfig, timeout: float | None) -> GroupEstimator | None:
    """Build the `GroupEstimator` for a config. Return None for `gae`, `reinforce++` and `given`.

    Args:
        config: The run's advantage settings.
        timeout: The limit in seconds on each call of a user's function, or None for no limit.
    """
    scores_groups = config.compares_within_group or isinstance(config.estimator, Hook)
    return GroupEstimator(config, timeout) if scores_groups else None


def _scores_by_function(trajectories: Sequence[list[Sample]]) -> dict[str, np.ndarray]:
    """Return each reward function's scores as [trajectories], with NaN where it gave None."""
    per_trajectory = []
    for last_turn in (turns[-1] for turns in trajectories if turns):
        scores = reward_scores(last_turn)
        episode_reward = last_turn.metadata.get(EPISODE_REWARD)
        if isinstance(episode_reward, float):
            scores = scores | {"episode": episode_reward}
        per_trajectory.append(scores)
    names = dict.fromkeys(name for scores in per_trajectory for name in scores)
    return {
        name: np.array([scores.get(name, np.nan) for scores in per_trajectory])
        for name in names
        # `function/metric` is a metric that a reward function logged, and not a score.
        if "/" not in name or name.partition("/")[0] not in names
    }


def _as_numbers(result: Any) -> np.ndarray | None:
    try:
        return np.asarray(result.tolist() if hasattr(result, "tolist") else result, np.float64)
    except (TypeError, ValueError):
        return None
