"""Exchange numbered messages between two processes, without ever blocking the sender."""

import asyncio
import contextlib
import queue
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import cloudpickle

# A message starts with its number and with the size of its content.
_HEADER = struct.Struct("!QQ")
# Messages are written and read through buffers of this size, so that many share one system call.
_BUFFER_BYTES = 2**16


class Channel:
    """One end of a two-way connection between processes.

    A background thread writes the messages, so `send` returns even if the other process has
    stopped reading. Messages are delivered still pickled, so that a message which cannot be
    unpickled fails only the call with its number.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # Users' code may have set a default timeout for sockets.
        self._incoming = connection.makefile("rb", _BUFFER_BYTES)
        self._outbox: deque[tuple[int, bytes]] = deque()
        self._wake_writer: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._waking_loop: asyncio.AbstractEventLoop | None = None
        threading.Thread(target=self._write_messages, args=(connection,), daemon=True).start()

    def send(self, number: int, message: Any, can_wait: bool = False) -> None:
        """Pickle a message with cloudpickle, and queue it for sending under this number.

        On an event loop, a message that `can_wait` leaves at the end of the loop's iteration,
        together with the others. With thousands of episodes, waking the other process for each
        message would cost more than the episodes' own work.
        """
        self._outbox.append((number, cloudpickle.dumps(message)))
        loop = _running_loop() if can_wait else None
        if loop is None:
            self._wake_writer.put(True)
        elif loop is not self._waking_loop:
            self._waking_loop = loop
            loop.call_soon(self._end_iteration)

    def receive(self) -> tuple[int, bytes]:
        """Wait for the next message, and return its number and its pickled content."""
        number, size = _HEADER.unpack(self._read(_HEADER.size))
        return number, self._read(size)

    def listen(self, on_message: Callable[[int, bytes], None], on_end: Callable[[], None]) -> None:
        """Receive all further messages on a background thread.

        Args:
            on_message: Called with each message's number and pickled content.
            on_end: Called once, when the other process has closed the connection or died.
        """

        def read_messages() -> None:
            with contextlib.suppress(EOFError, OSError), self._incoming:
                while True:
                    on_message(*self.receive())
            self._wake_writer.put(False)  # This ends the writing thread.
            on_end()

        threading.Thread(target=read_messages, daemon=True).start()

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _end_iteration(self) -> None:
        self._waking_loop = None
        self._wake_writer.put(True)

    def _write_messages(self, connection: socket.socket) -> None:
        with (
            contextlib.suppress(OSError),  # The reading thread reports a broken connection.
            connection,
            connection.makefile("wb", _BUFFER_BYTES) as outgoing,
        ):
            while self._wake_writer.get():
                while self._outbox:
                    number, data = self._outbox.popleft()
                    outgoing.write(_HEADER.pack(number, len(data)))
                    outgoing.write(data)
                outgoing.flush()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
