"""Validate and filter a step's rollouts, and describe what was found."""

import logging
from collections.abc import Sequence

import numpy as np

from megatron_rl.batching.filters import FilterChain
from megatron_rl.data.sample import Group, Trajectory, trajectories
from megatron_rl.data.validation import validate_rollout_for_grpo_training_step
from megatron_rl.rollout.metrics import episode_metrics

log = logging.getLogger(__name__)


class FilteredRollouts:
    """One step's rollouts, before and after the filters. Groups may arrive in several rounds."""

    def __init__(
        self, filters: FilterChain, vocab_size: int | None, max_length: int | None
    ) -> None:
        self._filters, self._vocab_size, self._max_length = filters, vocab_size, max_length
        self._seen: list[Trajectory] = []
        self.survivors: list[Group] = []
        self.counts = filters.new_counts()
        self._masked_in_data = 0

    def validate(self, groups: Sequence[Group]) -> None:
        first_round = not self._seen
        validate_rollout_for_grpo_training_step(
            [sample for group in groups for sample in group],
            vocab_size=self._vocab_size,
            max_length=self._max_length,
            warn=first_round,
        )
        episodes = [each for group in groups for each in trajectories(group)]
        if first_round and _repeats_the_outcome(episodes):
            log.warning(
                "every turn of a trajectory has the same non-zero reward, and they are summed: "
                "if that is the outcome, give it on the last turn only"
            )
        self._seen += episodes

    def filter(self, groups: Sequence[Group]) -> None:
        self._masked_in_data += sum(int(np.count_nonzero(~s.trainable)) for g in groups for s in g)
        self.survivors += self._filters.apply(groups, self.counts)

    def all_tokens(self) -> int:
        """What a trainer with no sharing and no skipping would compute."""
        return sum(len(s.prompt_ids) + len(s.response_ids) for t in self._seen for s in t.turns)

    def metrics(self, needs_rewards: bool = True) -> dict[str, float]:
        """Over the rollouts as they were before the filters."""
        rewards = np.array([each.reward for each in self._seen])
        scored = rewards[~np.isnan(rewards)]
        left = (each for group in self.survivors for each in trajectories(group))
        unscored = [
            turn for each in left if not each.is_usable(needs_rewards) for turn in each.turns
        ]
        return {
            **episode_metrics(self._seen),
            "unscored_trajectories": sum(not t.is_usable(needs_rewards) for t in self._seen),
            "reward_std": float(scored.std()) if len(scored) else np.nan,
            **{f"filter/{name}": count for name, count in self.counts.trajectories.items()},
            "tokens/sampled": sum(len(s.response_ids) for t in self._seen for s in t.turns),
            "tokens/loss_mask": self._masked_in_data,
            **{f"tokens/filter/{name}": count for name, count in self.counts.tokens.items()},
            "tokens/unscored": sum(int(np.count_nonzero(s.trainable)) for s in unscored),
        }


def _repeats_the_outcome(episodes: Sequence[Trajectory]) -> bool:
    rewarded = [each.turns for each in episodes if len(each.turns) > 1 and each.turns[-1].reward]
    return any(all(turn.reward == turns[-1].reward for turn in turns) for turns in rewarded)
