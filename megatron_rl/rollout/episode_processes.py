"""Spread the episodes that run users' code over worker processes, and replace bad processes."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from megatron_rl.config import Hook, RolloutConfig
from megatron_rl.config.hooks import index_of_variant
from megatron_rl.config.tools import Toolkit
from megatron_rl.rollout.episode_host import EpisodeHost, Host
from megatron_rl.runtime.activity import waiting
from megatron_rl.runtime.errors import CallFailed, CallTimedOut, ProcessLost
from megatron_rl.runtime.worker import Worker, startup_timeout
from megatron_rl.runtime.worker_members import build_members, on_member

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
# Before a process is killed, it gets this long to close the environments that it has kept.
SECONDS_TO_SHUT_DOWN = 30

Code = Hook | Toolkit


@dataclass(eq=False)
class _Process:
    """A worker that hosts episodes."""

    worker: Worker
    is_isolated: bool
    """An isolated process hosts a single episode, and ends with it."""
    open_episodes: int = 0
    retirement_time: float = math.inf
    """From this `time.monotonic()` on, the process gets no new episodes."""
    idle_instances: Counter[tuple[int, str | None]] = field(default_factory=Counter)
    """This counts the instances that earlier episodes left here, by variant and environment."""

    def takes_episodes(self) -> bool:
        return (
            self.worker.alive and not self.is_isolated and time.monotonic() < self.retirement_time
        )


class EpisodeProcesses:
    """The pool of worker processes in which a user's agent, environment or tools run.

    The pool starts with one process and grows with the number of open episodes. A process in which
    a call has hung or an agent has crashed is retired: it soon gets no new episodes, and after its
    last one it is killed with all the threads and processes that it has started.

    Args:
        host_class: The class that calls the user's code inside each process.
        variants: The config entries that name the user's code. Tasks may give it different
            options, and each process holds it once for each set of options.
        config: The `rollout` section of the config.
    """

    def __init__(
        self, host_class: type[Host], variants: Sequence[Code], config: RolloutConfig
    ) -> None:
        self.name = f"the {host_class.kind}"
        self.host_class = host_class
        self._timeout = config.hook_timeout
        self._worker_name = f"{self.name} `{variants[0].name}`"
        hosts = [_host_builder(host_class, code, config) for code in variants]
        self._variants = range(len(variants))
        self._build_hosts = functools.partial(build_members, hosts)
        self._episode_ids = itertools.count()
        self._isolated_slots = asyncio.Semaphore(MAX_ISOLATED_PROCESSES)
        self._processes: list[_Process] = []
        self._start_process(is_isolated=False)

    def call(self, variant: int, method: Callable[..., Any], *arguments: Any) -> Any:
        """Run a method of one variant's host outside any episode, and return its result."""
        worker = self._least_busy_process().worker
        # A host that limits its calls may construct environments, and import Transformers.
        timeout = 2 * startup_timeout(self._timeout) if self.host_class.uses_main_thread else None
        return worker.call(on_member(variant, method), *arguments, timeout=timeout or self._timeout)

    @contextlib.asynccontextmanager
    async def open_episode(
        self, variant: int, isolated: bool, environment: str | None = None
    ) -> AsyncIterator["RemoteEpisode"]:
        """Place one episode in a process, and close the episode when the block ends.

        Args:
            variant: The index of the episode's options among the pool's `variants`.
            isolated: Start a new process for this episode alone, so that no other episode can
                crash or block it.
            environment: The name of the episode's entry in `rollout.environment_factory`.
        """
        instance_key = (variant, environment)
        async with contextlib.AsyncExitStack() as slot:
            if isolated:
                await slot.enter_async_context(self._isolated_slots)
            process = self._start_process(True) if isolated else self._process_for(instance_key)
            handle = _WaitingEpisode if self.host_class.uses_main_thread else RemoteEpisode
            episode = handle(process, variant, next(self._episode_ids), self._timeout, slot)
            process.open_episodes += 1
            try:
                # Waiting here keeps a new process's imports out of the episode's time limit.
                await process.worker.wait_for_start(self._timeout)
                try:
                    yield episode
                finally:
                    if await self._close_episode(episode, process):
                        process.idle_instances[instance_key] += 1
            finally:
                await self._release(process)

    def close(self) -> None:
        """Kill all of the pool's processes, once they have closed their environments."""
        processes = list(self._processes)
        try:
            calls = [call for process in processes for call in self._shut_down(process)]
            with waiting():
                concurrent.futures.wait(calls, SECONDS_TO_SHUT_DOWN)
        finally:
            for process in processes:
                process.worker.close()

    def _start_process(self, is_isolated: bool) -> _Process:
        only_async = not self.host_class.uses_main_thread
        process = _Process(Worker(self._worker_name, self._build_hosts, only_async), is_isolated)
        self._processes.append(process)
        return process

    def _process_for(self, instance_key: tuple[int, str | None]) -> _Process:
        """Prefer a process with an idle instance, so that no more are constructed than in TRL."""
        stocked = [
            process
            for process in self._processes
            if process.idle_instances[instance_key] and process.takes_episodes()
        ]
        if not stocked:
            return self._least_busy_process()
        process = min(stocked, key=lambda process: process.open_episodes)
        process.idle_instances[instance_key] -= 1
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

    async def _close_episode(self, episode: "RemoteEpisode", process: _Process) -> bool:
        try:
            return bool(await episode.ask(self.host_class.close))
        except CallFailed as failure:
            if process.worker.alive:
                log.warning(f"{self.name}'s close failed:\n{failure}")
            return False

    async def _release(self, process: _Process) -> None:
        process.open_episodes -= 1
        is_reusable = process.takes_episodes() and process.retirement_time == math.inf
        if not process.open_episodes and not is_reusable:
            process.retirement_time = -math.inf
            try:
                if calls := list(map(asyncio.wrap_future, self._shut_down(process))):
                    closing = asyncio.gather(*calls, return_exceptions=True)
                    await asyncio.wait([closing], timeout=SECONDS_TO_SHUT_DOWN)
            finally:
                self._processes.remove(process)
                process.worker.close()

    def _shut_down(self, process: _Process) -> list[concurrent.futures.Future[Any]]:
        """Tell a process to close the instances that it keeps, and return the calls' futures."""
        if not self.host_class.uses_main_thread or process.worker.is_starting:
            return []
        shut_down = self.host_class.shut_down
        return [process.worker.submit(on_member(index, shut_down)) for index in self._variants]


def _host_builder(host_class: Any, code: Code, config: RolloutConfig) -> Callable[[], Host]:
    if isinstance(code, Toolkit):
        return functools.partial(host_class, *code.specs(), config.hook_timeout)
    return functools.partial(host_class, code.spec(host_class.kind), config.max_concurrent_episodes)


@dataclass(frozen=True)
class Player:
    """One task's handle on its agent, environment or tools. Tasks may share their processes."""

    processes: EpisodeProcesses
    variant: int
    """The variant is the index of this task's options among those that the processes hold."""

    def parameters(self) -> list[str]:
        """Return the parameter names of the agent, or of the environment's `reset`."""
        return self.processes.call(self.variant, self.processes.host_class.parameters)

    def check(self, columns: Sequence[str], origin: str) -> None:
        """Raise a `UserError` if the user's code cannot be called for a data set.

        Args:
            columns: The data set's columns, other than the prompt.
            origin: Names the data set in the error message.
        """
        self.processes.call(self.variant, self.processes.host_class.check, columns, origin)

    def open_episode(
        self, isolated: bool, environment: str | None = None
    ) -> AbstractAsyncContextManager["RemoteEpisode"]:
        """Place one episode in a process, as `EpisodeProcesses.open_episode` describes."""
        return self.processes.open_episode(self.variant, isolated, environment)


def start_players(
    tasks: Mapping[str, tuple[type[Host], Code] | None],
    config: RolloutConfig,
    cleanup: contextlib.ExitStack,
) -> dict[str, Player]:
    """Start one pool of processes for each agent or environment, however many tasks use it.

    Args:
        tasks: By each task's name, the class that calls its code and the entry that names that
            code. A task of single responses has None.
        config: The top-level `rollout` section of the config.
        cleanup: Closing this kills the processes.

    Returns:
        A player for each task that has such code.
    """
    variants: dict[tuple[type[Host], str], dict[bytes, Code]] = defaultdict(dict)
    entries = {}
    for task, code in tasks.items():
        if code is not None:
            host_class, hook = code
            key = (host_class, hook.name)
            entries[task] = (key, index_of_variant(variants[key], hook))

    pools = {}
    for key, distinct in variants.items():
        pools[key] = EpisodeProcesses(key[0], list(distinct.values()), config)
        cleanup.callback(pools[key].close)
    return {task: Player(pools[key], variant) for task, (key, variant) in entries.items()}


class RemoteEpisode:
    """A handle on one episode's agent or environment, which lives in a worker process.

    Args:
        process: The process that hosts the episode.
        variant: The index of the episode's host among those in that process.
        episode_id: Identifies the episode within that process.
        timeout: The default limit on a call, in seconds.
        slot: Holds the episode's place among the isolated episodes, if it is one.
    """

    def __init__(
        self,
        process: _Process,
        variant: int,
        episode_id: int,
        timeout: float,
        slot: contextlib.AsyncExitStack,
    ) -> None:
        self._slot = slot
        self._process = process
        self._on_host = functools.partial(on_member, variant)
        self._episode_id = episode_id
        self._timeout = timeout

    @property
    def is_lost(self) -> bool:
        """Return whether the episode's process has died or been killed."""
        return not self._process.worker.alive

    async def give_up_slot(self) -> None:
        """Let another isolated episode start, since this one now only waits to be scored."""
        await self._slot.aclose()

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
        method = self._on_host(method)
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
        stack_of = self._on_host(EpisodeHost.stack_of)
        try:
            stack = await worker.ask(stack_of, self._episode_id, timeout=limit)
        except CallTimedOut:
            return self._end_blocked_process(timeout)
        return CallTimedOut(f"{stack}{timed_out}")

    def _end_blocked_process(self, timeout: float) -> CallFailed:
        reason = f"blocked its process, and was ended after {timeout:g} s"
        message = self._process.worker.end_stuck(reason)
        # In a shared process another episode may be to blame, so this one gets a replay.
        return CallTimedOut(message) if self._process.is_isolated else ProcessLost(message)


class _WaitingEpisode(RemoteEpisode):
    """An episode whose calls wait for their turn on the process's main thread.

    Only the host knows when a call begins, so it enforces the time limit. This side only checks
    that the process is not blocked.
    """

    async def ask(
        self, method: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> Any:
        """Run a method of the host and await its result, as `RemoteEpisode.ask` describes."""
        timeout = timeout or self._timeout
        worker = self._process.worker
        call = asyncio.wrap_future(
            worker.submit(self._on_host(method), self._episode_id, *arguments)
        )
        try:
            while not (await asyncio.wait([call], timeout=timeout))[0]:
                try:
                    await worker.ask(self._on_host(Host.ping), timeout=timeout)
                except CallTimedOut:
                    raise self._end_blocked_process(timeout) from None
            return call.result()
        except (asyncio.CancelledError, CallTimedOut):
            self.retire_process_within(0)  # The call may have left threads or processes running.
            raise
        finally:
            call.cancel()
