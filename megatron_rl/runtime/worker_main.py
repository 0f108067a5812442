"""The main program of a worker process: build one object, and run its methods on request.

`Worker` in `worker.py` is the other end. It calls the process that started the worker the owner.
"""

import contextlib
import faulthandler
import functools
import inspect
import logging
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future
from logging.handlers import QueueHandler
from typing import Any

from megatron_rl.runtime.channel import Channel
from megatron_rl.runtime.ending import exit_when_a_thread_crashes
from megatron_rl.runtime.errors import CallFailed, RunError, UserError
from megatron_rl.runtime.event_loop import EventLoop
from megatron_rl.runtime.imports import without_collection

# A message with this number is a log record. Calls are numbered from 1.
LOG_RECORD = 0
# On this signal, a worker writes the stacks of its threads to the owner.
DUMP_STACK_SIGNAL = signal.SIGUSR2


def start_call(loop: EventLoop, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Start an `async` method on the event loop, or queue a plain method for the main thread."""
    if inspect.iscoroutinefunction(method):
        return loop.start(method, *arguments)
    return loop.add_job(method, *arguments)


def serve(channel_fd: int, stack_fd: int, only_async: bool) -> None:
    """Answer the owner's calls until the channel closes. The first call builds the object.

    Args:
        channel_fd: The socket on which calls arrive and results go back.
        stack_fd: The socket that receives the stacks of all threads on `DUMP_STACK_SIGNAL`.
        only_async: Whether the event loop runs on the main thread, in place of plain methods.
    """
    faulthandler.register(DUMP_STACK_SIGNAL, stack_fd)
    # A thread of users' code may crash. If a call waits for that thread, the call times out.
    exit_when_a_thread_crashes(only_ours=True)
    os.set_inheritable(channel_fd, False)
    channel = Channel(socket.socket(fileno=channel_fd))
    logger = logging.getLogger("megatron_rl")
    logger.propagate = False
    logger.handlers = [_ForwardingHandler(channel)]
    loop = EventLoop(start_thread=not only_async)

    server = _CallServer(channel, loop)
    server.build_object(*channel.receive())
    channel.listen(server.start_call, on_end=lambda: os._exit(0))
    if only_async:
        loop.run()
    else:
        loop.wait(Future())


class _CallServer:
    """Holds the worker's object, and sends each call's `(result, error)` back to the owner."""

    def __init__(self, channel: Channel, loop: EventLoop) -> None:
        self._channel = channel
        self._loop = loop

    def build_object(self, number: int, request: bytes) -> None:
        self._reply(number, functools.partial(self._build, request))

    def start_call(self, number: int, request: bytes) -> None:
        outcome: Future[Any] = Future()
        try:
            method, arguments = pickle.loads(request)
            outcome = start_call(self._loop, method, self._object, *arguments)
        except Exception as error:
            outcome.set_exception(error)
        outcome.add_done_callback(lambda finished: self._reply(number, finished.result))

    def _build(self, request: bytes) -> None:
        with without_collection():  # Unpickling the constructor imports its modules.
            constructor, _ = pickle.loads(request)
        self._object = constructor()

    def _reply(self, number: int, get_result: Callable[[], Any]) -> None:
        # Workers are ended with SIGKILL, which would lose whatever the call has printed.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        try:
            self._channel.send(number, (get_result(), None), can_wait=True)
        except (UserError, RunError) as error:
            self._channel.send(number, (None, error))
        except BaseException as error:
            self._channel.send(number, (None, CallFailed.from_exception(error)))


class _ForwardingHandler(QueueHandler):
    """Sends log records to the owner, which handles them as if it had logged them itself."""

    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send(LOG_RECORD, record)
