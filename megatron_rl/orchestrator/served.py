"""The loader's side of the check of servers: who sampled a step, and what is left without one."""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from megatron_rl.algorithms.logprob_gaps import FEWEST_PROMPTS, INFORMATIVE_UNCERTAINTY
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.config import Config
from megatron_rl.data.sample import Group, WeightLoad, trajectories
from megatron_rl.orchestrator.feeds import Draw


class Served(NamedTuple):
    """The part that inference servers had in one step's batch."""

    weights: set[WeightLoad]
    """These weights sampled any of the step's episodes, including those that filters dropped."""
    slots: list[WeightLoad]
    """Each slot of `ScoringEngine.batch_gaps` holds one prompt's samples from these weights."""
    dropped_episodes: int
    """This many episodes have been dropped from the step, because wrong weights sampled them."""


class ServedDraws:
    """Keeps the groups of untrained steps as they were before the filters, in a run with servers.

    A step can then be prepared again without a server's episodes.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._draws: dict[int, list[Draw]] = {}
        self._dropped = Counter[int]()

    def keep(self, step: int, draw: Draw) -> None:
        """Keep a copy of some groups of a step. Call it before the filters change them."""
        if not self._config.uses_servers:
            return
        if self._config.rollout.has_user_filters:
            # Routes and sampling masks are most of a sample's memory, so the copy shares them.
            samples = (sample for group in draw.groups for sample in group)
            large = (part for one in samples for part in (one.routed_experts, one.sampling_mask))
            groups = copy.deepcopy(draw.groups, {id(part): part for part in large})
        else:  # The built-in filters change nothing but `remove_sample`.
            groups = [list(map(copy.copy, group)) for group in draw.groups]
        self._draws.setdefault(step, []).append(draw._replace(groups=groups))

    def forget(self, step: int) -> None:
        """Free the groups of a step that has been trained."""
        self._draws.pop(step, None)
        self._dropped.pop(step, None)

    def take_without(self, step: int, wrong: Collection[WeightLoad]) -> list[Draw]:
        """Remove a step's draws, and return them without any episode that has a wrong turn.

        A group that loses all of its episodes stays as an empty list.
        """

        def right_turns(group: Group) -> Group:
            kept = []
            for episode in trajectories(group):
                if any(load in wrong for turn in episode.turns for load in turn.served_by):
                    self._dropped[step] += 1
                else:
                    kept += episode.turns
            return kept

        draws = self._draws.pop(step)
        return [draw._replace(groups=list(map(right_turns, draw.groups))) for draw in draws]

    def mark_for_comparison(self, step: int, batch: Batch) -> Served:
        """Give slots to the sequences whose logprobs must equal the trainer's. Pack them after."""
        groups = [group for draw in self._draws.get(step, ()) for group in draw.groups]
        weights = {load for group in groups for sample in group for load in sample.served_by}
        prompts = self._comparable(step, batch) if weights else []
        if prompts:
            for sequence in batch.sequences.values():
                sequence.set_gap_slot(-1)
            for slot, (_, sequences) in enumerate(prompts):
                for sequence in sequences:
                    sequence.set_gap_slot(slot)
        return Served(weights, [load for load, _ in prompts], self._dropped[step])

    def _comparable(
        self, step: int, batch: Batch
    ) -> list[tuple[WeightLoad, list[TrainingSequence]]]:
        """Return a server's sequences for each prompt, if they are enough for a verdict on it."""
        config = self._config
        # A user's filter may edit tokens, replayed routes pass between samples with a common
        # prefix, and the policy computes no logprobs while the critic warms up.
        is_warming_up = step <= config.critic.warmup_steps
        if config.rollout.has_user_filters or config.rollout.replay_routing or is_warming_up:
            return []
        by_prompt: dict[tuple[WeightLoad, int], list[TrainingSequence]] = defaultdict(list)
        for sample, sequence in batch.sequences.items():
            if sample.weights_version == step - 1 and len(sample.served_by) == 1:
                by_prompt[sample.served_by[0], sequence.group].append(sequence)
        prompts = [
            (load, sequences)
            for (load, _), sequences in by_prompt.items()
            if batch.has_logprobs and _uncertainty(sequences) >= 2 * INFORMATIVE_UNCERTAINTY
        ]
        counts = Counter(load for load, _ in prompts)
        return [(load, sequences) for load, sequences in prompts if counts[load] > FEWEST_PROMPTS]


def _uncertainty(sequences: list[TrainingSequence]) -> float:
    """Sum 1 - p over the tokens, by the server's p. `Gaps.uncertainty` is at least half of this."""
    logprobs = (sequence.per_target["rollout_logprobs"] for sequence in sequences)
    # A NaN counts as a probability of 0, so that it cannot hide its prompt from the check.
    return sum(float(np.nan_to_num(-np.expm1(part), nan=1).sum()) for part in logprobs)
