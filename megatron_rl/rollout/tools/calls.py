"""Call tools and environments on the threads on which TRL calls them, with time limits.

TRL calls plain functions one at a time on the main thread, and awaits `async` ones on an event
loop in another thread. Tools rely on that: they use `signal.alarm`, `redirect_stdout` and SQLite.
On other threads they would raise, and the model would get those errors as their results.
"""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from megatron_rl.rollout.episode_host import format_stack
from megatron_rl.runtime.errors import CallFailed, CallTimedOut, RunError
from megatron_rl.runtime.event_loop import async_deadline, on_main_thread
from megatron_rl.runtime.hooks import exits_as_failures
from megatron_rl.runtime.randomness import seed_hooks
from megatron_rl.runtime.time_limit import time_limit


class CodeRaised(CallFailed):
    """The failure of a call in which users' code raised an ordinary exception."""

    reason = ""
    """The reason is `str` of the exception, which is what the model is told of a tool's error."""


async def call(
    function: Callable[[], Any],
    what: str,
    timeout: float,
    seed: int | None,
    is_urgent: bool = False,
) -> Any:
    """Call a plain or `async` function of a user's, and return its result.

    Args:
        function: The function, with its arguments bound.
        what: How an error names it, such as "the tool `search`".
        timeout: The limit in seconds. Waiting for the main thread does not count.
        seed: The seed for the global generators, or None to leave them as they are. A plain
            function has them to itself, and an `async` one until its first `await`.
        is_urgent: Whether to go before the calls that are waiting for the main thread.

    Raises:
        CodeRaised: The function raised an exception.
        CallTimedOut: The time ran out. The message shows where the function was.
        CallFailed: The function called `sys.exit`.
    """
    loop = asyncio.get_running_loop()
    result, task = await on_main_thread(
        _start, function, what, timeout, seed, loop, is_urgent=is_urgent
    )
    if task is None:
        return result
    try:
        async with async_deadline(timeout):
            await asyncio.wait([task])
    except TimeoutError:
        cause = f"{what} was ended after {timeout:g} s (rollout.hook_timeout)"
        raise CallTimedOut(format_stack(result) + cause) from None
    finally:
        task.cancel()
    return task.result()


def _start(
    function: Callable[[], Any],
    what: str,
    timeout: float,
    seed: int | None,
    loop: asyncio.AbstractEventLoop,
) -> tuple[Any, asyncio.Task[Any] | None]:
    """Return the function's result and, if that is a coroutine, the task that now runs it."""
    try:
        with time_limit(timeout, what):
            if seed is not None:
                seed_hooks(seed)
            with _reporting_failures():
                result = function()
            is_async = inspect.iscoroutine(result)
            return result, _run_to_first_await(result, loop) if is_async else None
    except CallFailed:
        raise
    except RunError as overdue:
        raise CallTimedOut(str(overdue)) from None


def _run_to_first_await(
    coroutine: Awaitable[Any], loop: asyncio.AbstractEventLoop
) -> asyncio.Task[Any]:
    tasks = []
    has_paused = threading.Event()

    async def run() -> Any:
        loop.call_soon(has_paused.set)
        with _reporting_failures():
            return await coroutine

    loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(run())))
    has_paused.wait()
    return tasks[0]


@contextlib.contextmanager
def _reporting_failures() -> Iterator[None]:
    with exits_as_failures():
        try:
            yield
        except Exception as error:
            failure = CodeRaised.from_exception(error)
            assert isinstance(failure, CodeRaised)
            failure.reason = str(error)
            raise failure from None
