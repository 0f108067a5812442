"""The order in which a run takes one task's prompts, and the prompts that sit out of a pass."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.orchestrator.cursor import CursorState, DataCursor, state_from_checkpoint
from megatron_rl.rollout.task import Task
from megatron_rl.runtime.hooks import of_task
from megatron_rl.runtime.seeds import Seeds, shuffled_order
from megatron_rl.sources.prompts import Prompt

log = logging.getLogger(__name__)

_NEVER = -1


class Chosen(NamedTuple):
    """A prompt that a run has chosen for one group."""

    task: str
    position: int
    """The position counts the task's rows over all passes. The group's seeds follow from it."""
    prompt_index: int
    """The index identifies the prompt within the task's data."""
    pass_number: int
    prompt: Prompt


class NotScoredYet(Exception):
    """Raised if it is not yet known whether a prompt sits out, as its last group is unfinished."""

    def __init__(self, task: str, index: int) -> None:
        self.prompt_key = (task, index)


class OrderState(NamedTuple):
    """All that a checkpoint needs in order to continue one task's order."""

    cursor: CursorState
    flat_in_pass: np.ndarray | None = None
    """This has, for each prompt, the pass of its last group if that group was flat, or else -1."""
    full_pass: int = _NEVER
    """The latest pass that took every prompt, because all of them would have sat out."""

    def for_checkpoint(self) -> dict[str, Any]:
        """Return the state as JSON values."""
        saved: dict[str, Any] = {"data_cursor": self.cursor._asdict()}
        if self.flat_in_pass is not None:
            indices = np.flatnonzero(self.flat_in_pass != _NEVER)
            passes = self.flat_in_pass[indices]
            saved["flat_prompts"] = {"indices": indices.tolist(), "passes": passes.tolist()}
            saved["full_pass"] = self.full_pass
        return saved


class PromptOrder:
    """Passes over one task's prompts, and skips those that `data.skip_flat_passes` lets sit out.

    A group is flat if its scored episodes all have the same reward. Whether a prompt sits out is
    decided when a pass reaches it. So only a prompt that comes up again while its last group is
    still being played has to wait, and the order never depends on timing.

    Args:
        task: The task, whose prompts must already be limited to their final length.
        progress: What `OrderState.for_checkpoint` returned, or None to start at the beginning.
    """

    def __init__(self, task: Task, progress: Mapping[str, Any] | None) -> None:
        self._task = task
        self._passes_to_sit_out = task.config.data.skip_flat_passes
        sizes = {"prompts": len(task.prompts)}
        state = state_from_checkpoint(progress, sizes) if progress else None
        self.cursor = DataCursor(sizes, self._shuffle if task.config.data.shuffle else None, state)
        self._may_skip = task.prompts.may_skip or self._passes_to_sit_out > 0
        self._unscored: set[int] = set()
        self._full_pass = _NEVER
        self._flat_in_pass: np.ndarray | None = None
        if self._passes_to_sit_out:
            self._restore_flat_prompts(progress or {})
        self.left_out = 0
        """This counts the prompts that `take` has skipped for being too long or malformed."""
        self.sat_out = 0
        """This counts the prompts that `take` has skipped because of `data.skip_flat_passes`."""

    @property
    def state(self) -> OrderState:
        """Return the place in the data. Add the flat prompts with `with_flat_prompts`."""
        return OrderState(self.cursor.state, full_pass=self._full_pass)

    def with_flat_prompts(self, state: OrderState) -> OrderState:
        """Add the groups that have been recorded so far to an earlier `state`."""
        if self._flat_in_pass is None:
            return state
        return state._replace(flat_in_pass=self._flat_in_pass.copy())

    def take(self, count: int) -> list[Chosen]:
        """Take up to `count` prompts from the current pass, or from the next if it has none left.

        The list is empty only if all the rows that were left of a pass had to be skipped.

        Raises:
            NotScoredYet: Nothing was taken. Try again after that prompt's group is recorded.
        """
        cursor = self.cursor
        if not cursor.left_in_pass:
            cursor.start_next_pass()
        start = cursor.state
        sitting_out: list[int] = []

        def load(index: int) -> tuple[int, Prompt] | None:
            if self._sits_out(index):
                sitting_out.append(index)
                return None
            prompt = self._task.prompts.get(index)
            return None if prompt is None else (index, prompt)

        items = cursor.take(count, load, self._may_skip)
        if not items and sitting_out and start.position == start.pass_start:
            log.warning(
                f"every prompt{of_task(self._task.name)} would sit out of pass "
                f"{start.pass_number + 1} (data.skip_flat_passes), so that pass takes all of them"
            )
            cursor.state = start
            self._full_pass = start.pass_number
            return self.take(count)
        self.sat_out += len(sitting_out)
        self.left_out += cursor.state.position - start.position - len(items) - len(sitting_out)
        return [self._choose(position, *item) for position, item in items.items()]

    def record(self, chosen: Chosen, rewards: list[float]) -> None:
        """Record a group's rewards, with NaN for an unscored episode. Keep the order of `take`."""
        if self._flat_in_pass is not None:
            scored = [reward for reward in rewards if not np.isnan(reward)]
            is_flat = len(scored) > 1 and min(scored) == max(scored)
            self._flat_in_pass[chosen.prompt_index] = chosen.pass_number if is_flat else _NEVER
            self._unscored.remove(chosen.prompt_index)

    def forget(self, chosen: Chosen, saved: OrderState) -> None:
        """Count a recorded group as not flat after all, both here and in its step's state."""
        for flat_in_pass in (self._flat_in_pass, saved.flat_in_pass):
            if flat_in_pass is not None and flat_in_pass[chosen.prompt_index] == chosen.pass_number:
                flat_in_pass[chosen.prompt_index] = _NEVER

    def _choose(self, position: int, index: int, prompt: Prompt) -> Chosen:
        name = self._task.name
        pass_number = self.cursor.state.pass_number
        if self._passes_to_sit_out:
            self._unscored.add(index)
        if name:
            # The origin becomes the group's id, and one step may hold a row more than once.
            prompt = replace(prompt, origin=f"{prompt.origin} ({name}, pass {pass_number + 1})")
        return Chosen(name, position, index, pass_number, prompt)

    def _sits_out(self, index: int) -> bool:
        if self._flat_in_pass is None:
            return False
        if index in self._unscored:
            raise NotScoredYet(self._task.name, index)
        pass_number = self.cursor.state.pass_number
        flat_in = self._flat_in_pass[index]
        if flat_in == _NEVER or pass_number == self._full_pass:
            return False
        return bool(pass_number <= flat_in + self._passes_to_sit_out)

    def _restore_flat_prompts(self, progress: Mapping[str, Any]) -> None:
        self._flat_in_pass = np.full(len(self._task.prompts), _NEVER, np.int32)
        self._full_pass = progress.get("full_pass", _NEVER)
        if saved := progress.get("flat_prompts"):
            indices = np.array(saved["indices"], np.int64)
            exists = indices < len(self._flat_in_pass)  # The data may have shrunk.
            self._flat_in_pass[indices[exists]] = np.array(saved["passes"], np.int32)[exists]

    def _shuffle(self, size: int, pass_number: int, file: int) -> np.ndarray:
        # Tasks that share a file must not take its rows in the same order.
        name = self._task.name
        task_seed = [Seeds().of(name)] if name else []
        return shuffled_order(size, self._task.config.seed, pass_number, *task_seed)
