"""Objects whose coroutines run in the background, while rank 0's main thread drives training.

The loader and the connections to inference servers live here. Without `rollout.max_staleness`
they run on a thread of rank 0. With it they get a process of their own, so that sampling and
packing do not compete with training for the GIL. Callers use the same typed handles either way.
"""

import asyncio
import contextlib
import importlib
import inspect
import itertools
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

from megatron_rl.runtime.activity import ThreadActivity, waiting
from megatron_rl.runtime.deadlines import Deadline
from megatron_rl.runtime.errors import CallFailed
from megatron_rl.runtime.imports import without_collection
from megatron_rl.runtime.time_limit import StallPolicy, stall_policy
from megatron_rl.runtime.worker import InProcess, Worker, startup_timeout

P = ParamSpec("P")
Held = TypeVar("Held", covariant=True)
Result = TypeVar("Result")

# When the run ends, open episodes have this long to close their environments.
SECONDS_TO_CLOSE = 30
CHECKS_PER_TIMEOUT = 10
LONGEST_SECONDS_BETWEEN_CHECKS = 5.0


class Background:
    """Creates objects in the background, and ends the job if they stand still.

    Coroutines run on an event loop. Plain functions run on a main thread: that of the background
    process, or else the caller's, while it is in `wait`.

    Args:
        has_own_process: Whether the objects live in a separate process.
        stall: The limit on standing still, and what to do if the objects live in this process and
            exceed it. A separate process is killed instead, and its open calls fail.
    """

    def __init__(self, has_own_process: bool, stall: StallPolicy) -> None:
        self._stall = stall
        self._keys = itertools.count()
        self._is_closed = threading.Event()
        self._host: Worker | InProcess
        if has_own_process:
            self._host = Worker("the loader", _Objects, calls_servers=True)
            limit = startup_timeout(stall.seconds)
            self._host.call(_Objects.watch_main_thread, stall.seconds, timeout=limit)
        else:
            self._host = InProcess(_Objects)
            self._loop_thread = self._host.call(_Objects.loop_thread)
        threading.Thread(target=self._watch, daemon=True).start()

    @overload
    def create(self, build: Callable[..., Awaitable[Held]], *arguments: Any) -> "Handle[Held]": ...

    @overload
    def create(self, build: Callable[..., Held], *arguments: Any) -> "Handle[Held]": ...

    def create(self, build: Callable[..., Any], *arguments: Any) -> "Handle[Any]":
        """Call `build(*arguments)` in the background, and return a handle to its result.

        If that object has a coroutine `close`, it is awaited when the background is closed.
        """
        if isinstance(self._host, Worker):
            # Importing torch takes seconds, and would block the thread that reads messages.
            self._host.call(_Objects.import_module, build.__module__)
        key = _Key(next(self._keys))
        self.result(self._submit(build, arguments, {}, key))
        return Handle(self, key)

    def submit(self, function: Callable[..., Awaitable[Result]], *arguments: Any) -> Future[Result]:
        """Start a coroutine function. Each `Handle` among the arguments becomes its object."""
        return self._submit(function, arguments, {})

    def wait(self, *futures: Future[Any]) -> None:
        """Wait until one of these futures is done, and meanwhile do the main thread's work."""
        self._host.wait(*futures)

    def result(self, future: Future[Result]) -> Result:
        """Return a future's result, and do the background's blocking work while waiting for it."""
        self.wait(future)
        return future.result()

    def close(self) -> None:
        """Cancel the coroutines that still run, and close the objects. This may be repeated."""
        if self._is_closed.is_set():
            return
        self._is_closed.set()
        with waiting(), contextlib.suppress(CallFailed, TimeoutError):
            self._host.submit(_Objects.close).result(SECONDS_TO_CLOSE + 5)
        self._host.close()

    def _submit(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        keep_as: "_Key | None" = None,
    ) -> Future[Any]:
        sent = [item.key if isinstance(item, Handle) else item for item in arguments]
        run = _Objects.run_async if inspect.iscoroutinefunction(function) else _Objects.run
        return self._host.submit(run, function, sent, keywords, keep_as)

    def _watch(self) -> None:
        """Ask the event loop for a report at intervals. A blocked loop gives none."""
        seconds = self._stall.seconds
        interval = min(seconds / CHECKS_PER_TIMEOUT, LONGEST_SECONDS_BETWEEN_CHECKS)
        reason = f"made no progress for {seconds:g} s (train.stall_timeout)"
        with (
            Deadline(seconds + 2 * interval, lambda: self._give_up(reason)) as deadline,
            contextlib.suppress(CallFailed, CancelledError, RuntimeError),  # It has been closed.
        ):
            while not self._is_closed.wait(interval):
                report = self._host.submit(_Objects.report).result()
                if report.stuck_call:
                    self._give_up(f"is stuck: {report.stuck_call}")
                if report.is_healthy:
                    deadline.restart()

    def _give_up(self, reason: str) -> None:
        if self._is_closed.is_set():
            return
        if isinstance(self._host, Worker):
            self._host.end_stuck(reason)
            return
        (loop,) = [thread for thread in threading.enumerate() if thread.ident == self._loop_thread]
        self._stall.give_up(f"the loader {reason}", ThreadActivity(loop).stack())


class Handle(Generic[Held]):
    """A typed reference to an object that `Background.create` has made.

    Example:
        pool = background.create(ServerPool.connect, config, urls)
        replies = pool.call(ServerPool.probe, requests)
    """

    def __init__(self, background: Background, key: "_Key") -> None:
        self._background = background
        self.key = key

    @overload
    def submit(
        self,
        method: Callable[Concatenate[Held, P], Awaitable[Result]],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> Future[Result]: ...

    @overload
    def submit(
        self,
        method: Callable[Concatenate[Held, P], Result],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> Future[Result]: ...

    def submit(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Future[Any]:
        """Start `method(object, *arguments)` in the background, and return its future."""
        return self._background._submit(method, (self, *arguments), keywords)

    @overload
    def call(
        self,
        method: Callable[Concatenate[Held, P], Awaitable[Result]],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> Result: ...

    @overload
    def call(
        self,
        method: Callable[Concatenate[Held, P], Result],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> Result: ...

    def call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Run `method(object, *arguments)` in the background, and return its result."""
        return self._background.result(self.submit(method, *arguments, **keywords))


class _Key(NamedTuple):
    number: int


class _Report(NamedTuple):
    is_healthy: bool
    stuck_call: str | None


class _Objects:
    """The background's own side, which holds the objects and runs calls on them."""

    def __init__(self) -> None:
        self._objects: dict[_Key, Any] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._main_thread: ThreadActivity | None = None
        self._stuck_call: str | None = None
        self._until_exit = contextlib.ExitStack()

    def watch_main_thread(self, stall_seconds: float) -> None:
        """Include the main thread in reports. In rank 0's process the watchdog observes it."""

        def give_up(cause: str, _stack: str) -> None:
            self._stuck_call = cause

        self._main_thread = ThreadActivity(threading.main_thread())
        self._until_exit.enter_context(stall_policy(StallPolicy(stall_seconds, give_up)))

    async def loop_thread(self) -> int:
        return threading.get_ident()

    async def report(self) -> _Report:
        thread = self._main_thread
        is_healthy = thread is None or thread.has_moved() or thread.is_waiting
        return _Report(is_healthy, self._stuck_call)

    def import_module(self, name: str) -> None:
        with without_collection():
            importlib.import_module(name)

    def run(
        self, function: Any, arguments: list[Any], keywords: dict[str, Any], keep_as: _Key | None
    ) -> Any:
        return self._keep(function(*self._resolve(arguments), **keywords), keep_as)

    async def run_async(
        self, function: Any, arguments: list[Any], keywords: dict[str, Any], keep_as: _Key | None
    ) -> Any:
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return self._keep(await function(*self._resolve(arguments), **keywords), keep_as)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=SECONDS_TO_CLOSE)
        for held in reversed(self._objects.values()):
            if inspect.iscoroutinefunction(getattr(held, "close", None)):
                await held.close()

    def _resolve(self, arguments: list[Any]) -> list[Any]:
        return [self._objects[item] if isinstance(item, _Key) else item for item in arguments]

    def _keep(self, result: Any, key: _Key | None) -> Any:
        if key is None:
            return result
        self._objects[key] = result
        return None
