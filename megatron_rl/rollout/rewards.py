"""Score a step's responses with all of a run's reward functions, and sum their weighted scores."""

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from megatron_rl.config import Reward
from megatron_rl.rollout.reward_calls import StepCalls
from megatron_rl.rollout.reward_function import Response, RewardFunction
from megatron_rl.rollout.reward_host import RESERVED_ARGUMENTS, Score
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.event_loop import run_concurrently
from megatron_rl.runtime.hooks import metric_names
from megatron_rl.sources.prompt_rows import PromptRows


class Rewards:
    """All reward functions of a run. Each has separate processes, so they run at the same time.

    Args:
        rewards: The `rewards` section of the config.
        timeout: The seconds that a function may take for one group (`rollout.hook_timeout`).
    """

    def __init__(self, rewards: Sequence[Reward], timeout: float) -> None:
        names = metric_names([reward.name for reward in rewards])
        self.functions: list[RewardFunction] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for name, reward in zip(names, rewards, strict=True):
                self.functions.append(RewardFunction(name, reward, timeout))
            on_failure.pop_all()

    def check(self, rows: PromptRows, origin: str) -> None:
        """Check that every function can score a data set, so that mistakes show before training.

        Args:
            rows: The data set.
            origin: Names the data set in messages.

        Raises:
            UserError: If a signature is wrong, a column is missing or has a reserved name, or a
                built-in reward cannot use the answers.
        """
        if clashes := set(rows.columns) & set(RESERVED_ARGUMENTS):
            raise UserError(
                f"{origin}: rename the column `{clashes.pop()}`, since reward functions get "
                "another argument of that name"
            )
        for function in self.functions:
            function.check(rows, origin)

    def close(self) -> None:
        """Kill the worker processes of all reward functions."""
        for function in self.functions:
            function.pool.close()


class StepScorer:
    """The scoring of one training step, or of one held-out set.

    Call `add_group` for each group when its episodes have ended, and then `finish` once.

    Args:
        rewards: The run's reward functions.
        state: What the functions get as `trainer_state`.
        held_out: Whether the responses are from an evaluation, whose failures never stop the run.
    """

    def __init__(self, rewards: Rewards, state: SimpleNamespace, held_out: bool) -> None:
        self._calls = [StepCalls(function, state, held_out) for function in rewards.functions]
        self._groups: dict[int, list[Response]] = {}

    async def add_group(self, position: int, responses: list[Response], seed: int) -> None:
        """Add a group to the step, and score it with the functions that work per group.

        Args:
            position: The position of the group's prompt in the data. Groups may arrive in any
                order, and functions that score the whole step get them sorted by position.
            responses: The group's responses. There must be at least one.
            seed: The seed for the global random generators in this group's calls.
        """
        self._groups[position] = responses
        await run_concurrently(
            calls.score_group(position, responses, seed)
            for calls in self._calls
            if calls.function.per_group
        )

    async def finish(self, seed: int) -> dict[int, list[Score]]:
        """Run the functions that score the whole step, and return all functions' combined scores.

        Args:
            seed: The seed for the global random generators in the calls with the whole step.

        Returns:
            A score for each response, in a list for each group's position.

        Raises:
            RunError: If a function keeps failing on every response.
        """
        if not self._groups:
            return {}
        groups = dict(sorted(self._groups.items()))
        await run_concurrently(
            calls.score_step(groups, seed) for calls in self._calls if not calls.function.per_group
        )
        results = [calls.finish() for calls in self._calls]
        return {
            position: [
                self._combine([result[position][index] for result in results])
                for index in range(len(responses))
            ]
            for position, responses in groups.items()
        }

    def _combine(self, scores: list[Score]) -> Score:
        """Merge the scores that the functions gave to one response, in the order of the config."""
        combined = Score()
        weighted_scores = []
        for calls, score in zip(self._calls, scores, strict=True):
            combined.parts |= score.parts
            combined.extra |= score.extra
            combined.failed |= score.failed
            combined.retried |= score.retried
            combined.not_finite |= score.not_finite
            value = score.parts.get(calls.function.name, np.nan)
            if not np.isnan(value):
                weighted_scores.append(calls.function.weight * value)
        if weighted_scores and not combined.failed:
            combined.total = sum(weighted_scores)
        return combined
