"""One step's surviving groups, as sequences with advantages."""

from collections.abc import Sequence

import numpy as np

from megatron_rl.algorithms.advantages import Episode, estimate
from megatron_rl.config import AdvantageConfig
from megatron_rl.packing.sequence import TrainingSequence
from megatron_rl.samples.record import (
    Group,
    Sample,
    Trajectory,
    step_rewards,
    trajectories,
    trajectory_reward,
)


class Batch:
    """Only what can reach the loss becomes a sequence. The rest still votes."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._trajectories = [
            (n, steps) for n, group in enumerate(groups) for steps in trajectories(group)
        ]
        self.sequences: dict[Sample, TrainingSequence] = {
            step: TrainingSequence.from_sample(step)
            for _, steps in self._trajectories
            if not np.isnan(trajectory_reward(steps))
            for step in steps
            if step.trainable.any()
        }
        self.has_logprobs = any(map(_has_logprobs, self.sequences))
        for sample, sequence in self.sequences.items() if self.has_logprobs else ():
            missing = np.broadcast_to(np.float32(np.nan), len(sample.response_ids))
            logprobs = missing if sample.rollout_logprobs is None else sample.rollout_logprobs
            sequence.per_target["rollout_logprobs"] = _at_targets(logprobs, sample, sequence)

    def add_advantages(self, config: AdvantageConfig) -> None:
        """For GAE, each sequence must already have its `values`, and also gets `returns`."""
        episodes = [self._episode(group, steps, config) for group, steps in self._trajectories]
        estimates = estimate(episodes, config)
        for (_, steps), (advantages, returns) in zip(self._trajectories, estimates, strict=True):
            start = 0
            for step in steps:
                own = slice(start, start := start + len(step.response_ids))
                if (sequence := self.sequences.get(step)) is not None:
                    sequence.per_target["advantages"] = _at_targets(advantages[own], step, sequence)
                    if config.estimator == "gae":
                        sequence.per_target["returns"] = _at_targets(returns[own], step, sequence)

    def updates(self, count: int) -> list[list[TrainingSequence]]:
        """Consecutive runs of groups, as equal in number as can be, the larger ones first."""
        return [
            [self.sequences[s] for group in run for s in self._groups[group] if s in self.sequences]
            for run in np.array_split(np.arange(len(self._groups)), count)
        ]

    def has_signal(self) -> bool:
        """False if every advantage is known to be 0."""
        known = (sequence.per_target.get("advantages") for sequence in self.sequences.values())
        return any(advantages is None or advantages.any() for advantages in known)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([[], *(s.per_target[name] for s in self.sequences.values())])

    def _episode(self, group: int, steps: Trajectory, config: AdvantageConfig) -> Episode:
        values = None
        if config.estimator == "gae":
            known = (self.sequences[s].per_target["values"] for s in steps if s in self.sequences)
            values = np.concatenate([[], *known])
        return Episode(
            group=group,
            reward=trajectory_reward(steps),
            trainable=np.concatenate([step.trainable for step in steps]),
            reward_positions=np.cumsum([len(step.response_ids) for step in steps]) - 1,
            reward_parts=np.array(step_rewards(steps)),
            values=values,
        )


def _has_logprobs(sample: Sample) -> bool:
    return sample.rollout_logprobs is not None and bool(np.isfinite(sample.rollout_logprobs).any())


def _at_targets(per_token: np.ndarray, sample: Sample, sequence: TrainingSequence) -> np.ndarray:
    """A view where every token is trainable, as most are."""
    if len(sequence.trainable_positions) == len(per_token):
        return np.asarray(per_token)
    return np.asarray(per_token)[sequence.trainable_positions - len(sample.prompt_ids)]
