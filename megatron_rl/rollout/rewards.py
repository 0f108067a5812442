"""Reward functions, called as TRL calls them."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from megatron_rl.config import Reward
from megatron_rl.errors import UserError
from megatron_rl.rollout.hooks import find_function, metric_names

OWN_ARGUMENTS = ("prompts", "completions", "completion_ids")


def exact_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """1 if the response is the `answer` column, apart from white space around it."""
    texts = (text if isinstance(text, str) else text[-1]["content"] for text in completions)
    return [
        float(text.strip() == str(right).strip()) for text, right in zip(texts, answer, strict=True)
    ]


BUILT_IN: dict[str, Callable[..., Any]] = {"exact_match": exact_match}


class Rewards:
    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._weights = np.array([reward.weight for reward in rewards])
        self._functions = {
            name: functools.partial(
                find_function(reward.name, BUILT_IN, "reward"), **reward.options
            )
            for name, reward in zip(metric_names([r.name for r in rewards]), rewards, strict=True)
        }
        # One loop for the whole run: an async client is tied to the loop that it first ran in.
        self._loop = asyncio.Runner()

    def check(self, columns: Collection[str], origin: str) -> None:
        """Find a wrong signature or a missing column before any model loads."""
        if clashes := set(columns) & set(OWN_ARGUMENTS):
            raise UserError(
                f"{origin}: rename the column `{clashes.pop()}`, which we pass to rewards ourselves"
            )
        offered = dict.fromkeys([*OWN_ARGUMENTS, *columns])
        for name, function in self._functions.items():
            try:
                inspect.signature(function).bind(**_accepted(function, offered))
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"the reward `{name}` cannot be called ({error}): it is given "
                    f"{', '.join(offered)}, by keyword, for {origin}"
                ) from error

    def score(self, arguments: dict[str, list[Any]]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The weighted sums, and each function's own scores. NaN stands for None."""
        count = len(arguments["completions"])
        scores = {}
        for name, function in self._functions.items():
            result = function(**_accepted(function, arguments))
            if inspect.iscoroutine(result):
                result = self._loop.run(result)
            scores[name] = _as_scores(result, name, count)
        table = np.stack(list(scores.values()), axis=1)
        total = np.nansum(table * self._weights, axis=1)
        return np.where(np.isnan(table).all(axis=1), np.nan, total), scores


def _accepted(function: functools.partial[Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function.func).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {
        name: value
        for name, value in arguments.items()
        if (takes_all or name in parameters) and name not in function.keywords
    }


def _as_scores(result: Any, name: str, count: int) -> np.ndarray:
    try:
        scores = np.array([np.nan if score is None else float(score) for score in result])
    except (TypeError, ValueError):
        scores = None
    if scores is None or len(scores) != count:
        raise UserError(
            f"the reward `{name}` must return a number or None for each of its {count} "
            f"completions, and returned {result!r:.80}"
        )
    return scores
