"""An object in a process of its own, which can be timed out and cannot outlive its owner.

Not `multiprocessing`, whose children import the user's main script again.
"""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import functools
import inspect
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import Any

from megatron_rl.runtime.channel import Channel
from megatron_rl.runtime.ending import exit_when_a_thread_crashes
from megatron_rl.runtime.errors import RunError, UserError
from megatron_rl.runtime.event_loop import EventLoop
from megatron_rl.runtime.imports import without_collection

# The number of a message that answers no call.
LOG_RECORD = 0


class CallFailed(RunError):
    """The call raised, or its process died. The message ends with the cause."""


class CallTimedOut(CallFailed):
    """The call may still be running."""


class Worker:
    """Plain methods run in turn, on the process's main thread. `async` ones run all at once.

    With `only_async`, those get the main thread instead, and so may use signals.
    """

    def __init__(self, name: str, build: Callable[[], Any], only_async: bool = False) -> None:
        self._name, self._numbers = name, itertools.count(LOG_RECORD + 1)
        ours, theirs = socket.socketpair()
        with theirs:
            program = (
                f"import sys; sys.path[:] = {sys.path!r}; "
                f"from {__name__} import _serve; _serve({theirs.fileno()}, {only_async})"
            )
            # Its own session, so that Ctrl-C is ours to handle and its children can be ended too.
            process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._kill = weakref.finalize(self, _kill_session, process)
        self._calls = _OpenCalls(name, process, self._kill)
        self._channel = Channel(Connection(ours.detach()))
        self._channel.listen(self._calls.answer, self._calls.fail_all)
        self._built = self.submit(build)

    @property
    def alive(self) -> bool:
        return self._kill.alive

    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Start `method(held, *arguments)`."""
        number = next(self._numbers)
        outcome = self._calls.open(number)
        self._channel.send(number, (method, arguments))
        return outcome

    def wait(self, *futures: Future[Any]) -> None:
        """Until one of these is done."""
        concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)

    def call(
        self, method: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> Any:
        """Wait for the result. The process's start does not count towards the time."""
        self._built.result()
        try:
            return self.submit(method, *arguments).result(timeout)
        except TimeoutError:
            raise self._timed_out(timeout) from None

    async def ask(self, method: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """`call`, for a coroutine."""
        if not self._built.done():
            await asyncio.wrap_future(self._built)
        self._built.result()
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(self.submit(method, *arguments))
        except TimeoutError:
            raise self._timed_out(timeout) from None

    def close(self) -> None:
        self._kill()

    def _timed_out(self, timeout: float | None) -> CallTimedOut:
        return CallTimedOut(f"{self._name} was ended after {timeout:g} s")


class InProcess:
    """A `Worker`'s methods, for work that need not overlap with the caller's."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._held, self._loop = build(), EventLoop()

    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return _start(self._loop, method, self._held, *arguments)

    def wait(self, *futures: Future[Any]) -> None:
        self._loop.wait(*futures)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self.wait(outcome := self.submit(method, *arguments))
        return outcome.result()

    def close(self) -> None:
        self._loop.close()


def _start(loop: EventLoop, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
    start: Any = loop.start if inspect.iscoroutinefunction(method) else loop.add_job
    return start(method, *arguments)


class _OpenCalls:
    """Apart from the `Worker`, so that the listening thread does not keep that alive."""

    def __init__(
        self, name: str, process: subprocess.Popen[bytes], kill: Callable[[], Any]
    ) -> None:
        self._name, self._process, self._kill = name, process, kill
        self._outcomes: dict[int, Future[Any]] = {}
        self._lock, self._has_ended = threading.Lock(), False

    def open(self, number: int) -> Future[Any]:
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it
        with self._lock:
            if self._has_ended:
                outcome.set_exception(self._death())
            else:
                self._outcomes[number] = outcome
        return outcome

    def answer(self, number: int, reply: bytes) -> None:
        if number == LOG_RECORD:
            record = pickle.loads(reply)
            logging.getLogger(record.name).handle(record)
            return
        outcome = self._outcomes.pop(number)
        try:
            result, error = pickle.loads(reply)
        except Exception as unreadable:
            result, error = None, CallFailed(f"cannot read what {self._name} gave: {unreadable!r}")
        if error is None:
            outcome.set_result(result)
        else:
            outcome.set_exception(error)

    def fail_all(self) -> None:
        self._kill()
        self._process.wait()
        with self._lock:
            self._has_ended = True
        while self._outcomes:
            self._outcomes.popitem()[1].set_exception(self._death())

    def _death(self) -> CallFailed:
        return CallFailed(
            f"the process of {self._name} died, with status {self._process.returncode}"
        )


def _kill_session(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _serve(descriptor: int, only_async: bool) -> None:
    """The worker's main program. The first call builds the object."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    exit_when_a_thread_crashes()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    os.register_at_fork(after_in_child=connection.close)  # or a fork would hide our death
    channel, held = Channel(connection), list[Any]()
    logger = logging.getLogger("megatron_rl")
    logger.propagate, logger.handlers = False, [_ToOwner(channel)]
    loop = EventLoop(start_thread=not only_async)

    def reply(number: int, result: Callable[[], Any]) -> None:
        sys.stdout.flush()
        try:
            channel.send(number, (result(), None))
        except (UserError, RunError) as error:
            channel.send(number, (None, error))
        except Exception:
            channel.send(number, (None, CallFailed(traceback.format_exc().rstrip())))

    def build(request: bytes) -> None:
        with without_collection():
            constructor, _ = pickle.loads(request)
        held.append(constructor())

    def start(number: int, request: bytes) -> None:
        outcome: Future[Any] = Future()
        try:
            method, arguments = pickle.loads(request)
            outcome = _start(loop, method, held[0], *arguments)
        except Exception as error:
            outcome.set_exception(error)
        outcome.add_done_callback(lambda done: reply(number, done.result))

    number, request = channel.receive()
    reply(number, functools.partial(build, request))
    channel.listen(start, on_end=lambda: os.killpg(0, signal.SIGKILL))
    if only_async:
        loop.run()
    else:
        loop.wait(Future())


class _ToOwner(QueueHandler):
    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send(LOG_RECORD, record)
