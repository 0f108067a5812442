"""One step's surviving groups, as sequences with advantages."""

from collections.abc import Sequence

import numpy as np

from megatron_rl.algorithms.advantages import TokenRewards, estimate
from megatron_rl.algorithms.group_estimators import GroupEstimator
from megatron_rl.batching.routes import settle_routes
from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.config import AdvantageConfig
from megatron_rl.data.routes import RouteShape
from megatron_rl.data.sample import Group, Sample, Trajectory, trajectories
from megatron_rl.data.validation import advantage_problems, refuse


class Batch:
    """Only what can reach the loss becomes a sequence. The rest still counts in the baseline."""

    def __init__(
        self, groups: Sequence[Group], needs_rewards: bool = True, routes: RouteShape | None = None
    ) -> None:
        """Without `needs_rewards`, unscored trajectories are trained on too."""
        self._groups, self.needs_rewards = groups, needs_rewards
        self._trajectories = [
            (number, each) for number, group in enumerate(groups) for each in trajectories(group)
        ]
        self.sequences: dict[Sample, TrainingSequence] = {
            turn: TrainingSequence.from_sample(turn, group)
            for group, trajectory in self._trajectories
            if trajectory.is_usable(needs_rewards)
            for turn in trajectory.turns
            if turn.trainable.any()
        }
        if routes is not None:
            self._take_routes(routes)
        self.has_logprobs = any(map(_has_logprobs, self.sequences))
        for sample, sequence in self.sequences.items() if self.has_logprobs else ():
            if (logprobs := sample.rollout_logprobs) is None:
                logprobs = np.broadcast_to(np.float32(np.nan), len(sample.response_ids))
            sequence.per_target["rollout_logprobs"] = _at_targets(logprobs, sample, sequence)

    def __len__(self) -> int:
        return len(self._groups)

    def add_advantages(
        self, config: AdvantageConfig, estimator: GroupEstimator | None = None
    ) -> None:
        """For GAE, each sequence must already have its `values`, and also gets `returns`."""
        if config.estimator == "given":
            self._take_given_advantages()
            return
        rewards = [self._rewards(group, each, config) for group, each in self._trajectories]
        estimates = zip(self._trajectories, estimate(rewards, config, estimator), strict=True)
        for (_, trajectory), (advantages, returns) in estimates:
            start = 0
            for turn in trajectory.turns:
                own = slice(start, start + len(turn.response_ids))
                start = own.stop
                if (sequence := self.sequences.get(turn)) is not None:
                    sequence.per_target["advantages"] = _at_targets(advantages[own], turn, sequence)
                    if config.estimator == "gae":
                        sequence.per_target["returns"] = _at_targets(returns[own], turn, sequence)

    def updates(self, count: int) -> list[list[TrainingSequence]]:
        """Consecutive runs of groups, as equal in number as can be, the larger ones first."""
        return [
            [self.sequences[s] for group in run for s in self._groups[group] if s in self.sequences]
            for run in np.array_split(np.arange(len(self._groups)), count)
        ]

    def has_signal(self) -> bool:
        """False if every advantage is known to be 0."""
        return not all(sequence.is_flat for sequence in self.sequences.values())

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([[], *(s.per_target[name] for s in self.sequences.values())])

    def _take_routes(self, shape: RouteShape) -> None:
        refuse([f"{s.origin}: {each}" for s in self.sequences for each in shape.problems_of(s)])
        for sample, sequence in self.sequences.items():
            assert sample.routed_experts is not None
            routes = sample.routed_experts[: len(sequence.inputs)]
            sequence.routes = routes.astype(shape.dtype, copy=False)
        settle_routes(self.sequences.values())

    def _take_given_advantages(self) -> None:
        refuse([f"{s.origin}: {each}" for s in self.sequences for each in advantage_problems(s)])
        for sample, sequence in self.sequences.items():
            given = np.broadcast_to(np.asarray(sample.advantages, float), len(sample.response_ids))
            sequence.per_target["advantages"] = _at_targets(given, sample, sequence)

    def _rewards(self, group: int, trajectory: Trajectory, config: AdvantageConfig) -> TokenRewards:
        turns, values = trajectory.turns, None
        if config.estimator == "gae":
            known = (self.sequences[t].per_target["values"] for t in turns if t in self.sequences)
            values = np.concatenate([[], *known])
        return TokenRewards(
            group=group,
            reward=trajectory.reward,
            trainable=np.concatenate([turn.trainable for turn in turns]),
            reward_positions=np.cumsum([len(turn.response_ids) for turn in turns]) - 1,
            reward_parts=np.array(trajectory.turn_rewards),
            values=values,
            turns=turns,
        )


def _has_logprobs(sample: Sample) -> bool:
    return sample.rollout_logprobs is not None and bool(np.isfinite(sample.rollout_logprobs).any())


def _at_targets(per_token: np.ndarray, sample: Sample, sequence: TrainingSequence) -> np.ndarray:
    """A view where every token is trainable, as most are."""
    if len(sequence.trainable_positions) == len(per_token):
        return np.asarray(per_token)
    return np.asarray(per_token)[sequence.trainable_positions - len(sample.prompt_ids)]
