"""Multi-turn environments: the protocol that users implement, and the processes that host them."""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol

from megatron_rl.config import Hook
from megatron_rl.data.sample import Text
from megatron_rl.rollout.environment_host import EnvironmentHost, Reply
from megatron_rl.runtime.errors import CallFailed, CallTimedOut, ProcessLost
from megatron_rl.runtime.worker import Worker

log = logging.getLogger(__name__)

# How many episodes may have a process to themselves at once.
MOST_ALONE = 16
# A process that has let a call time out, and takes this long over a question, is stuck as a whole.
SECONDS_TO_ANSWER = 10


class Environment(Protocol):
    """One instance serves one episode. Any method may be `async`.

    It may also have `close()`, which is called however the episode ends.
    """

    def reset(self, prompt: Text, **columns: Any) -> Text:
        """Take a row of the data, and return the first prompt."""

    def step(self, response: str) -> tuple[Text | None, float | None, bool]:
        """Return what the model sees next, the turn's reward, and whether the episode is over."""


class Environments:
    """All episodes share one process, until a call gets stuck in it.

    New episodes then get a new process, and the old one is ended after its last episode.
    """

    def __init__(self, hook: Hook, timeout: float, most_episodes: int) -> None:
        self._hook, self._timeout, self._most_episodes = hook, timeout, most_episodes
        self._episodes: Counter[Worker] = Counter()
        self._retired: set[Worker] = set()
        self._numbers, self._alone = itertools.count(), asyncio.Semaphore(MOST_ALONE)
        self._worker = self._start()

    def check(self, columns: Sequence[str], origin: str) -> None:
        """Find a wrong signature or a missing column before any model loads."""
        self._worker.call(EnvironmentHost.check, columns, origin, timeout=self._timeout)

    @contextlib.asynccontextmanager
    async def open(self, alone: bool) -> AsyncIterator["HostedEnvironment"]:
        """An instance for one episode. `alone`, it cannot lose its process to another's fault."""
        if alone:
            async with self._alone:
                self._retired.add(worker := self._start())
                async with self._open_in(worker) as environment:
                    yield environment
            return
        if not self._is_sound(self._worker):
            self._worker = self._start()
        async with self._open_in(self._worker) as environment:
            yield environment

    @contextlib.asynccontextmanager
    async def _open_in(self, worker: Worker) -> AsyncIterator["HostedEnvironment"]:
        self._episodes[worker] += 1
        ask = functools.partial(self._ask, worker, next(self._numbers))
        try:
            yield HostedEnvironment(ask)
        finally:
            try:
                await ask(EnvironmentHost.close)
            except CallFailed as failure:
                if worker.alive:
                    log.warning(f"the environment's close failed:\n{failure}")
            finally:
                self._episodes[worker] -= 1
                if not self._episodes[worker] and not self._is_sound(worker):
                    worker.close()
                    del self._episodes[worker]
                    self._retired.discard(worker)

    def close(self) -> None:
        for worker in {self._worker, *self._episodes}:
            worker.close()

    def _is_sound(self, worker: Worker) -> bool:
        return worker.alive and worker not in self._retired

    def _start(self) -> Worker:
        build = functools.partial(EnvironmentHost, self._hook, self._most_episodes)
        return Worker(f"the environment `{self._hook.name}`", build, only_async=True)

    async def _ask(self, worker: Worker, number: int, method: Any, *arguments: Any) -> Any:
        try:
            return await worker.ask(method, number, *arguments, timeout=self._timeout)
        except asyncio.CancelledError:
            self._retired.add(worker)
            raise
        except CallTimedOut as timed_out:
            self._retired.add(worker)
            limit = min(self._timeout, SECONDS_TO_ANSWER)
            try:
                stack = await worker.ask(EnvironmentHost.stack_of, number, timeout=limit)
            except CallTimedOut:
                reason = f"blocked its process, and was ended after {self._timeout:g} s"
                raise ProcessLost(worker.end_stuck(reason)) from None
            raise CallTimedOut(f"{stack}{timed_out}") from None


class HostedEnvironment:
    """One episode's instance. A call that raises, dies or times out gives `CallFailed`."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    async def reset(self, row: dict[str, Any], seed: int) -> Text:
        return await self._ask(EnvironmentHost.reset, row, seed)

    async def step(self, response: str, seed: int) -> Reply:
        return await self._ask(EnvironmentHost.step, response, seed)
