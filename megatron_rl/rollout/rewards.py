"""Reward functions, called as TRL calls them, in a process that can be ended."""

import asyncio
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from megatron_rl.config import Reward
from megatron_rl.rollout import builtin_rewards
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.hooks import Failures, accepted, find_function, metric_names, seed_hooks
from megatron_rl.runtime.worker import CallFailed, CallTimedOut, Worker

OWN_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
)
# A function that times out on this many single responses, before it has scored one, is stuck.
TIME_OUTS_TO_GIVE_UP = 3


@dataclass
class Score:
    """What the functions made of one response."""

    total: float = np.nan
    """NaN if no function scored it, or if one failed on it."""
    parts: dict[str, float] = field(default_factory=dict)
    """Each function's own score, and what they passed to `log_metric`."""
    extra: dict[str, Any] = field(default_factory=dict)
    """What they passed to `log_extra`."""
    failed: bool = False


class Rewards:
    """Each function gets a whole step's responses in one call, and steps take turns."""

    def __init__(self, rewards: Sequence[Reward], timeout: float) -> None:
        names = metric_names([reward.name for reward in rewards])
        self._weights = {name: reward.weight for name, reward in zip(names, rewards, strict=True)}
        self._timeout = timeout
        self._failures = {name: Failures(f"the reward `{name}`", "response") for name in names}
        self._start = functools.partial(
            Worker, "the reward functions", functools.partial(_Functions, names, rewards)
        )
        self._worker, self._turn = self._start(), asyncio.Lock()

    def check(self, columns: Collection[str], origin: str) -> None:
        """Find a wrong signature or a missing column before any model loads."""
        if clashes := set(columns) & set(OWN_ARGUMENTS):
            raise UserError(
                f"{origin}: rename the column `{clashes.pop()}`, which we pass to rewards ourselves"
            )
        self._worker.call(_Functions.check, [*OWN_ARGUMENTS, *columns], origin)

    async def score(
        self, columns: dict[str, list[Any]], state: SimpleNamespace, seed: int
    ) -> list[Score]:
        scores = [Score() for _ in columns["completions"]]
        for name in self._weights:
            call = functools.partial(self._call, name, columns, state, seed, scores)
            async with self._turn:  # so that waiting for another step does not count as time
                try:
                    await call(range(len(scores)))
                    errors = []
                except CallFailed:
                    errors = await _score_one_by_one(call, scores)
            self._failures[name].note(errors, len(scores), len(set(map(str, columns["prompts"]))))
        for score in scores:
            given = [
                weight * score.parts[name]
                for name, weight in self._weights.items()
                if not np.isnan(score.parts.get(name, np.nan))
            ]
            score.total = sum(given) if given and not score.failed else np.nan
        return scores

    def close(self) -> None:
        self._worker.close()

    async def _call(
        self,
        name: str,
        columns: dict[str, list[Any]],
        state: SimpleNamespace,
        seed: int,
        scores: list[Score],
        rows: Sequence[int],
    ) -> None:
        chosen = {column: [values[row] for row in rows] for column, values in columns.items()}
        arguments = name, chosen, state, seed + rows[0]
        if not self._worker.alive:
            self._worker = self._start()
        try:
            given = await self._worker.ask(_Functions.call, *arguments, timeout=self._timeout)
        except CallTimedOut:
            self._worker.close()
            raise
        for row, own in zip(rows, given, strict=True):
            scores[row].parts |= own.parts
            scores[row].extra |= own.extra


async def _score_one_by_one(
    call: Callable[[Sequence[int]], Awaitable[None]], scores: list[Score]
) -> list[str]:
    """So that one bad response costs only itself. Returns an error for each that failed."""
    errors: list[str] = []
    time_outs = 0
    # Shuffled, so that one bad prompt's responses do not pass for all of them.
    for tried, row in enumerate(np.random.default_rng(0).permutation(len(scores))):
        if time_outs >= TIME_OUTS_TO_GIVE_UP and len(errors) == tried:
            errors.append(errors[0])
        else:
            try:
                await call([int(row)])
                continue
            except CallFailed as failure:
                errors.append(str(failure))
                time_outs += isinstance(failure, CallTimedOut)
        scores[row].failed = True
    return errors


class _Functions:
    """Lives in the worker."""

    def __init__(self, names: Sequence[str], rewards: Sequence[Reward]) -> None:
        self._functions = {}
        for name, reward in zip(names, rewards, strict=True):
            function = find_function(reward.name, builtin_rewards.BUILT_IN, "reward")
            self._functions[name] = functools.partial(function, **reward.options)
            if function is builtin_rewards.math:
                builtin_rewards.math_verify()
            if function is builtin_rewards.regex:
                _check_pattern(reward.options.get("pattern", ""))
        # One loop for the whole run: an async client is tied to the loop that it first ran in.
        self._loop = asyncio.Runner()

    def check(self, offered: Sequence[str], origin: str) -> None:
        for name, function in self._functions.items():
            try:
                inspect.signature(function).bind(**accepted(function, dict.fromkeys(offered)))
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"the reward `{name}` cannot be called ({error}): it is given "
                    f"{', '.join(offered)}, by keyword, for {origin}"
                ) from error

    def call(
        self, name: str, columns: dict[str, list[Any]], state: SimpleNamespace, seed: int
    ) -> list[Score]:
        function, scores = self._functions[name], [Score() for _ in columns["completions"]]

        def log_extra(column: str, values: list[Any]) -> None:
            for score, value in zip(scores, values, strict=True):
                score.extra[column] = value

        def log_metric(metric: str, value: float) -> None:
            for score in scores:
                score.parts[f"{name}/{metric}"] = float(value)

        seed_hooks(seed)
        others = {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
        result = function(**accepted(function, columns | others))
        if inspect.iscoroutine(result):
            result = self._loop.run(result)
        for score, value in zip(scores, _as_numbers(result, name, len(scores)), strict=True):
            score.parts[name] = value
        return scores


def _check_pattern(pattern: Any) -> None:
    try:
        re.compile(pattern)
    except (re.error, TypeError) as error:
        raise UserError(
            f"the reward `regex` cannot use the pattern {pattern!r}: {error}"
        ) from error


def _as_numbers(result: Any, name: str, count: int) -> list[float]:
    try:
        numbers = [np.nan if score is None else float(score) for score in result]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count:
        raise UserError(
            f"the reward `{name}` must return a number or None for each of its {count} "
            f"completions, and returned {result!r:.80}"
        )
    return numbers
