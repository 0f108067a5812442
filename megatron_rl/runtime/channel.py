"""Numbered messages between two processes, for which neither side ever waits."""

import contextlib
import queue
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle


class Channel:
    """A message arrives still pickled, so that one that cannot be read fails only its own call."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: queue.SimpleQueue[tuple[int, bytes] | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, number: int, message: Any) -> None:
        self._outbox.put((number, cloudpickle.dumps(message)))

    def receive(self) -> tuple[int, bytes]:
        return int.from_bytes(self._connection.recv_bytes()), self._connection.recv_bytes()

    def listen(self, on_message: Callable[[int, bytes], None], on_end: Callable[[], None]) -> None:
        """Call these on a thread, until the other process has ended."""

        def read() -> None:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    on_message(*self.receive())
            self._outbox.put(None)
            on_end()

        threading.Thread(target=read, daemon=True).start()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports the other's end
            for number, data in iter(self._outbox.get, None):
                self._connection.send_bytes(number.to_bytes(8))
                self._connection.send_bytes(data)
