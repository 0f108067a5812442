"""Decide from which task each of a run's groups comes, so that all tasks keep their shares."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple


class ScheduleState(NamedTuple):
    """All that a checkpoint needs in order to continue a schedule."""

    weights: dict[str, float]
    counts: dict[str, int]
    """This is the number of groups that each task has had under these weights."""


class TaskSchedule:
    """An order of tasks in which each one's count always differs from its share by less than 1.

    A task may take the next group only if it is behind its share. Of those tasks, the one whose
    next group is due soonest takes it. That such an order exists is Tijdeman's result on the
    "chairman assignment problem". A random choice would leave small tasks out for many steps.

    Args:
        weights: Each task's positive weight, by the task's name.
        state: The state to continue from. If it has other weights, the counts start again at 0,
            since a new task would otherwise take all groups until it had caught up.
    """

    def __init__(self, weights: Mapping[str, float], state: ScheduleState | None = None) -> None:
        # Whole numbers in the same proportions keep rounding out of the comparisons.
        fractions = {name: Fraction(str(weight)) for name, weight in weights.items()}
        scale = math.lcm(*(fraction.denominator for fraction in fractions.values()))
        self._parts = {name: int(fraction * scale) for name, fraction in fractions.items()}
        self._all_parts = sum(self._parts.values())
        self._weights = dict(weights)
        if state is not None and state.weights == self._weights:
            self._counts = dict(state.counts)
        else:
            self._counts = dict.fromkeys(weights, 0)

    @property
    def state(self) -> ScheduleState:
        """Return a copy of the current state."""
        return ScheduleState(self._weights, dict(self._counts))

    def next_task(self) -> str:
        """Return the task whose turn it is. Call `count` when it has supplied its group."""
        total = sum(self._counts.values()) + 1
        behind = [
            name
            for name, count in self._counts.items()
            if count * self._all_parts < total * self._parts[name]
        ]
        return min(behind, key=lambda name: self._due_at(name, more_groups=1))

    def count(self, task: str) -> None:
        """Record that a task has supplied one group."""
        self._counts[task] += 1

    def groups_until(self, wanted: Mapping[str, int]) -> int:
        """Return an upper bound on the further groups until each task has had `wanted` more."""
        total = sum(self._counts.values())
        return max(self._due_at(name, more) - total if more else 0 for name, more in wanted.items())

    def _due_at(self, task: str, more_groups: int) -> int:
        """Return the total at which a task's share reaches its count plus `more_groups`."""
        return -(-(self._counts[task] + more_groups) * self._all_parts // self._parts[task])
