"""Coroutines on a thread of their own, and the blocking work that they hand to the main thread.

Torch's work and users' filters belong on the main thread, which has the device and the signals.
A notebook's main thread also runs a loop already, so ours cannot run there.
"""

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from megatron_rl.runtime.activity import waiting

Result = TypeVar("Result")

_current: contextvars.ContextVar["EventLoop"] = contextvars.ContextVar("event_loop")


class EventLoop:
    """Blocking work is done in the order that it was asked for, while the main thread waits."""

    def __init__(self, start_thread: bool = True) -> None:
        """Without a thread, the caller must `run` the loop."""
        self._loop = asyncio.new_event_loop()
        self._jobs: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        if start_thread:
            threading.Thread(target=self.run, daemon=True).start()

    def run(self) -> None:
        """Until `close`, which cancels the tasks that are left."""
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()

    def start(self, function: Callable[..., Awaitable[Result]], *arguments: Any) -> Future[Result]:
        """Coroutines take their first step in the order that they were started."""

        async def within_this_loop() -> Result:
            _current.set(self)
            return await function(*arguments)

        return asyncio.run_coroutine_threadsafe(within_this_loop(), self._loop)

    def add_job(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Queue blocking work."""
        outcome: Future[Result] = Future()

        def job() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function(*arguments))
                except Exception as error:
                    outcome.set_exception(error)

        self._jobs.put(job)
        return outcome

    def wait(self, *futures: Future[Any]) -> None:
        """Do blocking work until one of these is done."""
        jobs = self._jobs
        for future in futures:
            future.add_done_callback(lambda _: jobs.put(lambda: None))
        while not any(future.done() for future in futures):
            with waiting():
                job = jobs.get()
            job()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)


async def on_main_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    """For blocking work, so that requests and episodes go on meanwhile."""
    return await asyncio.wrap_future(_current.get().add_job(function, *arguments))


async def together(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run them all at once, in a `task_group`."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """The first failure cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
    else:
        return
    raise first
