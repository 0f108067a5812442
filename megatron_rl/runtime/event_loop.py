"""Run coroutines on a background thread, and their blocking work on the main thread.

Torch's work and users' filters belong on the main thread, which has the CUDA device and receives
signals. The event loop cannot run there too, because a notebook's main thread already has one.
"""

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from megatron_rl.runtime.activity import waiting
from megatron_rl.runtime.deadlines import Deadline

Result = TypeVar("Result")

_current_loop: contextvars.ContextVar["EventLoop"] = contextvars.ContextVar("event_loop")


class _LoopWithFewWakeUps(asyncio.SelectorEventLoop):
    """An event loop that other threads wake only once for all the callbacks that they add together.

    asyncio makes a system call for each, and the thread must then wait for the GIL again.
    """

    _is_being_woken = False

    def _write_to_self(self) -> None:
        if not self._is_being_woken:
            self._is_being_woken = True
            super()._write_to_self()  # type: ignore[misc]

    def _read_from_self(self) -> None:
        super()._read_from_self()  # type: ignore[misc]
        # A callback that was added before this line is already queued, so the loop will not sleep.
        self._is_being_woken = False


class EventLoop:
    """An asyncio event loop, together with a queue of blocking jobs for the main thread.

    The jobs run in the order that they were added, except that urgent ones go first. They run only
    while the main thread is in `wait`.

    Args:
        start_thread: Run the loop on a new background thread. If false, the caller must `run` it.

    Example:
        loop = EventLoop()
        future = loop.start(fetch, url)
        loop.wait(future)
        loop.close()
    """

    def __init__(self, start_thread: bool = True) -> None:
        self._loop = _LoopWithFewWakeUps()
        self._jobs: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._urgent_jobs: deque[Callable[[], Any]] = deque()
        if start_thread:
            threading.Thread(target=self.run, daemon=True).start()

    def run(self) -> None:
        """Run the event loop on the calling thread until `close` is called."""
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()

    def start(self, function: Callable[..., Awaitable[Result]], *arguments: Any) -> Future[Result]:
        """Start the coroutine `function(*arguments)` on the loop, and return its future.

        Any thread may call this. Coroutines begin to run in the order that they were started.
        """

        async def run_in_this_loop() -> Result:
            _current_loop.set(self)
            return await function(*arguments)

        return asyncio.run_coroutine_threadsafe(run_in_this_loop(), self._loop)

    def add_job(
        self, function: Callable[..., Result], *arguments: Any, is_urgent: bool = False
    ) -> Future[Result]:
        """Queue the blocking call `function(*arguments)` for `wait`, and return its future."""
        outcome: Future[Result] = Future()

        def job() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function(*arguments))
                except Exception as error:
                    outcome.set_exception(error)

        if is_urgent:
            self._urgent_jobs.append(job)
        # For an urgent job, an empty one wakes `wait`.
        self._jobs.put((lambda: None) if is_urgent else job)
        return outcome

    def wait(self, *futures: Future[Any]) -> None:
        """Run queued jobs on the calling thread until at least one of the futures is done."""
        jobs = self._jobs
        for future in futures:
            # An empty job wakes the loop below, which may be blocked on an empty queue.
            future.add_done_callback(lambda _: jobs.put(lambda: None))
        while not any(future.done() for future in futures):
            with waiting():  # The futures have time limits of their own, so this is no stall.
                job = jobs.get()
            while self._urgent_jobs:
                self._urgent_jobs.popleft()()
            job()

    def close(self) -> None:
        """Stop the event loop, and cancel the coroutines that are still running on it."""
        self._loop.call_soon_threadsafe(self._loop.stop)


async def on_main_thread(
    function: Callable[..., Result], *arguments: Any, is_urgent: bool = False
) -> Result:
    """Run the blocking call `function(*arguments)` on the main thread, and await its result.

    Other coroutines keep running meanwhile. The caller must have been started by an `EventLoop`.
    An urgent call goes before the others that are waiting.
    """
    job = _current_loop.get().add_job(function, *arguments, is_urgent=is_urgent)
    return await asyncio.wrap_future(job)


async def run_concurrently(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run coroutines concurrently, and return their results in order.

    If one raises, the others are cancelled and its exception is raised.
    """
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Open an `asyncio.TaskGroup` that raises its first exception, and not an `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        first_failure = failures.exceptions[0]
    else:
        return
    # Raising outside the `except` block keeps the group out of the traceback.
    raise first_failure


@contextlib.asynccontextmanager
async def async_deadline(seconds: float) -> AsyncIterator[None]:
    """Cancel an `async with` block after `seconds`, and raise `TimeoutError`.

    Unlike `asyncio.timeout`, this does not count the time for which the job was suspended.
    """
    loop = asyncio.get_running_loop()
    is_open = True

    def cancel_block() -> None:
        if is_open:
            timeout.reschedule(loop.time())

    def on_expiry() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed meanwhile.
            loop.call_soon_threadsafe(cancel_block)

    async with asyncio.timeout(None) as timeout:
        try:
            with Deadline(seconds, on_expiry):
                yield
        finally:
            is_open = False
