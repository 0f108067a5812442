"""The display of a run's progress: live on a terminal, and one plain line per step elsewhere."""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from megatron_rl.runtime.messages import escape_control_codes

# The seconds per step, and so the time left, are averaged over this many recent steps.
RECENT_STEPS = 20


class Progress:
    """The display of a run's progress on the standard output. Use it as a context manager.

    A terminal gets a live line with a progress bar, and a file or a pipe gets one line per step.
    If the output is closed during the run, later writes are dropped and raise no error.

    Args:
        completed_steps: The number of steps that are already done, as after a resume.
        steps: The total number of steps in the run.
        console: The rich console to print to. By default, it is the standard output.
    """

    def __init__(self, completed_steps: int, steps: int, console: Console | None = None) -> None:
        self._console = console or Console(highlight=False, markup=False, soft_wrap=True)
        self._completed = completed_steps
        self._steps = steps
        self._live = (
            Live(console=self._console, auto_refresh=False) if self._console.is_terminal else None
        )
        self._step_end_times = deque([time.monotonic()], maxlen=RECENT_STEPS + 1)
        self.is_closed = False
        """This becomes true when a write fails, because a pipe closed or a terminal hung up."""

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
            self._draw(f"step {self._completed}/{self._steps}")
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with self._ignoring_closed_output():
                self._live.stop()

    def say(self, text: str) -> None:
        """Print a line of text above the live display, with its control characters escaped."""
        with self._ignoring_closed_output():
            self._console.print(escape_control_codes(text), markup=False)

    def restart_clock(self) -> None:
        """Start timing the first step from now, so that start-up does not count as part of it."""
        self._step_end_times[-1] = time.monotonic()

    def show(self, metrics: dict[str, float], steps: int) -> None:
        """Show a finished step's reward, its kept tokens, the speed and the estimated time left.

        Args:
            metrics: The step's metrics, as they are written to `metrics.jsonl`.
            steps: The total number of steps in the run, which may have changed since the last call.
        """
        self._completed = int(metrics["step"])
        self._steps = steps
        times = self._step_end_times
        times.append(time.monotonic())
        seconds_per_step = (times[-1] - times[0]) / (len(times) - 1)
        time_left = timedelta(seconds=round(seconds_per_step * (self._steps - self._completed)))
        line = "  ".join(
            [
                f"step {self._completed}/{self._steps}",
                _main_metric(metrics),
                f"kept {metrics['kept_tokens']:,}/{metrics['trainable_tokens']:,}",
                f"{metrics['tokens_per_second']:,.0f} tok/s",
                f"{seconds_per_step:.1f} s/step",
                f"{time_left} left",
            ]
        )
        if self._live:
            self._draw(line)
        else:
            self.say(line)

    def _draw(self, line: str) -> None:
        assert self._live is not None
        bar = ProgressBar(total=self._steps, completed=self._completed, width=len(line))
        with self._ignoring_closed_output():
            self._live.update(Group(Text(line), bar), refresh=True)

    @contextlib.contextmanager
    def _ignoring_closed_output(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SystemExit):  # rich raises SystemExit on a broken pipe.
            self.is_closed = True
            self._console.quiet = True
            # Python flushes the standard output when it exits, and that would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _main_metric(metrics: dict[str, float]) -> str:
    """Format the mean reward. A run without one shows its KL to the teacher, or else its loss."""
    for name in ("reward_mean", "distillation/kl"):
        if math.isfinite(metrics.get(name, math.nan)):
            return f"{name.removesuffix('_mean')} {metrics[name]:.3f}"
    loss = f"loss {metrics['loss']:.3f}"
    return f"{loss}  accuracy {metrics['dpo/accuracy']:.2f}" if "dpo/accuracy" in metrics else loss
