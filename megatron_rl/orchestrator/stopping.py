"""Requests to stop: a signal, a stop file or the time limit. All ranks agree between steps."""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any, Self

import psutil

from megatron_rl.parallel.control import Control

STOP_FILE = "STOP"


def start_of_job() -> float:
    """A scheduler's limit counts from the start of the process. A notebook may be days old."""
    is_interactive = not hasattr(sys.modules["__main__"], "__file__")
    return time.time() if is_interactive else psutil.Process().create_time()


class StopRequests:
    """While entered, signals only ask for a stop, so that the step can finish and be saved."""

    def __init__(
        self, output_dir: Path, max_minutes: float | None, started: float, control: Control
    ) -> None:
        self._file, self._control = output_dir / STOP_FILE, control
        self._deadline = None if max_minutes is None else started + 60 * max_minutes
        self._signal: str | None = None
        self._handlers: dict[int, Any] = {}
        self._last_asked: float | None = None
        self._longest_step = 0.0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            ignores_hang_up = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # under nohup
            hang_up = [] if ignores_hang_up else [signal.SIGHUP]
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *hang_up):
                self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def agreed(self, output_is_closed: bool) -> str | None:
        """The reason to stop, the same on every rank. Ask once before each step."""
        reason = self._signal or (self._loader_reason() if self._control.rank == 0 else None)
        if output_is_closed:
            reason = reason or "the closing of its output"
        # A signal may reach one rank alone, and the others would then wait for it in the step.
        return next(filter(None, self._control.all_gather(reason)), None)

    def acknowledge(self) -> None:
        """Remove the stop file once the run is saved, so that the same command resumes."""
        self._control.on_rank_zero(lambda: self._file.unlink(missing_ok=True))

    def _loader_reason(self) -> str | None:
        now = time.time()
        self._longest_step = max(self._longest_step, now - (self._last_asked or now))
        self._last_asked = now
        if self._file.exists():
            return f"the stop file {self._file}"
        if self._deadline is not None and now + self._longest_step > self._deadline:
            return "train.max_minutes"
        return None

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self._signal = signal.Signals(number).name
        if self._control.rank == 0 and number == signal.SIGINT:
            with contextlib.suppress(OSError):
                os.write(2, b"stopping after this step\n")
        # A second Ctrl-C does not wait. Under torchrun, one Ctrl-C can arrive twice.
        if number == signal.SIGINT and self._control.size == 1:
            signal.signal(number, signal.default_int_handler)
