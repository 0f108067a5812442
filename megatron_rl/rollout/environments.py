"""Multi-turn episodes: the protocol that users implement, and the process that hosts it."""

import asyncio
import copy
import functools
import inspect
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from megatron_rl.config import Hook
from megatron_rl.runtime.errors import RunError, UserError
from megatron_rl.runtime.hooks import accepted, find_function, seed_hooks
from megatron_rl.runtime.worker import CallFailed, Worker

Text = str | list[dict[str, Any]]
"""A string, or chat messages."""

THREADS = 64


class Environment(Protocol):
    """One instance serves one episode. Either method may be `async`."""

    def reset(self, prompt: Text, **columns: Any) -> Text:
        """Take a row of the data, and return the first prompt."""

    def step(self, response: str) -> tuple[Text | None, float | None, bool]:
        """Return what the model sees next, the turn's reward, and whether the episode is over."""


class Reply(NamedTuple):
    observation: Any = None
    reward: float | None = None
    done: bool = False
    error: str | None = None
    """The traceback, if the call raised."""


class Environments:
    """A step's episodes. Their calls of one turn run at once, under one time limit."""

    def __init__(self, hook: Hook, timeout: float) -> None:
        self._timeout = timeout
        self._worker = Worker(f"the environment `{hook.name}`", functools.partial(_Host, hook))

    def check(self, columns: Sequence[str], origin: str) -> None:
        self._worker.call(_Host.check, columns, origin)

    def reset(self, rows: Sequence[dict[str, Any]], seed: int) -> list[Reply]:
        return self._call(_Host.reset, rows, seed)

    def step(self, responses: dict[int, str]) -> list[Reply]:
        """`responses` is by the episode's index in `reset`."""
        return self._call(_Host.step, responses)

    def close(self) -> None:
        self._worker.close()

    def _call(self, method: Callable[..., list[Reply]], *arguments: Any) -> list[Reply]:
        try:
            return self._worker.call(method, *arguments, timeout=self._timeout)
        except CallFailed as failure:
            raise RunError(
                f"every running episode is lost (rollout.hook_timeout is the limit): {failure}"
            ) from None


class _Host:
    """Lives in the worker."""

    def __init__(self, hook: Hook) -> None:
        self._class = find_function(hook.name, {}, "environment")
        self._hook, self._loop = hook, asyncio.Runner()
        self._loop.get_loop().set_default_executor(ThreadPoolExecutor(THREADS))
        self._episodes: dict[int, Any] = {}

    def check(self, columns: Sequence[str], origin: str) -> None:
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

    def reset(self, rows: Sequence[dict[str, Any]], seed: int) -> list[Reply]:
        seed_hooks(seed)
        self._episodes.clear()

        async def start(index: int) -> Reply:
            episode = self._episodes[index] = self._class(**self._hook.options)
            row = copy.deepcopy(rows[index])  # a group's episodes must not share a board
            return Reply(await _invoke(episode.reset, **accepted(episode.reset, row)))

        return self._run_all([start(index) for index in range(len(rows))])

    def step(self, responses: dict[int, str]) -> list[Reply]:
        async def advance(index: int) -> Reply:
            observation, reward, done = await _invoke(self._episodes[index].step, responses[index])
            return Reply(observation, None if reward is None else float(reward), bool(done))

        return self._run_all([advance(index) for index in responses])

    def _run_all(self, calls: Sequence[Awaitable[Reply]]) -> list[Reply]:
        async def guarded(call: Awaitable[Reply]) -> Reply:
            try:
                return await call
            except Exception:
                return Reply(done=True, error=traceback.format_exc().rstrip())

        async def together() -> list[Reply]:
            return await asyncio.gather(*map(guarded, calls))

        return self._loop.run(together())


async def _invoke(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if inspect.iscoroutinefunction(method):
        return await method(*arguments, **keywords)
    return await asyncio.to_thread(method, *arguments, **keywords)
