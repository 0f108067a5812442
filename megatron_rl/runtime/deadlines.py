"""The clock behind every time limit in a process.

One thread counts down all open deadlines. It counts only the time for which it was itself running,
so a job that was suspended (by Ctrl-Z or a scheduler) does not time out when it resumes.
"""

import math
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
        self._expires_at = math.inf

    def __enter__(self) -> Self:
        if self.seconds is not None:
            self.restart()
            _clock.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _clock.remove(self)

    def restart(self) -> None:
        """Give the block its whole time again, because it has made progress."""
        if self.seconds is not None:
            self._expires_at = _clock.now() + self.seconds

    def _expire(self) -> None:
        self.has_expired = True
        threading.Thread(target=self._on_expiry, daemon=True).start()


class _Clock:
    """Counts the seconds for which the process has run, and expires deadlines by that count.

    Its thread runs only while deadlines are open. A run can have tens of thousands, so the thread
    looks at them only when the earliest one may be due.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._open: set[Deadline] = set()
        self._earliest = math.inf
        self._lock = threading.RLock()
        self._is_running = False
        # This pair holds the count at the last tick, and the system's time then.
        self._last_tick = (0.0, time.monotonic())

    def now(self) -> float:
        count, system_time = self._last_tick
        return count + min(time.monotonic() - system_time, LONGEST_COUNTED_PAUSE_SECONDS)

    def add(self, deadline: Deadline) -> None:
        with self._lock:
            self._open.add(deadline)
            self._earliest = min(self._earliest, deadline._expires_at)
            if not self._is_running:
                self._is_running = True
                self._tick()
                threading.Thread(target=self._run, name="deadlines", daemon=True).start()

    def remove(self, deadline: Deadline) -> None:
        with self._lock:
            self._open.discard(deadline)

    def _tick(self) -> float:
        now = self.now()
        self._last_tick = (now, time.monotonic())
        return now

    def _run(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with self._lock:
                now = self._tick()
                if now > self._earliest:
                    self._expire_all_before(now)
                if not self._open:
                    self._is_running = False
                    return

    def _expire_all_before(self, now: float) -> None:
        for deadline in [deadline for deadline in self._open if deadline._expires_at < now]:
            self._open.remove(deadline)
            deadline._expire()
        self._earliest = min((deadline._expires_at for deadline in self._open), default=math.inf)


_clock = _Clock()
# A forked child has none of its parent's threads, and none of its deadlines.
os.register_at_fork(after_in_child=_clock.reset)
