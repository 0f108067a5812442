"""Environments in their own process: an instance for each open episode."""

import asyncio
import contextvars
import functools
import inspect
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, NamedTuple

from megatron_rl.config import Hook
from megatron_rl.data.sample import Text
from megatron_rl.runtime.errors import CallFailed, UserError
from megatron_rl.runtime.hooks import accepted, find_function, no_exit
from megatron_rl.runtime.randomness import draw_by_context, seed_this_context


class Reply(NamedTuple):
    """What `step` returned."""

    observation: Any
    reward: float | None
    done: bool


class EnvironmentHost:
    """Lives in the worker. Plain methods get a thread each, so that a slow one holds nobody up."""

    def __init__(self, hook: Hook, most_episodes: int) -> None:
        draw_by_context()
        self._hook, self._class = hook, find_function(hook.name, {}, "environment")
        # An episode whose call is stuck needs a second thread to be closed.
        self._threads = ThreadPoolExecutor(2 * most_episodes)
        self._instances: dict[int, Any] = {}
        self._calls: dict[int, asyncio.Task[Any] | None] = {}
        self._places: dict[int, Any] = {}
        """Where each episode's last call runs: a coroutine, or a thread's id."""

    async def check(self, columns: Sequence[str], origin: str) -> None:
        try:
            inspect.signature(self._class).bind(**self._hook.options)
            reset, step = (getattr(self._class, name) for name in ("reset", "step"))
            inspect.signature(reset).bind(
                None, **accepted(reset, dict.fromkeys(["prompt", *columns]))
            )
            inspect.signature(step).bind(None, "")
        except (AttributeError, TypeError) as error:
            raise UserError(
                f"the environment `{self._hook.name}` must be a class with "
                f"reset(prompt, **columns) and step(response), for {origin}: {error}"
            ) from error

    async def reset(self, number: int, row: dict[str, Any], seed: int) -> Text:
        self._calls[number] = asyncio.current_task()
        seed_this_context(seed)
        with no_exit():
            instance = self._instances[number] = self._class(**self._hook.options)
        return await self._invoke(
            number, functools.partial(instance.reset, **accepted(instance.reset, row))
        )

    async def step(self, number: int, response: str, seed: int) -> Reply:
        self._calls[number] = asyncio.current_task()
        seed_this_context(seed)
        result = await self._invoke(
            number, functools.partial(self._instances[number].step, response)
        )
        if not isinstance(result, Sequence) or isinstance(result, str) or len(result) != 3:
            raise CallFailed(f"step must return (observation, reward, done), not {result!r:.80}")
        observation, reward, done = result
        if reward is not None and not math.isfinite(float(reward)):
            raise CallFailed(f"step returned the reward {reward}")
        return Reply(observation, None if reward is None else float(reward), bool(done))

    async def close(self, number: int) -> None:
        if call := self._calls.pop(number, None):
            call.cancel()
        try:
            if close := getattr(self._instances.pop(number, None), "close", None):
                await self._invoke(number, close)
        finally:
            self._places.pop(number, None)

    async def stack_of(self, number: int) -> str:
        """Where an episode's call is stuck."""
        place = self._places.get(number)
        if isinstance(place, int):
            frames = list(traceback.walk_stack(sys._current_frames()[place]))[::-1]
        else:
            frames = [(frame, frame.f_lineno) for frame in _awaiting_frames(place)]
        lines = traceback.StackSummary.extract(frames[-6:]).format()
        return "".join(["it was at (most recent call last):\n", *lines]) if lines else ""

    async def _invoke(self, number: int, method: Callable[[], Any]) -> Any:
        def on_thread() -> Any:
            self._places[number] = threading.get_ident()
            with no_exit():
                return method()

        if inspect.iscoroutinefunction(method):
            result = method()
        else:
            loop, context = asyncio.get_running_loop(), contextvars.copy_context()
            result = await loop.run_in_executor(self._threads, context.run, on_thread)
        if not inspect.isawaitable(result):
            return result
        self._places[number] = result
        with no_exit():
            return await result


def _awaiting_frames(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
