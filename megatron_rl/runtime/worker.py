"""An object in a process of its own, which can be timed out and cannot outlive its owner.

Not `multiprocessing`, whose children import the user's main script again.
"""

import contextlib
import ctypes
import logging
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from megatron_rl.runtime.ending import exit_when_a_thread_crashes
from megatron_rl.runtime.errors import RunError, UserError
from megatron_rl.runtime.imports import without_collection

Held = TypeVar("Held")
Result = TypeVar("Result")


class CallFailed(RunError):
    """The call raised, or its process died. The message ends with the cause."""


class CallTimedOut(CallFailed):
    pass


class Worker(Generic[Held]):
    """Calls run in order, on the process's main thread. A call after a death restarts it."""

    def __init__(self, name: str, build: Callable[[], Held]) -> None:
        self._name, self._build = name, build
        self._start()

    def call(
        self, method: Callable[..., Result], *arguments: Any, timeout: float | None = None
    ) -> Result:
        self.submit(method, *arguments)
        return self.result(timeout)

    def submit(self, method: Callable[..., Any], *arguments: Any) -> None:
        """Queue `method(held, *arguments)`."""
        if not self._kill.alive:
            self._start()
        with contextlib.suppress(OSError):  # `result` reports a death
            self._connection.send((method, arguments))

    def result(self, timeout: float | None = None) -> Any:
        """That of the oldest call not yet collected."""
        try:
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            self.close()
            raise CallTimedOut(f"{self._name} was ended after {timeout:g} s") from None
        if reply is None:
            self.close()
            raise CallFailed(
                f"the process of {self._name} died, with status {self._process.returncode}"
            )
        result, error, records = pickle.loads(reply)
        for record in records:
            logging.getLogger(record.name).handle(record)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._kill()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            program = (
                f"import sys; sys.path[:] = {sys.path!r}; "
                f"from {__name__} import _serve; _serve({theirs.fileno()})"
            )
            # Its own session, so that Ctrl-C is ours to handle and its children can be ended too.
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._kill = weakref.finalize(self, _kill_session, self._process)
        self._connection = Connection(ours.detach())
        self._replies: queue.Queue[bytes | None] = queue.Queue()
        threading.Thread(
            target=_collect, args=(self._connection, self._replies), daemon=True
        ).start()
        try:
            self.call(self._build)
        except BaseException:
            self.close()
            raise


class InProcess(Generic[Held]):
    """A `Worker`'s methods, for work that need not overlap. A call runs when it is collected."""

    def __init__(self, build: Callable[[], Held]) -> None:
        self._held, self._calls = build(), deque[Callable[[], Any]]()

    def call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        return method(self._held, *arguments)

    def submit(self, method: Callable[..., Any], *arguments: Any) -> None:
        self._calls.append(lambda: self.call(method, *arguments))

    def result(self) -> Any:
        return self._calls.popleft()()

    def close(self) -> None:
        self._held.close()  # type: ignore[attr-defined]


def _collect(connection: Connection, replies: queue.Queue[bytes | None]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            replies.put(connection.recv_bytes())
    replies.put(None)


def _kill_session(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _serve(descriptor: int) -> None:
    """The worker's main program. The first call builds the object."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    exit_when_a_thread_crashes()
    os.set_inheritable(descriptor, False)
    connection, held = Connection(descriptor), list[Any]()
    os.register_at_fork(after_in_child=connection.close)  # or a fork would hide our death
    records: queue.Queue[logging.LogRecord] = queue.Queue()
    logger = logging.getLogger("megatron_rl")
    logger.propagate, logger.handlers = False, [QueueHandler(records)]
    while True:
        try:
            request = connection.recv_bytes()
        except (EOFError, OSError):
            return
        result = error = None
        try:
            with contextlib.nullcontext() if held else without_collection():
                method, arguments = pickle.loads(request)
            result = method(*held, *arguments)
            if not held:
                held, result = [result], None
        except (UserError, RunError) as raised:
            error = raised
        except Exception:
            error = CallFailed(traceback.format_exc().rstrip())
        sys.stdout.flush()
        connection.send((result, error, [records.get() for _ in range(records.qsize())]))
