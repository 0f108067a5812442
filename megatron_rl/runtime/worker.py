"""An object in a process of its own, which can be timed out and cannot outlive its owner.

Not `multiprocessing`, whose children import the user's main script again.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import psutil

from megatron_rl.runtime import hosting
from megatron_rl.runtime.activity import waiting
from megatron_rl.runtime.channel import Channel
from megatron_rl.runtime.errors import CallFailed, CallTimedOut, ProcessLost
from megatron_rl.runtime.event_loop import EventLoop
from megatron_rl.runtime.server_keys import environment_without_keys, hold_keys, server_keys

# However short a call's limit, importing torch from a shared disk takes its time.
LEAST_SECONDS_TO_START = 30
STACK_LINES = 8
# Silence is counted in this many waits, so a job that was suspended is not blamed for it.
WAITS_OF_A_SILENCE = 10


class Worker:
    """Plain methods run in turn, on the process's main thread. `async` ones run all at once.

    With `only_async`, those get the main thread instead, and so may use signals.

    The process never has the servers' keys in its environment. With `calls_servers`, it is sent
    them for our own clients.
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
        self._name, self._numbers = name, itertools.count(hosting.LOG_RECORD + 1)
        ours, theirs = socket.socketpair()
        stacks, their_stacks = socket.socketpair()
        marker = f"MEGATRON_RL_WORKER_{uuid.uuid4().hex}"
        with theirs, their_stacks:
            descriptors = theirs.fileno(), their_stacks.fileno()
            program = (
                f"import sys; sys.path[:] = {sys.path!r}; "
                f"from {hosting.__name__} import serve; serve(*{descriptors}, {only_async})"
            )
            # Its own session, so that Ctrl-C is ours to handle and its children can be ended too.
            process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=subprocess.PIPE,
                env=environment_without_keys() | {marker: "1"},
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._process, self._stacks = process, stacks
        self._kill = weakref.finalize(self, _kill_session, process, stacks, marker)
        self._calls = _OpenCalls(name, process, self._kill)
        self._channel = Channel(Connection(ours.detach()))
        self._channel.listen(self._calls.answer, self._calls.fail_all)
        try:
            self._built = self.submit(build)
        except BaseException:  # it cannot be pickled
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return self._kill.alive

    def submit(self, method: Callable[..., Any] | None, *arguments: Any) -> Future[Any]:
        """Start `method(held, *arguments)`."""
        number = next(self._numbers)
        outcome = self._calls.open(number)
        self._channel.send(number, (method, arguments))
        return outcome

    def wait(self, *futures: Future[Any]) -> None:
        """Until one of these is done."""
        with waiting():
            concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)

    @waiting()
    def call(
        self, method: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> Any:
        """Wait for the result. Past the limit, the process is ended. Its start has its own."""
        to_start = None if timeout is None else max(timeout, LEAST_SECONDS_TO_START)
        concurrent.futures.wait([self._built], to_start)
        self._check_start(to_start)
        try:
            return self.submit(method, *arguments).result(timeout)
        except TimeoutError:
            raise CallTimedOut(self.end_stuck(f"was ended after {timeout:g} s")) from None

    async def ask(self, method: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """`call`, for a coroutine. Past the limit, the process goes on with its other calls."""
        to_start = max(timeout, LEAST_SECONDS_TO_START)
        if not self._built.done():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(self._built), to_start)
        self._check_start(to_start)
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(self.submit(method, *arguments))
        except TimeoutError:
            raise CallTimedOut(f"{self._name} was ended after {timeout:g} s") from None

    def end_if_silent_for(self, seconds: float, setting: str) -> None:
        """For a worker whose calls have no limit of their own."""

        def watch() -> None:
            self.wait(self._built)
            while self.alive:
                answer = self.submit(None)
                for _ in range(WAITS_OF_A_SILENCE):
                    time.sleep(seconds / WAITS_OF_A_SILENCE)
                    if answer.done():
                        break
                else:
                    self.end_stuck(f"gave no sign of life for {seconds:g} s ({setting})")

        threading.Thread(target=watch, daemon=True).start()

    def end_stuck(self, reason: str) -> str:
        """End the process. Its open calls fail with the message that this returns."""
        if self.alive:
            self._calls.cause = f"{self._name} {reason}"
            self._calls.cause = self._stack() + self._calls.cause
            self.close()
        return self._calls.cause or f"{self._name} {reason}"

    def close(self) -> None:
        self._kill()

    def _check_start(self, seconds: float | None) -> None:
        if not self._built.done():
            raise CallTimedOut(self.end_stuck(f"was still being imported after {seconds:g} s"))
        self._built.result()

    def _stack(self) -> str:
        """Where its main thread is. A signal handler in C answers, whatever holds Python up."""
        dump = b""
        with contextlib.suppress(OSError, ValueError):
            self._process.send_signal(hosting.TELL_STACK)
            self._process.send_signal(signal.SIGCONT)
            self._stacks.settimeout(1)
            while more := self._stacks.recv(2**16):  # until the time-out, which is an OSError
                dump += more
                self._stacks.settimeout(0.1)
        # The main thread comes last, unless there are too many threads to list.
        _, *frames = dump.decode(errors="replace").rpartition("\n\n")[2].splitlines() or [""]
        shown = [frame for frame in frames if "<frozen" not in frame][:STACK_LINES]
        return "\n".join(["it was at (most recent call last):", *shown[::-1], ""]) if shown else ""


class InProcess:
    """A `Worker`'s methods, for work that need not overlap with the caller's."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._held, self._loop = build(), EventLoop()

    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return hosting.start_call(self._loop, method, self._held, *arguments)

    def wait(self, *futures: Future[Any]) -> None:
        self._loop.wait(*futures)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self.wait(outcome := self.submit(method, *arguments))
        return outcome.result()

    def close(self) -> None:
        self._loop.close()


class _OpenCalls:
    """Apart from the `Worker`, so that the listening thread does not keep that alive."""

    def __init__(
        self, name: str, process: subprocess.Popen[bytes], kill: Callable[[], Any]
    ) -> None:
        self._name, self._process, self._kill = name, process, kill
        self._outcomes: dict[int, Future[Any]] = {}
        self._lock, self._has_ended = threading.Lock(), False
        self.cause: str | None = None
        """Why the owner ended the process, if it did."""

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
        if self.cause is not None:  # a stopped process goes on while it tells its stack
            return
        if number == hosting.LOG_RECORD:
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

    def _death(self) -> ProcessLost:
        status = self._process.returncode
        return ProcessLost(self.cause or f"the process of {self._name} died, with status {status}")


def _build_with_keys(build: Callable[[], Any], keys: dict[str, str]) -> Any:
    hold_keys(keys)
    return build()


def _kill_session(process: subprocess.Popen[bytes], stacks: socket.socket, marker: str) -> None:
    """Also what has left its process group, as tool servers and browsers do."""
    descendants = []
    if process.returncode is None:  # or its id may be another process's by now
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in [*descendants, *_processes_with(marker)]:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.communicate()
    stacks.close()


def _processes_with(variable: str) -> Iterator[psutil.Process]:
    """A daemon, or the child of a process that has died, is known only by what it has inherited."""
    our_start = psutil.Process().create_time()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.create_time() >= our_start and variable in process.environ():
                yield process
