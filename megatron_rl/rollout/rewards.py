"""Scoring a step's responses, and what is done when a reward function fails."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from megatron_rl.config import Reward
from megatron_rl.rollout.reward_functions import OWN_ARGUMENTS, RewardFunctions, Score
from megatron_rl.runtime.errors import CallFailed, CallTimedOut, UserError
from megatron_rl.runtime.hooks import Failures, metric_names
from megatron_rl.runtime.worker import LEAST_SECONDS_TO_START, Worker
from megatron_rl.sources.prompt_rows import PromptRows

log = logging.getLogger(__name__)

# A function that times out on this many single responses, before it has scored one, is stuck.
TIME_OUTS_TO_GIVE_UP = 3

Call = Callable[[Sequence[int]], Awaitable[None]]
"""One function's call on some of a step's responses."""


class Rewards:
    """Each function gets a whole step's responses in one call, and steps take turns."""

    def __init__(self, rewards: Sequence[Reward], timeout: float) -> None:
        names = metric_names([reward.name for reward in rewards])
        self._weights = {name: reward.weight for name, reward in zip(names, rewards, strict=True)}
        self._timeout = timeout
        self._failures = {name: Failures(f"the reward `{name}`", "response") for name in names}
        self._start = functools.partial(
            Worker, "the reward function", functools.partial(RewardFunctions, names, rewards)
        )
        self._worker, self._turn = self._start(), asyncio.Lock()

    def check(self, rows: PromptRows, origin: str) -> None:
        """Find a wrong signature, a missing column or unusable answers before any model loads."""
        if clashes := set(rows.columns) & set(OWN_ARGUMENTS):
            raise UserError(
                f"{origin}: rename the column `{clashes.pop()}`, which we pass to rewards ourselves"
            )
        arguments = list(rows.columns), rows.gold, origin
        timeout = max(self._timeout, LEAST_SECONDS_TO_START)
        self._worker.call(RewardFunctions.check, *arguments, timeout=timeout)

    async def score(
        self, columns: dict[str, list[Any]], state: SimpleNamespace, seed: int, held_out: bool
    ) -> list[Score]:
        scores = [Score() for _ in columns["completions"]]
        for name in self._weights:
            call = functools.partial(self._call, name, columns, state, seed, scores)
            async with self._turn:  # so that waiting for another step does not count as time
                errors = await _score_all(name, call, scores)
            prompts = len(set(map(str, columns["prompts"])))
            self._failures[name].note(errors, len(scores), prompts, held_out)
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
            given = await self._worker.ask(RewardFunctions.call, *arguments, timeout=self._timeout)
        except CallTimedOut:
            reason = f"`{name}` was ended after {self._timeout:g} s"
            raise CallTimedOut(self._worker.end_stuck(reason)) from None
        for row, own in zip(rows, given, strict=True):
            scores[row].parts |= own.parts
            scores[row].extra |= own.extra
            scores[row].not_finite |= own.not_finite
        if count := sum(own.not_finite for own in given):
            log.warning(
                f"the reward `{name}` gave NaN or infinity to {count} of {len(rows)} responses. "
                "NaN counts as None, and infinity leaves the response unscored"
            )


async def _score_all(name: str, call: Call, scores: list[Score]) -> list[str]:
    """Returns an error for each response that stays unscored."""
    remedies = (
        "is called again with all of them",
        "is now called for one at a time, which changes scores that depend on the batch",
    )
    shown = ""
    for remedy in remedies:
        try:
            await call(range(len(scores)))
            return []
        except CallFailed as failure:
            cause = ". The error is the same" if str(failure) == shown else f":\n{failure}"
            shown = str(failure)
            log.warning(
                f"the reward `{name}` failed on a call with {len(scores)} responses, "
                f"and {remedy}{cause}"
            )
        for score in scores:
            score.retried = True
    return await _score_one_by_one(call, scores)


async def _score_one_by_one(call: Call, scores: list[Score]) -> list[str]:
    """So that one bad response costs only itself."""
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
