"""The reasons for which a run stops early between two steps, and is saved."""

import os
import sys
import time

import psutil

from megatron_rl.config import Config
from megatron_rl.parallel.signals import StopSignals
from megatron_rl.runtime.outcome import Ending, report_ending, report_stop_file

STOP_FILE = "STOP"


class StopRequests:
    """Watches for a signal, for a stop file in `output_dir`, and for `train.max_minutes`.

    Args:
        config: The run's config.
        signals: Reports the signals that the ranks have received.
        started: The time from which `train.max_minutes` counts, as `start_of_job` gives it.
    """

    def __init__(self, config: Config, signals: StopSignals, started: float) -> None:
        self._file = config.output_dir / STOP_FILE
        self._signals = signals
        minutes = config.train.max_minutes
        self._deadline = None if minutes is None else started + 60 * minutes
        self._last_asked: float | None = None
        self._longest_step = 0.0
        report_stop_file(self._file)

    def reason(self, seconds_to_save: float) -> str | None:
        """Return why the run should stop now, or None. Call it once before each step.

        The time limit counts as reached when the longest step so far would no longer fit, together
        with the `seconds_to_save` for which the run would then wait for its checkpoints.
        """
        now = time.time()
        self._longest_step = max(self._longest_step, now - (self._last_asked or now))
        self._last_asked = now
        if name := self._signals.received():
            return name
        if self._file.exists():
            return f"the stop file {self._file}"
        latest_end = now + self._longest_step + seconds_to_save
        if self._deadline is not None and latest_end > self._deadline:
            return "train.max_minutes"
        return None

    def acknowledge(self) -> None:
        """Remove the stop file once the run is saved, so that the same command resumes it."""
        report_ending(Ending.DONE)
        self._file.unlink(missing_ok=True)


def start_of_job() -> float:
    """Return when the launch script started, which may since have restarted the ranks.

    Without such a script it is when this process started. A notebook may be days old, so there it
    is now.
    """
    if start := os.environ.get("MEGATRON_RL_JOB_START"):
        return float(start)
    is_interactive = not hasattr(sys.modules["__main__"], "__file__")
    return time.time() if is_interactive else psutil.Process().create_time()
