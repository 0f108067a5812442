"""Reward functions in their own process: checked against the data, and called as TRL does."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import logging
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np

from megatron_rl.config import Reward
from megatron_rl.rollout import builtin_rewards
from megatron_rl.rollout.grading.comparison import can_compare_by_value
from megatron_rl.rollout.grading.formulas import math_verify
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.hooks import accepted, no_exit
from megatron_rl.runtime.randomness import seed_hooks
from megatron_rl.sources.prompt_rows import GoldAnswers

log = logging.getLogger(__name__)

SECONDS_TO_TRY_ANSWERS = 5
# Below this depth a logged value becomes text, which also ends one that contains itself.
DEEPEST_LOGGED_VALUE = 8
OWN_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
)
# Also ours, unless the data has a column of that name.
TRANSCRIPTS = "transcripts"
# Only the built-in rewards get this column. Its key cannot be taken for a column of the data.
BOUNDARIES = "megatron_rl.boundaries"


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
    retried: bool = False
    """A function was given it more than once."""
    not_finite: bool = False
    """A function gave it NaN or infinity."""


class RewardFunctions:
    """Lives in the worker."""

    def __init__(self, names: Sequence[str], rewards: Sequence[Reward]) -> None:
        self._functions = dict(zip(names, map(_resolve, rewards), strict=True))
        # One loop for the whole run: an async client is tied to the loop that it first ran in.
        self._loop = asyncio.Runner()

    def check(self, columns: Sequence[str], gold: Mapping[str, GoldAnswers], origin: str) -> None:
        offered = list(dict.fromkeys([*OWN_ARGUMENTS, TRANSCRIPTS, *columns]))
        for name, function in self._functions.items():
            try:
                signature = inspect.signature(function)
                given = signature.bind(**accepted(function, dict.fromkeys(offered))).arguments
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"the reward `{name}` cannot be called ({error}): beside its prompts, {origin} "
                    f"has {', '.join(f'`{each}`' for each in columns) or 'no column'}. A reward "
                    f"may name those columns, and {', '.join([*OWN_ARGUMENTS, TRANSCRIPTS])}"
                ) from error
            if function.func in builtin_rewards.BUILT_IN.values():
                _check_built_in(name, function, gold.get("answer"), origin)
            else:
                for column in gold.keys() & given.keys():
                    _warn_of_empty(gold[column], f"`{column}`, which the reward `{name}` reads")

    def call(
        self, name: str, columns: dict[str, list[Any]], state: SimpleNamespace, seed: int
    ) -> list[Score]:
        function, scores = self._functions[name], [Score() for _ in columns["completions"]]
        logged: dict[str, list[float]] = defaultdict(list)

        def log_extra(column: str, values: list[Any]) -> None:
            for score, value in zip(scores, values, strict=True):
                score.extra[str(column)] = _as_plain_data(value)

        def log_metric(metric: str, value: float) -> None:
            logged[f"{name}/{metric}"].append(float(value))

        seed_hooks(seed)
        others = {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
        boundaries = columns.pop(BOUNDARIES, [])
        if function.func in builtin_rewards.BUILT_IN.values():
            columns["boundaries"] = boundaries
        with no_exit(), _telling_the_form_of(columns["completions"]):
            result = function(**accepted(function, columns | others))
            if inspect.isawaitable(result):
                result = self._loop.run(_awaited(result))
        means = {metric: fmean(values) for metric, values in logged.items()}
        for score, value in zip(scores, _as_numbers(result, name, len(scores)), strict=True):
            score.parts = means | {name: np.nan if value is None else value}
            score.not_finite = value is not None and not np.isfinite(value)
        return scores


def _as_plain_data(value: Any, depth: int = 0) -> Any:
    """Copy a value into built-in types and arrays, turning every other object into its text.

    The trainer's process may be unable to import a class of the reward's file, and must not run
    its code. The copy can also be saved as JSON.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return np.array(value)[()]
    if value is None or isinstance(value, bool):
        return value
    for number_type in (int, float):
        if isinstance(value, number_type):
            return number_type(value)
    if depth < DEEPEST_LOGGED_VALUE:
        if isinstance(value, Mapping):
            return {
                key if type(key) is int else str(key): _as_plain_data(item, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            items = [_as_plain_data(item, depth + 1) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        if hasattr(type(value), "tolist"):  # a tensor, or an array of objects
            return _as_plain_data(value.tolist(), depth + 1)
    return f"{value!s}"


@contextlib.contextmanager
def _telling_the_form_of(completions: Sequence[Any]) -> Iterator[None]:
    """For a function that was written for chats and gets strings, or the other way round."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        are_strings = [isinstance(each, str) for each in completions]
        if any(are_strings) and re.search("string indices|'str' object has no", str(error)):
            error.add_note(
                "For a prompt that is a string, the completion is a string too, and no list of "
                "messages. data.system_prompt turns such prompts into chats."
            )
        elif not all(are_strings) and re.search("'list' object has no|got 'list'", str(error)):
            error.add_note(
                "For a chat prompt, the completion is a list of messages, and its text is "
                'completion[0]["content"].'
            )
        raise


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _resolve(reward: Reward) -> functools.partial[Any]:
    function = reward.find(builtin_rewards.BUILT_IN, "reward")
    if not _is_factory(function, reward.options):
        return functools.partial(function, **reward.options)
    try:
        inspect.signature(function).bind(**reward.options)
    except TypeError as error:
        raise UserError(f"the reward `{reward.name}` cannot take its options: {error}") from error
    with no_exit():
        made = function(**reward.options)
    if not callable(made):
        raise UserError(
            f"the reward `{reward.name}` takes no `completions`, and returned no function "
            f"that does: {made!r:.80}"
        )
    return functools.partial(made)


def _is_factory(function: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    """A class, or a function that asks for nothing but options, as those in `trl.rewards` do."""
    if inspect.isclass(function):
        return True
    if accepted(function, dict.fromkeys([*OWN_ARGUMENTS, TRANSCRIPTS])):
        return False
    parameters = inspect.signature(function).parameters.values()
    return all(each.name in options or each.default is not each.empty for each in parameters)


def _check_built_in(
    name: str, function: functools.partial[Any], answers: GoldAnswers | None, origin: str
) -> None:
    if function.func is builtin_rewards.regex and not _has_group(function.keywords.get("pattern")):
        return
    if answers is None or not answers.kinds["plain"] + answers.kinds["nested"]:
        lack = "no such column" if answers is None else "only empty ones"
        raise UserError(
            f"the reward `{name}` compares with the column `answer`, and {origin} has {lack}"
            + ". To check a form alone, write the group as (?:...)"
            * (function.func is builtin_rewards.regex)
        )
    if answers.kinds["nested"]:
        raise UserError(
            f"{answers.first['nested']}: `answer` is a list or an object, as in "
            f"{answers.kinds['nested']} rows, and the reward `{name}` needs one string or number"
        )
    _warn_of_empty(answers, f"`answer`, so the reward `{name}` does not grade them")
    if function.func is builtin_rewards.math:
        math_verify()
        give_up = time.monotonic() + SECONDS_TO_TRY_ANSWERS
        in_time = itertools.takewhile(lambda _: time.monotonic() < give_up, answers.examples)
        tried = {answer: can_compare_by_value(answer) for answer in in_time}
        if odd := [answer for answer, is_readable in tried.items() if not is_readable]:
            log.warning(
                f"the reward `{name}` cannot read {len(odd)} of {len(tried)} answers "
                f"as mathematics, so only an exact string match will be rewarded "
                f"(first: {odd[0]!r:.80} in {answers.examples[odd[0]]})"
            )


def _warn_of_empty(answers: GoldAnswers, column_and_effect: str) -> None:
    if count := answers.kinds["empty"]:
        log.warning(
            f"{count} of {answers.kinds.total()} rows have an empty {column_and_effect} "
            f"(first: {answers.first['empty']})"
        )


def _has_group(pattern: Any) -> bool:
    try:
        return re.compile(pattern).groups > 0
    except (re.error, TypeError) as error:
        raise UserError(
            f"the reward `regex` cannot use the pattern {pattern!r}: {error}"
        ) from error


def _as_numbers(result: Any, name: str, count: int) -> list[float | None]:
    """A dictionary, a set or a string can be iterated too, and is still no list of scores."""
    try:
        scores = () if isinstance(result, Mapping | Set | str | bytes) else result
        numbers = [None if score is None else float(score) for score in scores]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count:
        raise UserError(
            f"the reward `{name}` must return a list with a number or None for each of its {count} "
            f"completions, and returned {result!r:.80}"
        )
    return numbers
