"""A live display on a terminal, and one plain line a step anywhere else."""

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

RECENT_STEPS = 20


class Progress:
    """Shows each step's headline, its pace and the time left, and outlives a closed output."""

    def __init__(self, completed_steps: int, steps: int, console: Console | None = None) -> None:
        self._console = console or Console(highlight=False, markup=False, soft_wrap=True)
        self._completed, self._steps = completed_steps, steps
        self._live = (
            Live(console=self._console, auto_refresh=False) if self._console.is_terminal else None
        )
        self._times = deque([time.monotonic()], maxlen=RECENT_STEPS + 1)
        self.is_closed = False
        """Its reader has gone: a pipe has closed, or a terminal has hung up."""

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
            self._draw(f"step {self._completed}/{self._steps}")
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with self._may_close():
                self._live.stop()

    def say(self, text: str) -> None:
        with self._may_close():
            self._console.print(escape_control_codes(text), markup=False)

    def restart_clock(self) -> None:
        self._times[-1] = time.monotonic()

    def show(self, metrics: dict[str, float], steps: int) -> None:
        self._completed, self._steps = int(metrics["step"]), steps
        self._times.append(time.monotonic())
        pace = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
        line = "  ".join(
            [
                f"step {self._completed}/{self._steps}",
                _headline(metrics),
                f"kept {metrics['kept_tokens']:,}/{metrics['trainable_tokens']:,}",
                f"{metrics['tokens_per_second']:,.0f} tok/s",
                f"{pace:.1f} s/step",
                f"{timedelta(seconds=round(pace * (self._steps - self._completed)))} left",
            ]
        )
        if self._live:
            self._draw(line)
        else:
            self.say(line)

    def _draw(self, line: str) -> None:
        assert self._live is not None
        bar = ProgressBar(total=self._steps, completed=self._completed, width=len(line))
        with self._may_close():
            self._live.update(Group(Text(line), bar), refresh=True)

    @contextlib.contextmanager
    def _may_close(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SystemExit):  # rich exits on a broken pipe
            self.is_closed = self._console.quiet = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or flushing at the exit would fail


def _headline(metrics: dict[str, float]) -> str:
    """The reward, or in a run with none, what should fall."""
    for name in ("reward_mean", "distillation/kl"):
        if math.isfinite(metrics.get(name, math.nan)):
            return f"{name.removesuffix('_mean')} {metrics[name]:.3f}"
    return f"loss {metrics['loss']:.3f}"
