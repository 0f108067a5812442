"""Spread the episodes of an agent or an environment over worker processes, and replace bad ones."""

import asyncio
import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_rl.config import Hook, RolloutConfig
from megatron_rl.rollout.episode_host import EpisodeHost
from megatron_rl.runtime.errors import CallFailed, CallTimedOut, ProcessLost
from megatron_rl.runtime.worker import Worker

log = logging.getLogger(__name__)

# Another process is started when every process has this many open episodes, until there are
# `MAX_SHARED_PROCESSES`. Together, the two numbers bound how many episodes one crash can disturb.
EPISODES_PER_PROCESS = 16
MAX_SHARED_PROCESSES = 16
# At most this many replayed episodes run at once, each in a process that it does not share.
MAX_ISOLATED_PROCESSES = 16
# After a call has timed out, its process must report the call's stack within this time. If it
# does not, something is blocking the whole process.
SECONDS_TO_REPORT_STACK = 10


@dataclass(eq=False)
class _Process:
    """A worker that hosts episodes."""

    worker: Worker
    is_isolated: bool
    """An isolated process hosts a single episode, and ends with it."""
    open_episodes: int = 0
    retirement_time: float = math.inf
    """From this `time.monotonic()` on, the process gets no new episodes."""

    def takes_episodes(self) -> bool:
        return (
            self.worker.alive and not self.is_isolated and time.monotonic() < self.retirement_time
        )


class EpisodeProcesses:
    """The pool of worker processes in which a user's agent or environment runs.

    The pool starts with one process and grows with the number of open episodes. A process in which
    a call has hung or an agent has crashed is retired: it soon gets no new episodes, and after its
    last one it is killed with all the threads and processes that it has started.

    Args:
        host_class: The class that calls the user's code inside each process.
        hook: The config entry that names the user's code.
        config: The `rollout` section of the config.
    """

    def __init__(self, host_class: type[EpisodeHost], hook: Hook, config: RolloutConfig) -> None:
        self.name = f"the {host_class.kind}"
        self._host_class = host_class
        self._timeout = config.hook_timeout
        self._worker_name = f"{self.name} `{hook.name}`"
        self._build_host = functools.partial(
            host_class, hook.spec(host_class.kind), config.max_concurrent_episodes
        )
        self._episode_ids = itertools.count()
        self._isolated_slots = asyncio.Semaphore(MAX_ISOLATED_PROCESSES)
        self._processes: list[_Process] = []
        self._start_process(is_isolated=False)

    def parameters(self) -> list[str]:
        """Return the parameter names of the agent, or of the environment's `reset`."""
        worker = self._least_busy_process().worker
        return worker.call(self._host_class.parameters, timeout=self._timeout)

    def check(self, columns: Sequence[str], origin: str) -> None:
        """Raise a `UserError` if the user's code cannot be called for a data set.

        Args:
            columns: The data set's columns, other than the prompt.
            origin: Names the data set in the error message.
        """
        worker = self._least_busy_process().worker
        worker.call(self._host_class.check, columns, origin, timeout=self._timeout)

    @contextlib.asynccontextmanager
    async def open_episode(self, isolated: bool) -> AsyncIterator["RemoteEpisode"]:
        """Place one episode in a process, and close the episode when the block ends.

        Args:
            isolated: Start a new process for this episode alone, so that no other episode can
                crash or block it.
        """
        async with self._isolated_slots if isolated else contextlib.nullcontext():
            process = (
                self._start_process(is_isolated=True) if isolated else self._least_busy_process()
            )
            episode = RemoteEpisode(process, next(self._episode_ids), self._timeout)
            process.open_episodes += 1
            try:
                # Waiting here keeps a new process's imports out of the episode's time limit.
                await process.worker.wait_for_start(self._timeout)
                try:
                    yield episode
                finally:
                    await self._close_episode(episode, process)
            finally:
                self._release(process)

    def close(self) -> None:
        """Kill all of the pool's processes."""
        for process in list(self._processes):
            process.worker.close()

    def _start_process(self, is_isolated: bool) -> _Process:
        process = _Process(
            Worker(self._worker_name, self._build_host, only_async=True), is_isolated
        )
        self._processes.append(process)
        return process

    def _least_busy_process(self) -> _Process:
        """Return the shared process with the fewest episodes, or a new one if all are full."""
        shared = [process for process in self._processes if process.takes_episodes()]
        if shared:
            least_busy = min(shared, key=lambda process: process.open_episodes)
            has_room = least_busy.open_episodes < EPISODES_PER_PROCESS
            if has_room or len(shared) >= MAX_SHARED_PROCESSES:
                return least_busy
        return self._start_process(is_isolated=False)

    async def _close_episode(self, episode: "RemoteEpisode", process: _Process) -> None:
        try:
            await episode.ask(self._host_class.close)
        except CallFailed as failure:
            if process.worker.alive:
                log.warning(f"{self.name}'s close failed:\n{failure}")

    def _release(self, process: _Process) -> None:
        process.open_episodes -= 1
        is_reusable = process.takes_episodes() and process.retirement_time == math.inf
        if not process.open_episodes and not is_reusable:
            self._processes.remove(process)
            process.worker.close()


class RemoteEpisode:
    """A handle on one episode's agent or environment, which lives in a worker process.

    Args:
        process: The process that hosts the episode.
        episode_id: Identifies the episode within that process.
        timeout: The default limit on a call, in seconds.
    """

    def __init__(self, process: _Process, episode_id: int, timeout: float) -> None:
        self._process = process
        self._episode_id = episode_id
        self._timeout = timeout

    def retire_process_within(self, seconds: float) -> None:
        """Stop giving episodes to this episode's process after `seconds`, or once it is idle."""
        process = self._process
        process.retirement_time = min(process.retirement_time, time.monotonic() + seconds)

    async def ask(
        self, method: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> Any:
        """Run `method(host, episode_id, *arguments)` in the worker, and await the result.

        Args:
            method: An `async` method of the process's `EpisodeHost`.
            arguments: The method's other arguments.
            timeout: The limit in seconds. The default is `rollout.hook_timeout`.

        Raises:
            ProcessLost: If the process died, or was shared and had to be killed for being blocked.
            CallTimedOut: If this call ran out of time. The message shows where it was stuck.
            CallFailed: If the user's code raised.
        """
        timeout = timeout or self._timeout
        worker = self._process.worker
        try:
            return await worker.ask(method, self._episode_id, *arguments, timeout=timeout)
        except asyncio.CancelledError:
            self.retire_process_within(0)  # The call may run on, and only a kill can stop it.
            raise
        except CallTimedOut as timed_out:
            self.retire_process_within(0)
            raise await self._explain_timeout(timed_out, timeout) from None

    async def _explain_timeout(self, timed_out: CallTimedOut, timeout: float) -> CallFailed:
        """Return the error for a call that timed out, and kill the process if it is blocked."""
        worker = self._process.worker
        limit = min(timeout, SECONDS_TO_REPORT_STACK)
        try:
            stack = await worker.ask(EpisodeHost.stack_of, self._episode_id, timeout=limit)
        except CallTimedOut:
            message = worker.end_stuck(f"blocked its process, and was ended after {timeout:g} s")
            # In a shared process another episode may be to blame, so this one gets a replay.
            return CallTimedOut(message) if self._process.is_isolated else ProcessLost(message)
        return CallTimedOut(f"{stack}{timed_out}")
