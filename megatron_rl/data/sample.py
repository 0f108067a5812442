"""One model turn, and how turns form trajectories."""

import contextlib
import math
import numbers
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_rl.data.routes import narrowest
from megatron_rl.data.sampling_mask import SamplingMask

EPISODE_REWARD = "episode_reward"
"""In a last turn's metadata: what an agent or an environment gave, before any reward function."""


@dataclass(eq=False)
class Sample:
    """One model turn. Lists are accepted, and become arrays.

    A field that cannot be read is kept as it came, so that validation can name every
    problem of a step at once.
    """

    prompt_ids: np.ndarray
    """All that the model saw before it answered, earlier turns included."""
    response_ids: np.ndarray
    """As they were sampled, with the token that ended them."""
    reward: float | None = None
    """A trajectory's are summed. None on its last turn leaves it unscored."""
    loss_mask: np.ndarray | None = None
    """One bit for each response token. None trains on all of them."""
    rollout_logprobs: np.ndarray | None = None
    """The sampler's logprob of each response token, NaN where it is missing."""
    finish_reason: str = "stop"
    """`length` if it was cut off."""
    remove_sample: bool = False
    """No gradient, no count and no compute. The reward still counts in the baseline."""
    group_id: Hashable = None
    """Samples that share this answer one prompt, and their rewards are compared."""
    trajectory_id: Hashable = None
    """Samples of a group that share this are the turns of one episode, in order."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """For filters and estimators. It is saved with the rollouts."""
    weights_version: int | None = None
    """How many steps the weights that sampled it had been trained for."""
    origin: str = ""
    """Where it came from, for messages: a file and a line."""
    advantages: float | np.ndarray | None = None
    """For `advantage.estimator: given`: a number, or one for each response token."""
    sampling_mask: SamplingMask | None = None
    """Given as a list for each response token: the ids that could be drawn, or None for all."""
    routed_experts: np.ndarray | None = None
    """[position, MoE layer, choice], of the prompt and the response. The last may be left out."""

    def __post_init__(self) -> None:
        self.prompt_ids = _integers(self.prompt_ids)
        self.response_ids = _integers(self.response_ids)
        self.reward = _number(self.reward)
        if self.loss_mask is not None:
            self.loss_mask = _numbers(self.loss_mask)
        if self.rollout_logprobs is not None:
            self.rollout_logprobs = _numbers(self.rollout_logprobs)
        if self.advantages is not None:
            is_one = isinstance(self.advantages, str) or not hasattr(self.advantages, "__len__")
            self.advantages = (_number if is_one else _numbers)(self.advantages)
        if self.sampling_mask is not None and not isinstance(self.sampling_mask, SamplingMask):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                self.sampling_mask = SamplingMask.of(self.sampling_mask)
        if self.routed_experts is not None:
            self.routed_experts = _small_integers(self.routed_experts)

    @property
    def trainable(self) -> np.ndarray:
        """Which response tokens are trained on."""
        if self.remove_sample or self.loss_mask is None:
            return np.full(len(self.response_ids), not self.remove_sample)
        return np.asarray(self.loss_mask, dtype=bool)

    @property
    def truncated(self) -> bool:
        """Whether the limit on its length ended it."""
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

    def is_usable(self, needs_reward: bool) -> bool:
        """An episode that broke off is never trained on."""
        if needs_reward:
            return not math.isnan(self.reward)
        return not self.turns[-1].metadata.get("episode_failed")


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


def reward_scores(last_turn: Sample) -> dict[str, float]:
    """By reward function. In a rollout file, `rewards` may hold anything."""
    given = last_turn.metadata.get("rewards")
    items = given.items() if isinstance(given, dict) else ()
    return {
        str(name): math.nan if score is None else float(score)
        for name, score in items
        if isinstance(score, numbers.Real | None)
    }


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


def _small_integers(values: Any) -> Any:
    try:
        array = np.asarray(values)
    except ValueError:
        return values
    if array.dtype.kind not in "iuf" or not array.size:
        return array
    with np.errstate(invalid="ignore"):
        small: np.ndarray = array.astype(narrowest(array.max().item() + 1), copy=False)
    return small if np.array_equal(small, array) else array
