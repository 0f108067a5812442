"""Decides after which steps a run writes a checkpoint."""

import time

from megatron_rl.config.training import CheckpointConfig


class SaveSchedule:
    """Combines `checkpoint.every` with `checkpoint.every_minutes`. Its clock starts at once."""

    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self.restart()

    def restart(self) -> None:
        """Start counting the minutes again, because training resumes after a checkpoint."""
        self._last_save = time.monotonic()
        self._last_step_end = self._last_save

    def is_due(self, step: int, write_seconds: float = 0) -> bool:
        """Return whether to save after this step. Call it once after each step.

        A save by the clock comes before the time is up, if another step as long as the last one
        would pass it. So a kill loses no more than `checkpoint.every_minutes` of finished steps.

        Args:
            step: The number of completed steps.
            write_seconds: How long training is expected to go on until a checkpoint is whole.
        """
        config = self._config
        now = time.monotonic()
        end_of_next_step = now + (now - self._last_step_end)
        self._last_step_end = now
        if not config.every:
            return False
        minutes = config.every_minutes
        seconds_at_risk = end_of_next_step + write_seconds - self._last_save
        is_late = minutes is not None and seconds_at_risk > 60 * minutes
        return is_late or step % config.every == 0
