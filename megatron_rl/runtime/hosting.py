"""A worker's own side: the main program of the process that holds its object."""

import contextlib
import faulthandler
import functools
import inspect
import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import Any

from megatron_rl.runtime.channel import Channel
from megatron_rl.runtime.ending import exit_when_a_thread_crashes
from megatron_rl.runtime.errors import CallFailed, RunError, UserError
from megatron_rl.runtime.event_loop import EventLoop
from megatron_rl.runtime.imports import without_collection

# The number of a message that answers no call.
LOG_RECORD = 0
TELL_STACK = signal.SIGUSR2


def start_call(loop: EventLoop, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Start an `async` method on the loop, or queue a plain one for the main thread."""
    start: Any = loop.start if inspect.iscoroutinefunction(method) else loop.add_job
    return start(method, *arguments)


def serve(descriptor: int, stack_descriptor: int, only_async: bool) -> None:
    """The first call builds the object."""
    faulthandler.register(TELL_STACK, stack_descriptor)
    _end_with_the_owner()
    exit_when_a_thread_crashes(only_ours=True)  # users' calls have time limits
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    os.register_at_fork(after_in_child=connection.close)  # or a fork would hide our death
    channel, held = Channel(connection), list[Any]()
    logger = logging.getLogger("megatron_rl")
    logger.propagate, logger.handlers = False, [_ToOwner(channel)]
    loop = EventLoop(start_thread=not only_async)

    def reply(number: int, result: Callable[[], Any]) -> None:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        try:
            channel.send(number, (result(), None))
        except (UserError, RunError) as error:
            channel.send(number, (None, error))
        except BaseException as error:
            channel.send(number, (None, CallFailed.by(error)))

    def build(request: bytes) -> None:
        with without_collection():
            constructor, _ = pickle.loads(request)
        held.append(constructor())

    def start(number: int, request: bytes) -> None:
        outcome: Future[Any] = Future()
        try:
            method, arguments = pickle.loads(request)
            if method is None:  # asks only for a sign of life
                outcome.set_result(None)
            else:
                outcome = start_call(loop, method, held[0], *arguments)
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


def _end_with_the_owner() -> None:
    """Our input closes when the owner dies. A shell then ends us and all that we have started.

    A thread could not, while users' code holds the interpreter's lock.
    """
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.Popen(["/bin/sh", "-c", "read -r _; kill -KILL 0"], **quiet)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())


class _ToOwner(QueueHandler):
    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send(LOG_RECORD, record)
