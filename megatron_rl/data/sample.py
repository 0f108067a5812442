"""One model turn, and how turns form trajectories."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(eq=False)
class Sample:
    """One model turn. Lists are accepted, and become arrays.

    A field that cannot be read is kept as it came, so that validation can name every
    problem of a step at once.
    """

    prompt_ids: np.ndarray
    response_ids: np.ndarray
    reward: float | None = None
    loss_mask: np.ndarray | None = None
    """One bit for each response token. None trains on all of them."""
    rollout_logprobs: np.ndarray | None = None
    """The sampler's logprob of each response token, NaN where it is missing."""
    finish_reason: str = "stop"
    remove_sample: bool = False
    """No gradient, no count and no compute. The reward still counts in the baseline."""
    group_id: Hashable = None
    trajectory_id: Hashable = None
    """Samples of a group that share this are the turns of one episode, in order."""
    metadata: dict[str, Any] = field(default_factory=dict)
    weights_version: int | None = None
    """How many steps the weights that sampled it had been trained for."""
    origin: str = ""
    """Where it came from, for messages: a file and a line."""

    def __post_init__(self) -> None:
        self.prompt_ids = _integers(self.prompt_ids)
        self.response_ids = _integers(self.response_ids)
        self.reward = _number(self.reward)
        if self.loss_mask is not None:
            self.loss_mask = _numbers(self.loss_mask)
        if self.rollout_logprobs is not None:
            self.rollout_logprobs = _numbers(self.rollout_logprobs)

    @property
    def trainable(self) -> np.ndarray:
        """Which response tokens are trained on."""
        if self.remove_sample or self.loss_mask is None:
            return np.full(len(self.response_ids), not self.remove_sample)
        return np.asarray(self.loss_mask, dtype=bool)

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"


Group = list[Sample]
"""The samples of one prompt, whose trajectories are compared with one another."""

Text = str | list[dict[str, Any]]
"""A string, or chat messages."""


@dataclass
class Trajectory:
    """What one episode leaves: the model's turns, in order. It has one reward, their sum."""

    turns: list[Sample] = field(default_factory=list)
    prompt: Text | None = None
    """What the first turn was shown, if this run played the episode."""
    transcript: list[dict[str, Any]] = field(default_factory=list)
    """The whole conversation as messages, likewise."""
    response: str = ""
    """The text of its last turn, likewise."""
    error: str | None = None
    """Why the episode broke off. Its last turn then has no reward."""
    replayed_after: str | None = None
    """Why the episode was played a second time, if it was."""

    @property
    def exit_status(self) -> str | None:
        """Why it ended, unless it simply finished."""
        given = [turn.metadata.get("exit_status") for turn in self.turns]
        return next((each for each in reversed(given) if each and isinstance(each, str)), None)

    @property
    def turn_rewards(self) -> list[float]:
        return [math.nan if turn.reward is None else turn.reward for turn in self.turns]

    @property
    def reward(self) -> float:
        """NaN if it is unscored."""
        return total_reward(self.turn_rewards)


def trajectories(group: Iterable[Sample]) -> list[Trajectory]:
    """Split a group into its trajectories. A sample with no `trajectory_id` is one by itself."""
    turns: dict[Hashable, list[Sample]] = {}
    for sample in group:
        key = sample if sample.trajectory_id is None else sample.trajectory_id
        turns.setdefault(key, []).append(sample)
    return [Trajectory(samples) for samples in turns.values()]


def total_reward(rewards: Iterable[float]) -> float:
    """The sum of a trajectory's rewards, turn by turn, or NaN if it is unscored.

    A missing reward is 0 on any turn but the last.
    """
    *earlier, last = rewards
    total = sum(reward for reward in earlier if not math.isnan(reward)) + last
    return total if math.isfinite(total) else math.nan


def common_length(tokens: np.ndarray, others: np.ndarray) -> int:
    """How many tokens two sequences start with alike."""
    length = min(len(tokens), len(others))
    differs = tokens[:length] != others[:length]
    return int(differs.argmax()) if differs.any() else length


def _number(value: Any) -> Any:
    if isinstance(value, str):
        words = {"true": 1.0, "false": 0.0, "null": None, "none": None, "": None}
        value = words.get(value.strip().lower(), value)
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return value


def _numbers(values: Any) -> Any:
    try:
        array = np.asarray(values)
        array = array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        return values
    return array if array.ndim == 1 else values


def _integers(values: Any) -> Any:
    array = _numbers(values)
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.kind not in "iuf"
        or array.dtype == np.int32
    ):
        return array
    with np.errstate(invalid="ignore"):
        ids = array.astype(np.int32)
    return ids if np.array_equal(ids, array) else array
