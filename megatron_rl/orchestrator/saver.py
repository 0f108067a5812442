"""Starts a run's checkpoints one at a time, and follows each until it is whole or has failed."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.config.training import CheckpointConfig
from megatron_rl.engine.train_engine import TrainEngine
from megatron_rl.orchestrator.save_schedule import SaveSchedule
from megatron_rl.runtime.ending import is_lost_peer

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# A run warns, once, if training has waited longer than this for the previous checkpoint.
SECONDS_WORTH_A_WARNING = 60


class Saver:
    """Has the engine write checkpoints, on rank 0. At most one write is in flight at any time.

    Args:
        config: Says when and how to save.
        engine: Holds the models.
        side_files: The config and the tokenizer that every checkpoint gets a copy of.
        say: Prints a line for the user. It is also called from the thread that writes.
        saved_step: The step that the run starts after, which needs no checkpoint.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        engine: TrainEngine,
        side_files: SideFiles,
        say: Callable[[str], None],
        saved_step: int,
    ) -> None:
        self._config = config
        self._engine = engine
        self._side_files = side_files
        self._say = say
        self._schedule = SaveSchedule(config)
        self._last_step = saved_step
        self._write: Future[None] | None = None
        self._write_seconds = 0.0
        self._awaited: Future[Any] | None = None
        self._has_failed = False
        self._has_warned = False

    @property
    def seconds_to_save(self) -> float:
        """An estimate of how long the run would have to wait for its checkpoints if it stopped."""
        return self._write_seconds * (2 if self._is_writing else 1)

    def is_due(self, step: int) -> bool:
        """Return whether to save after this step. Call it once after each step."""
        # To save early would gain nothing while the previous checkpoint is still being written.
        return self._schedule.is_due(step, 0 if self._is_writing else self._write_seconds)

    def save(self, step: int, progress: dict[str, Any], in_background: bool) -> None:
        """Wait for the previous checkpoint, and then write this step's, unless it has one.

        After a write has failed, no other is tried.

        Args:
            step: The number of completed steps.
            progress: What the run needs in order to resume after that step.
            in_background: Whether training goes on. If not, this returns when the step is saved.

        Raises:
            RunError: A write has failed, which may be that of the previous checkpoint.
        """
        started = time.perf_counter()
        self.finish()
        if not self._config.every or step == self._last_step or self._has_failed:
            return
        if in_background:
            self._warn_of_long_wait(time.perf_counter() - started)
        in_background = in_background and self._config.background
        self._write = self._engine.save(step, progress, self._side_files, in_background)
        self._last_step = step
        self._schedule.restart()
        resumed = time.perf_counter()

        def announce(write: Future[None]) -> None:
            if write.exception() is None:
                self._write_seconds = time.perf_counter() - resumed
                self._say(f"saved step {step}")
            elif awaited := self._awaited:
                _pass_on(awaited, write)

        self._write.add_done_callback(announce)
        self.check()

    def wait_for(self, future: Future[Result], wait: Callable[[Future[Result]], Result]) -> Result:
        """Return a future's result by way of `wait`, or raise as soon as a write fails.

        Sampling can take an hour, and would be wasted on a run that cannot save.
        """
        awaited = Future[Result]()
        self._awaited = awaited
        future.add_done_callback(functools.partial(_pass_on, awaited))
        try:
            self.check()
            return wait(awaited)
        except Exception:
            self.check()  # All ranks must learn of a failed write.
            raise
        finally:
            self._awaited = None

    def check(self) -> None:
        """Raise the error of a write that has failed. This does not wait for one in flight."""
        if not self._is_writing:
            self.finish()

    def finish(self) -> None:
        """Wait for the write in flight, if there is one, and raise its error if it fails."""
        write = self._write
        if write is None:
            return
        self._engine.wait_for_save()
        self._write = None
        if error := write.exception():
            self._has_failed = True
            if self._engine.commands.are_possible and not is_lost_peer(error):
                self._engine.raise_save_failure()
            raise error

    @property
    def _is_writing(self) -> bool:
        return self._write is not None and not self._write.done()

    def _warn_of_long_wait(self, seconds: float) -> None:
        if seconds > SECONDS_WORTH_A_WARNING and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"training waited {seconds:.0f} s for the checkpoint of step {self._last_step}, "
                "because the next one was due: raise checkpoint.every or checkpoint.every_minutes, "
                "or put output_dir on a faster disk"
            )


def _pass_on(target: Future[Any], source: Future[Any]) -> None:
    """Give `target` the result or the error of `source`, unless it is done already."""
    with contextlib.suppress(InvalidStateError):
        try:
            target.set_result(source.result())
        except BaseException as error:
            target.set_exception(error)
