"""Keep an object in a separate process, and call its methods with time limits.

This does not use `multiprocessing` or a pool built on it. Those import the user's main script
again in each child, or run one task at a time in a process, or cannot show where a call is stuck.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import logging
import pickle
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from megatron_rl.runtime import worker_main
from megatron_rl.runtime.activity import waiting
from megatron_rl.runtime.channel import Channel
from megatron_rl.runtime.deadlines import Deadline
from megatron_rl.runtime.errors import CallFailed, CallTimedOut, ProcessLost
from megatron_rl.runtime.event_loop import EventLoop, async_deadline
from megatron_rl.runtime.server_keys import environment_without_keys, hold_keys, server_keys
from megatron_rl.runtime.supervised import SupervisedProcess

# A worker may take this long to start, however short the time limit of its calls is. Importing
# torch from a shared disk is slow.
LEAST_SECONDS_TO_START = 30
# The error for a stuck worker shows this many frames of its stack.
STACK_FRAMES = 8


def startup_timeout(call_timeout: float) -> float:
    """Return the seconds that a worker gets for its imports, given the limit of its calls."""
    return max(call_timeout, LEAST_SECONDS_TO_START)


class Worker:
    """An object that lives in a separate process, and whose methods can be called from this one.

    Plain methods run one at a time on the worker's main thread, and `async` methods run
    concurrently. The worker and all processes that it starts are killed when it is closed, or when
    this process dies. Its environment never holds the inference servers' API keys.

    Args:
        name: What error messages call the worker, such as "the loader".
        build: Creates the object. It is pickled, and called in the new process.
        only_async: Run `async` methods on the main thread, so that they can use signals. Plain
            methods cannot be called then.
        calls_servers: Send the servers' API keys to the worker, for our HTTP clients in it.

    Example:
        worker = Worker("the counter", collections.Counter)
        worker.call(collections.Counter.update, "aab", timeout=10)
        worker.close()
    """

    def __init__(
        self,
        name: str,
        build: Callable[[], Any],
        only_async: bool = False,
        calls_servers: bool = False,
    ) -> None:
        if calls_servers:
            build = functools.partial(_build_with_keys, build, server_keys())
        self._name = name
        self._call_numbers = itertools.count(worker_main.LOG_RECORD + 1)
        channel_socket, child_channel_socket = socket.socketpair()
        self._stack_socket, child_stack_socket = socket.socketpair()
        with child_channel_socket, child_stack_socket:
            descriptors = (child_channel_socket.fileno(), child_stack_socket.fileno())
            program = (
                f"import sys; sys.path[:] = {sys.path!r}; "
                f"from {worker_main.__name__} import serve; serve(*{descriptors}, {only_async})"
            )
            self._process = SupervisedProcess(
                [sys.executable, "-c", program], environment_without_keys(), descriptors
            )
        self._finalizer = weakref.finalize(self, _kill_worker, self._process, self._stack_socket)
        self._calls = _OpenCalls(name, self._process, self._finalizer)
        self._channel = Channel(channel_socket)
        self._channel.listen(self._calls.receive_reply, self._calls.fail_all)
        try:
            self._built = self.submit(build)
        except BaseException:  # `build` cannot be pickled.
            self.close()
            raise

    @property
    def alive(self) -> bool:
        """Return whether the worker has neither died nor been closed."""
        return self._finalizer.alive

    @property
    def is_starting(self) -> bool:
        """Return whether the worker is still importing modules or building its object."""
        return not self._built.done()

    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Start `method(object, *arguments)` in the worker, and return the future of its result."""
        return self._send_call(method, arguments, can_wait=False)

    def wait(self, *futures: Future[Any]) -> None:
        """Block until at least one of the futures is done."""
        with waiting():  # The calls have time limits of their own, so this is no stall.
            concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)

    @waiting()
    def call(
        self, method: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> Any:
        """Run `method(object, *arguments)` in the worker, and return its result.

        Args:
            method: A function whose first parameter takes the worker's object.
            arguments: The other arguments, which are pickled.
            timeout: The limit in seconds, or None for no limit. The worker's start-up does not
                count, and has a separate limit: see `startup_timeout`.

        Raises:
            CallTimedOut: If the time ran out. The worker is killed, and the message has its stack.
            CallFailed: If the method raised or the worker died. A `UserError` or a `RunError`
                from the method is raised as it is.
        """
        start_limit = None if timeout is None else startup_timeout(timeout)
        self._wait_at_most(self._built, start_limit)
        self._raise_unless_started(start_limit)
        outcome = self.submit(method, *arguments)
        if not self._wait_at_most(outcome, timeout):
            raise CallTimedOut(self.end_stuck(f"was ended after {timeout:g} s"))
        return outcome.result()

    async def ask(self, method: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """Run `method(object, *arguments)` in the worker, and await its result.

        The arguments and errors are those of `call`, with one difference: a call that times out
        does not kill the worker, which goes on with its other calls.
        """
        await self.wait_for_start(timeout)
        try:
            async with async_deadline(timeout):
                return await asyncio.wrap_future(self._send_call(method, arguments, can_wait=True))
        except TimeoutError:
            raise CallTimedOut(f"{self._name} was ended after {timeout:g} s") from None

    async def wait_for_start(self, call_timeout: float) -> None:
        """Wait until the worker has built its object, and raise the error if building failed.

        A worker that takes longer than `startup_timeout(call_timeout)` is killed.
        """
        start_limit = startup_timeout(call_timeout)
        if self.is_starting:
            with contextlib.suppress(TimeoutError):
                async with async_deadline(start_limit):
                    await asyncio.wrap_future(self._built)
        self._raise_unless_started(start_limit)

    def end_stuck(self, reason: str) -> str:
        """Record where the worker is stuck, and kill it.

        Args:
            reason: What follows the worker's name in the message, such as "was ended after 5 s".

        Returns:
            The message with the worker's stack. Its unfinished calls fail with the same message.
        """
        message = f"{self._name} {reason}"
        if self.alive:
            # Setting the cause first discards replies that arrive while we read the stack.
            self._calls.cause = message
            self._calls.cause = self._main_thread_stack() + message
            self.close()
        return self._calls.cause or message

    def close(self) -> None:
        """Kill the worker and all processes that it has started. Unfinished calls then fail."""
        self._finalizer()

    def _send_call(self, method: Callable[..., Any], arguments: Any, can_wait: bool) -> Future[Any]:
        number = next(self._call_numbers)
        outcome = self._calls.open(number)
        self._channel.send(number, (method, arguments), can_wait)
        return outcome

    def _wait_at_most(self, future: Future[Any], seconds: float | None) -> bool:
        """Wait for a future, and return whether it finished in time."""
        expiry: Future[None] = Future()
        with Deadline(seconds, lambda: expiry.set_result(None)):
            self.wait(future, expiry)
        return future.done()

    def _raise_unless_started(self, start_limit: float | None) -> None:
        if self.is_starting:
            reason = f"was still being imported after {start_limit:g} s"
            raise CallTimedOut(self.end_stuck(reason))
        if error := self._built.exception():
            self.close()  # A worker without its object is of no use, and a pool should replace it.
            raise error

    def _main_thread_stack(self) -> str:
        """Fetch the stack from `faulthandler`, whose signal handler works without the GIL."""
        dump = b""
        with contextlib.suppress(OSError, ValueError):
            self._process.send_signal(worker_main.DUMP_STACK_SIGNAL)
            self._process.send_signal(signal.SIGCONT)  # The worker may have been stopped.
            self._stack_socket.settimeout(1)
            # The dump has no end marker. The socket's timeout, an OSError, ends this loop.
            while chunk := self._stack_socket.recv(2**16):
                dump += chunk
                self._stack_socket.settimeout(0.1)
        # Threads are separated by blank lines. The main thread comes last, unless there are too
        # many threads to list. A header line precedes its frames, of which the innermost is first.
        main_thread = dump.decode(errors="replace").rpartition("\n\n")[2]
        frames = [line for line in main_thread.splitlines()[1:] if "<frozen" not in line]
        if not frames:
            return ""
        lines = ["it was at (most recent call last):", *reversed(frames[:STACK_FRAMES])]
        return "\n".join(lines) + "\n"


class InProcess:
    """A stand-in for `Worker` that keeps the object in this process.

    Plain methods run on the caller's thread, and only while the caller is in `wait` or `call`.

    Args:
        build: Creates the object.
    """

    def __init__(self, build: Callable[[], Any]) -> None:
        self._object = build()
        self._loop = EventLoop()

    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Start or queue `method(object, *arguments)`, and return the future of its result."""
        return worker_main.start_call(self._loop, method, self._object, *arguments)

    def wait(self, *futures: Future[Any]) -> None:
        """Run queued plain methods until at least one of the futures is done."""
        self._loop.wait(*futures)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Run `method(object, *arguments)`, and return its result."""
        outcome = self.submit(method, *arguments)
        self.wait(outcome)
        return outcome.result()

    def close(self) -> None:
        """Stop the event loop, and cancel the `async` methods that are still running."""
        self._loop.close()


class _OpenCalls:
    """The futures of a worker's unanswered calls.

    The channel's listening thread refers to this object and not to the `Worker`, so a `Worker`
    that nobody uses any more can be garbage collected, which kills its process.
    """

    def __init__(self, name: str, process: SupervisedProcess, kill: Callable[[], Any]) -> None:
        self._name = name
        self._process = process
        self._kill = kill
        self._outcomes: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        self._has_ended = False
        self.cause: str | None = None
        """The cause says why we killed the worker. It is None if we have not found it stuck."""

    def open(self, number: int) -> Future[Any]:
        outcome: Future[Any] = Future()
        # A running future cannot be cancelled by a waiter that gives up.
        outcome.set_running_or_notify_cancel()
        with self._lock:
            if self._has_ended:
                outcome.set_exception(self._death_error())
            else:
                self._outcomes[number] = outcome
        return outcome

    def receive_reply(self, number: int, reply: bytes) -> None:
        if self.cause is not None:
            return
        if number == worker_main.LOG_RECORD:
            record = pickle.loads(reply)
            logging.getLogger(record.name).handle(record)
            return
        outcome = self._outcomes.pop(number)
        try:
            result, error = pickle.loads(reply)
        except Exception as unreadable:
            result = None
            error = CallFailed(f"cannot unpickle what {self._name} returned: {unreadable!r}")
        if error is None:
            outcome.set_result(result)
        else:
            outcome.set_exception(error)

    def fail_all(self) -> None:
        self._kill()
        self._process.kill()  # If another thread is closing the worker, this waits for the end.
        with self._lock:
            self._has_ended = True
        while self._outcomes:
            _, outcome = self._outcomes.popitem()
            outcome.set_exception(self._death_error())

    def _death_error(self) -> ProcessLost:
        status = self._process.poll()
        return ProcessLost(self.cause or f"the process of {self._name} died, with status {status}")


def _build_with_keys(build: Callable[[], Any], keys: dict[str, str]) -> Any:
    hold_keys(keys)
    return build()


def _kill_worker(process: SupervisedProcess, stack_socket: socket.socket) -> None:
    process.kill()
    stack_socket.close()
