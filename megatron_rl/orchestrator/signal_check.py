"""Notices a run that is not learning, because its steps have no gradient or no data."""

import logging
from collections import Counter

from megatron_rl.orchestrator.stream import StepBatch
from megatron_rl.runtime.errors import RunError

log = logging.getLogger(__name__)

STEPS_WITHOUT_SIGNAL_TO_WARN = 5


class SignalCheck:
    """Counts the steps in a row that taught the model nothing.

    Args:
        max_empty_steps: The value of `rollout.max_empty_steps`.
    """

    def __init__(self, max_empty_steps: int) -> None:
        self._max_empty_steps = max_empty_steps
        self._steps_without_signal = 0
        self._empty_steps = 0
        self._filtered = Counter[str]()

    def add_step(self, batch: StepBatch, was_trained: bool) -> None:
        """Warn after several steps whose advantages were all 0, and count those without an update.

        Args:
            batch: The step's batch.
            was_trained: Whether the step made at least one optimizer update.
        """
        steps = 0 if batch.has_signal else self._steps_without_signal + 1
        self._steps_without_signal = steps
        if steps and steps % STEPS_WITHOUT_SIGNAL_TO_WARN == 0:
            log.warning(
                f"no learning signal for {steps} steps: every advantage is 0, "
                "so the task is too hard or too easy, or the reward does not tell responses apart"
            )
        if was_trained:
            self._empty_steps = 0
            self._filtered.clear()
        else:
            self._empty_steps += 1
            self._filtered.update(batch.filtered)

    def refuse_empty_run(self) -> None:
        """Raise a `RunError` if `rollout.max_empty_steps` steps in a row have made no update."""
        if self._empty_steps >= self._max_empty_steps:
            listed = ", ".join(f"{name}: {count}" for name, count in self._filtered.items())
            raise RunError(
                f"{self._empty_steps} steps in a row had nothing to train on "
                f"(rollout.max_empty_steps). Trajectories filtered out: {listed or 'none'}"
            )
