"""Score a step's responses with all of a task's reward functions, and sum their weighted scores."""

import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.config import Reward, RolloutConfig
from megatron_rl.config.hooks import index_of_variant
from megatron_rl.rollout.judging.calls import JudgeCalls, JudgeFunction, judge_servers
from megatron_rl.rollout.judging.judge import Judge
from megatron_rl.rollout.reward_calls import StepCalls
from megatron_rl.rollout.reward_function import Response, RewardFunction, RewardProcesses
from megatron_rl.rollout.reward_host import RESERVED_ARGUMENTS, Score
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.event_loop import run_concurrently
from megatron_rl.runtime.hooks import metric_names
from megatron_rl.sources.prompt_rows import PromptRows


def start_rewards(
    tasks: Mapping[str, Sequence[Reward]], timeout: float, cleanup: contextlib.ExitStack
) -> dict[str, "Rewards"]:
    """Start the processes of all tasks' reward functions, and return each task's functions.

    Each function has separate processes, so different ones run at the same time. Tasks that use
    the same function share its processes, even if they give it different options. Judges need no
    processes, and those with the same URL share one limit on requests.

    Args:
        tasks: The `rewards` of each task, by the task's name.
        timeout: The seconds that a function may take for one group (`rollout.hook_timeout`).
        cleanup: Closing this kills the processes.
    """
    judges = [reward.judge for rewards in tasks.values() for reward in rewards if reward.judge]
    servers = judge_servers(judges)
    variants: dict[_FunctionKey, dict[bytes, Reward]] = defaultdict(dict)
    entries: dict[str, list[tuple[_FunctionKey, int, Reward]]] = {task: [] for task in tasks}
    for task, rewards in tasks.items():
        names = metric_names([reward.name for reward in rewards])
        for name, reward in zip(names, rewards, strict=True):
            key = _FunctionKey(name, reward.name, reward.per_group)
            entries[task].append((key, index_of_variant(variants[key], reward), reward))

    processes = {}
    for key, distinct in variants.items():
        if key.function != "judge":
            processes[key] = RewardProcesses(key.metric_name, list(distinct.values()))
            cleanup.callback(processes[key].pool.close)

    def function_of(
        task: str, key: _FunctionKey, variant: int, reward: Reward
    ) -> RewardFunction | JudgeFunction:
        if options := reward.judge:
            judge = Judge(options, servers[options.url])
            return JudgeFunction(key.metric_name, judge, reward.weight, task)
        return RewardFunction(processes[key], variant, reward.weight, timeout, task)

    return {task: Rewards(function_of(task, *entry) for entry in entries[task]) for task in tasks}


class _FunctionKey(NamedTuple):
    """The entries of different tasks share their processes if all of these are equal."""

    metric_name: str
    function: str
    per_group: bool


class Rewards:
    """All reward functions of one task."""

    def __init__(self, functions: Iterable[RewardFunction | JudgeFunction]) -> None:
        self.functions = list(functions)

    def check(self, rows: PromptRows, origin: str, share: float, rollout: RolloutConfig) -> None:
        """Check that every function can score a data set, so that mistakes show before training.

        Args:
            rows: The data set.
            origin: Names the data set in messages.
            share: The data set's share of the time that a run spends on such checks.
            rollout: Says how the data set's episodes are played.

        Raises:
            UserError: If a signature is wrong, a column is missing or has a reserved name, a
                built-in reward cannot use the answers, or a judge does not work.
        """
        if clashes := set(rows.columns) & set(RESERVED_ARGUMENTS):
            raise UserError(
                f"{origin}: rename the column `{clashes.pop()}`, since reward functions get "
                "another argument of that name"
            )
        for function in self.functions:
            function.check(rows, origin, share, rollout)


class StepScorer:
    """The scoring of one training step, or of one held-out set.

    Call `add_group` for each group when its episodes have ended, and then `finish` once.

    Args:
        rewards: The task's reward functions.
        state: What the functions get as `trainer_state`.
        held_out: Whether the responses are from an evaluation, whose failures never stop the run.
    """

    def __init__(self, rewards: Rewards, state: SimpleNamespace, held_out: bool) -> None:
        self._calls: list[StepCalls | JudgeCalls] = [
            JudgeCalls(function, held_out)
            if isinstance(function, JudgeFunction)
            else StepCalls(function, state, held_out)
            for function in rewards.functions
        ]
        self._groups: dict[int, list[Response]] = {}
        self._new_positions: set[int] = set()

    async def add_group(self, position: int, responses: list[Response], seed: int) -> None:
        """Add a group to the step, and score it with the functions that work per group.

        Args:
            position: The position of the group's prompt in the data. Groups may arrive in any
                order, and functions that score the whole step get them sorted by position.
            responses: The group's responses. They replace any that it was added with before.
            seed: The seed for the global random generators in this group's calls.
        """
        if not responses:
            self._groups.pop(position, None)
            return
        self._groups[position] = responses
        self._new_positions.add(position)
        await self._call_functions(True, lambda calls: calls.score_group(position, responses, seed))

    async def score_new_groups(self, seed: int) -> None:
        """Run the functions that score the whole step, on the groups added since they last ran."""
        positions = sorted(self._new_positions & self._groups.keys())
        self._new_positions.clear()
        if groups := {position: self._groups[position] for position in positions}:
            await self._call_functions(False, lambda calls: calls.score_step(groups, seed))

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
        await self.score_new_groups(seed)
        groups = dict(sorted(self._groups.items()))
        results = [calls.finish() for calls in self._calls]
        return {
            position: [
                self._combine([result[position][index] for result in results])
                for index in range(len(responses))
            ]
            for position, responses in groups.items()
        }

    async def _call_functions(
        self, per_group: bool, score: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Score with the functions that work per group, or with the others, at the same time.

        Those that get environments take turns as in TRL, because each may change the instances.
        """

        async def take_turns(queue: list[StepCalls | JudgeCalls]) -> None:
            for calls in queue:
                await score(calls)

        chosen = [calls for calls in self._calls if calls.function.per_group == per_group]
        sharing = [calls for calls in chosen if calls.function.takes_environments]
        queues = [[calls] for calls in chosen if calls not in sharing]
        await run_concurrently(map(take_turns, [*queues, sharing] if sharing else queues))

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
