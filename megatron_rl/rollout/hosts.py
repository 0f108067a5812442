"""The processes in which environments and agents run, and how a stuck one is replaced."""

import asyncio
import contextlib
import functools
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from megatron_rl.config import Hook, RolloutConfig
from megatron_rl.rollout.episode_host import EpisodeHost
from megatron_rl.runtime.errors import CallFailed, CallTimedOut, ProcessLost
from megatron_rl.runtime.worker import Worker

log = logging.getLogger(__name__)

# How many episodes may have a process to themselves at once.
MOST_ALONE = 16
# A process that has let a call time out, and takes this long over a question, is stuck as a whole.
SECONDS_TO_ANSWER = 10


class Hosts:
    """All episodes share one process, until it is retired.

    New episodes then get a new process. The old one is ended after its last episode, with all
    the threads and processes that it has started.
    """

    def __init__(self, host: type[EpisodeHost], hook: Hook, config: RolloutConfig) -> None:
        self.name, self._host, self._timeout = f"the {host.kind}", host, config.hook_timeout
        build = functools.partial(host, hook, config.max_concurrent_episodes)
        self._start = functools.partial(
            Worker, f"{self.name} `{hook.name}`", build, only_async=True
        )
        self._episodes: Counter[Worker] = Counter()
        self._retires_at: dict[Worker, float] = {}
        self._numbers, self._alone = itertools.count(), asyncio.Semaphore(MOST_ALONE)
        self._shared = self._start()

    def parameters(self) -> list[str]:
        """Return the names under which the agent, or the environment's `reset`, takes columns."""
        return self._shared.call(self._host.parameters, timeout=self._timeout)

    def check(self, columns: Sequence[str], origin: str) -> None:
        """Find a wrong signature or a missing column before any model loads."""
        self._shared.call(self._host.check, columns, origin, timeout=self._timeout)

    @contextlib.asynccontextmanager
    async def open(self, alone: bool) -> AsyncIterator["Hosted"]:
        """A place for one episode. `alone`, it cannot lose its process to another's fault."""
        async with self._alone if alone else contextlib.nullcontext():
            worker = self._start() if alone else self._sound_shared()
            retire = functools.partial(self._retire, worker)
            hosted = Hosted(worker, next(self._numbers), self._timeout, retire, alone)
            self._episodes[worker] += 1
            try:
                yield hosted
            finally:
                try:
                    await hosted.ask(self._host.close)
                except CallFailed as failure:
                    if worker.alive:
                        log.warning(f"{self.name}'s close failed:\n{failure}")
                finally:
                    self._leave(worker)

    def close(self) -> None:
        for worker in {self._shared, *self._episodes}:
            worker.close()

    def _sound_shared(self) -> Worker:
        if not self._shared.alive or self._retires_at.get(self._shared, math.inf) <= time.time():
            self._shared = self._start()
        return self._shared

    def _retire(self, worker: Worker, within: float) -> None:
        self._retires_at[worker] = min(self._retires_at.get(worker, math.inf), time.time() + within)

    def _leave(self, worker: Worker) -> None:
        self._episodes[worker] -= 1
        if not self._episodes[worker]:
            del self._episodes[worker]
            if self._retires_at.pop(worker, None) is not None or worker is not self._shared:
                worker.close()


class Hosted:
    """One episode's place in a process. A call that fails in any way raises `CallFailed`."""

    def __init__(
        self,
        worker: Worker,
        number: int,
        timeout: float,
        retire: Callable[[float], None],
        alone: bool,
    ) -> None:
        self._worker, self._number, self._timeout, self._alone = worker, number, timeout, alone
        self.retire_within = retire
        """After that many seconds, or once it is idle, the process takes no new episode."""

    async def ask(
        self, method: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> Any:
        """Call a method of the host for this episode. The limit is a hook's, unless given."""
        worker, timeout = self._worker, timeout or self._timeout
        try:
            return await worker.ask(method, self._number, *arguments, timeout=timeout)
        except asyncio.CancelledError:
            self.retire_within(0)
            raise
        except CallTimedOut as timed_out:
            self.retire_within(0)
            limit = min(timeout, SECONDS_TO_ANSWER)
            try:
                stack = await worker.ask(EpisodeHost.stack_of, self._number, timeout=limit)
            except CallTimedOut:
                # In a shared process, any of the episodes may be to blame.
                failure = CallTimedOut if self._alone else ProcessLost
                reason = f"blocked its process, and was ended after {timeout:g} s"
                raise failure(worker.end_stuck(reason)) from None
            raise CallTimedOut(f"{stack}{timed_out}") from None
