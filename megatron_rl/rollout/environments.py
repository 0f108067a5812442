"""Multi-turn environments: the protocol that users implement, and the processes that host them."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from megatron_rl.config import Hook
from megatron_rl.data.sample import Text
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.hooks import accepted, find_function, seed_hooks
from megatron_rl.runtime.worker import CallFailed, CallTimedOut, Worker

log = logging.getLogger(__name__)


class Environment(Protocol):
    """One instance serves one episode. Any method may be `async`.

    It may also have `close()`, which is called however the episode ends.
    """

    def reset(self, prompt: Text, **columns: Any) -> Text:
        """Take a row of the data, and return the first prompt."""

    def step(self, response: str) -> tuple[Text | None, float | None, bool]:
        """Return what the model sees next, the turn's reward, and whether the episode is over."""


class Reply(NamedTuple):
    """What `step` returned."""

    observation: Any
    reward: float | None
    done: bool


class Environments:
    """All episodes share one process, until a call gets stuck in it.

    New episodes then get a new process, and the old one is ended after its last episode.
    """

    def __init__(self, hook: Hook, timeout: float, most_episodes: int) -> None:
        self._hook, self._timeout, self._most_episodes = hook, timeout, most_episodes
        self._episodes: Counter[Worker] = Counter()
        self._stuck: set[Worker] = set()
        self._numbers = itertools.count()
        self._worker = self._start()

    def check(self, columns: Sequence[str], origin: str) -> None:
        """Find a wrong signature or a missing column before any model loads."""
        self._worker.call(_Host.check, columns, origin)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator["HostedEnvironment"]:
        """An instance for one episode."""
        if not self._is_sound(self._worker):
            self._worker = self._start()
        worker = self._worker
        self._episodes[worker] += 1
        ask = functools.partial(self._ask, worker, next(self._numbers))
        try:
            yield HostedEnvironment(ask)
        finally:
            try:
                await ask(_Host.close)
            except CallFailed as failure:
                if worker.alive:
                    log.warning(f"the environment's close failed: {str(failure).splitlines()[-1]}")
            finally:
                self._episodes[worker] -= 1
                if not self._episodes[worker] and not self._is_sound(worker):
                    worker.close()
                    del self._episodes[worker]
                    self._stuck.discard(worker)

    def close(self) -> None:
        for worker in {self._worker, *self._episodes}:
            worker.close()

    def _is_sound(self, worker: Worker) -> bool:
        return worker.alive and worker not in self._stuck

    def _start(self) -> Worker:
        build = functools.partial(_Host, self._hook, self._most_episodes)
        return Worker(f"the environment `{self._hook.name}`", build, only_async=True)

    async def _ask(self, worker: Worker, number: int, method: Any, *arguments: Any) -> Any:
        try:
            return await worker.ask(method, number, *arguments, timeout=self._timeout)
        except (CallTimedOut, asyncio.CancelledError):
            self._stuck.add(worker)
            raise


class HostedEnvironment:
    """One episode's instance. A call that raises, dies or times out gives `CallFailed`."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    async def reset(self, row: dict[str, Any], seed: int) -> Text:
        return await self._ask(_Host.reset, row, seed)

    async def step(self, response: str, seed: int) -> Reply:
        return await self._ask(_Host.step, response, seed)


class _Host:
    """Lives in the worker. Plain methods get a thread each, so that a slow one holds nobody up."""

    def __init__(self, hook: Hook, most_episodes: int) -> None:
        self._hook, self._class = hook, find_function(hook.name, {}, "environment")
        # An episode whose call is stuck needs a second thread to be closed.
        self._threads = ThreadPoolExecutor(2 * most_episodes)
        self._instances: dict[int, Any] = {}
        self._calls: dict[int, asyncio.Task[Any] | None] = {}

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
        seed_hooks(seed)
        instance = self._instances[number] = self._class(**self._hook.options)
        return await self._invoke(instance.reset, seed + 1, **accepted(instance.reset, row))

    async def step(self, number: int, response: str, seed: int) -> Reply:
        self._calls[number] = asyncio.current_task()
        observation, reward, done = await self._invoke(self._instances[number].step, seed, response)
        return Reply(observation, None if reward is None else float(reward), bool(done))

    async def close(self, number: int) -> None:
        if call := self._calls.pop(number, None):
            call.cancel()
        if close := getattr(self._instances.pop(number, None), "close", None):
            await self._invoke(close, None)

    async def _invoke(
        self, method: Callable[..., Any], seed: int | None, /, *arguments: Any, **keywords: Any
    ) -> Any:
        def seeded() -> Any:
            if seed is not None:
                seed_hooks(seed)
            return method(*arguments, **keywords)

        if inspect.iscoroutinefunction(method):
            return await seeded()
        return await asyncio.get_running_loop().run_in_executor(self._threads, seeded)
