"""The clock behind every time limit in a process.

One thread counts down all open deadlines. It counts only the time for which it was itself running,
so a job that was suspended (by Ctrl-Z or a scheduler) does not time out when it resumes.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Self

TICK_SECONDS = 0.05
# A longer pause between two ticks means that the process was suspended, and is not counted.
LONGEST_COUNTED_PAUSE_SECONDS = 1.0


class Deadline:
    """A time limit on a `with` block.

    Args:
        seconds: How long the block may take. None means no limit.
        on_expiry: Called once, on a thread of its own, if the time runs out before the block
            ends. It must make the block end: for example by killing the process that the block
            waits for, or by failing a future.

    Example:
        with Deadline(600, process.kill) as deadline:
            for line in process.stdout:
                deadline.restart()
    """

    def __init__(self, seconds: float | None, on_expiry: Callable[[], object]) -> None:
        self.seconds = seconds
        self.has_expired = False
        self._on_expiry = on_expiry
        self._elapsed = 0.0

    def __enter__(self) -> Self:
        if self.seconds is not None:
            _clock.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _clock.remove(self)

    def restart(self) -> None:
        """Give the block its whole time again, because it has made progress."""
        self._elapsed = 0.0

    def _advance(self, seconds: float) -> None:
        self._elapsed += seconds
        if self.seconds is not None and self._elapsed > self.seconds and not self.has_expired:
            self.has_expired = True
            threading.Thread(target=self._on_expiry, daemon=True).start()


class _Clock:
    """Advances the open deadlines. Its thread runs only while there are some."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._open: set[Deadline] = set()
        self._changed = threading.Condition()
        self._is_running = False

    def add(self, deadline: Deadline) -> None:
        with self._changed:
            self._open.add(deadline)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="deadlines", daemon=True).start()

    def remove(self, deadline: Deadline) -> None:
        with self._changed:
            self._open.discard(deadline)

    def _run(self) -> None:
        with self._changed:
            while self._open:
                counted = set(self._open)
                started = time.monotonic()
                self._changed.wait(TICK_SECONDS)
                seconds = min(time.monotonic() - started, LONGEST_COUNTED_PAUSE_SECONDS)
                for deadline in counted & self._open:
                    deadline._advance(seconds)
            self._is_running = False


_clock = _Clock()
# A forked child has none of its parent's threads, and none of its deadlines.
os.register_at_fork(after_in_child=_clock.reset)
