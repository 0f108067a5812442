"""Estimators that give each of a group's trajectories one number: ours, and users' own."""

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
    """Each reward less the group's mean, by default over the group's standard deviation."""
    centred = _centred(rewards)
    if normalize_std is not True or not centred.any():
        return centred
    return centred / (rewards.std(ddof=1) + EPSILON)


def rloo(rewards: np.ndarray) -> np.ndarray:
    """Each reward less the mean of the group's other rewards."""
    return _centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def maxrl(rewards: np.ndarray) -> np.ndarray:
    """Each reward less the group's mean, over that mean, so that hard prompts weigh more."""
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
    # Tested exactly: the mean of equal numbers can round, and that is not variance.
    return rewards - (rewards[0] if rewards.min() == rewards.max() else rewards.mean())


class GroupEstimator:
    """The one that the config names. `timeout` holds for each call of a user's own."""

    def __init__(self, config: AdvantageConfig, timeout: float | None = None) -> None:
        hook = config.estimator
        self._is_own = isinstance(hook, Hook)
        self._timeout = timeout if self._is_own else None
        if not isinstance(hook, Hook):
            options = {"normalize_std": config.normalize_std} if hook == "grpo" else {}
            hook = Hook(name=hook, options=options)
        function = hook.find(ESTIMATORS, "advantage", own_process=False)
        self._function = KeywordFunction(
            function, hook.options, ARGUMENTS, f"the advantage `{hook.name}`"
        )

    def __call__(self, rewards: np.ndarray, trajectories: Sequence[list[Sample]]) -> np.ndarray:
        """For a group's scored trajectories."""
        function, first = self._function, next(iter(trajectories[0]), None)
        where = f" on the group of {first.origin}" if first and first.origin else ""
        scores = _scores(trajectories) if self._is_own else {}
        if "scores" in function.names and not scores:
            where += ", whose rows have no `rewards` to fill `scores` from"
        with time_limit(self._timeout, function.what), function.failing_by_name(where):
            result = function(rewards=rewards, scores=scores, trajectories=list(trajectories))
        advantages = _as_numbers(result)
        if advantages is None or advantages.shape != rewards.shape:
            raise UserError(
                f"{function.what} must return a number for each of the {len(rewards)} scored "
                f"trajectories, and returned {result!r:.80}{where}"
            )
        if not np.isfinite(advantages).all():
            raise UserError(
                f"{function.what} gave NaN or infinity{where}: {advantages} "
                f"for the rewards {rewards}"
            )
        return advantages


def group_estimator(config: AdvantageConfig, timeout: float | None) -> GroupEstimator | None:
    """None for the estimators of another kind."""
    is_of_this_kind = config.compares_within_group or isinstance(config.estimator, Hook)
    return GroupEstimator(config, timeout) if is_of_this_kind else None


def _scores(trajectories: Sequence[list[Sample]]) -> dict[str, np.ndarray]:
    """By reward function, with NaN where it gave None."""
    each = []
    for last in (turns[-1] for turns in trajectories if turns):
        own = last.metadata.get(EPISODE_REWARD)
        each.append(reward_scores(last) | ({"episode": own} if isinstance(own, float) else {}))
    names = dict.fromkeys(name for scores in each for name in scores)
    return {
        name: np.array([scores.get(name, np.nan) for scores in each])
        for name in names
        if "/" not in name or name.partition("/")[0] not in names  # or it is a function's metric
    }


def _as_numbers(result: Any) -> np.ndarray | None:
    try:
        return np.asarray(result.tolist() if hasattr(result, "tolist") else result, np.float64)
    except (TypeError, ValueError):
        return None
