"""Exchange numbered messages between two processes, without ever blocking the sender."""

import contextlib
import queue
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

_NUMBER_BYTES = 8
# A message up to this size shares a frame with its number, which halves the system calls. A larger
# one follows in a frame of its own, so that it is not copied.
_LARGEST_JOINED_BYTES = 16_000


class Channel:
    """One end of a two-way connection between processes.

    A background thread writes the messages, so `send` returns even if the other process has
    stopped reading. Messages are delivered still pickled, so that a message which cannot be
    unpickled fails only the call with its number.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: queue.SimpleQueue[tuple[int, bytes] | None] = queue.SimpleQueue()
        threading.Thread(target=self._write_messages, daemon=True).start()

    def send(self, number: int, message: Any) -> None:
        """Pickle a message with cloudpickle, and queue it for sending under this number."""
        self._outbox.put((number, cloudpickle.dumps(message)))

    def receive(self) -> tuple[int, bytes]:
        """Wait for the next message, and return its number and its pickled content."""
        frame = self._connection.recv_bytes()
        number = int.from_bytes(frame[:_NUMBER_BYTES])
        return number, frame[_NUMBER_BYTES:] or self._connection.recv_bytes()

    def listen(self, on_message: Callable[[int, bytes], None], on_end: Callable[[], None]) -> None:
        """Receive all further messages on a background thread.

        Args:
            on_message: Called with each message's number and pickled content.
            on_end: Called once, when the other process has closed the connection or died.
        """

        def read_messages() -> None:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    on_message(*self.receive())
            self._outbox.put(None)  # This ends the writing thread.
            on_end()

        threading.Thread(target=read_messages, daemon=True).start()

    def _write_messages(self) -> None:
        with contextlib.suppress(OSError):  # The reading thread reports a broken connection.
            for number, data in iter(self._outbox.get, None):
                header = number.to_bytes(_NUMBER_BYTES)
                is_small = len(data) <= _LARGEST_JOINED_BYTES
                for frame in [header + data] if is_small else [header, data]:
                    self._connection.send_bytes(frame)
