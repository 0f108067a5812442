"""A run's place in its data, which decides the prompts or groups that come next."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

Item = TypeVar("Item")
Sizes = Mapping[str, int]
"""The number of items in each file of the data, by the file's name, in the files' order."""
Shuffle = Callable[[int, int, int], np.ndarray]
"""Returns a permutation, given its length, the number of the pass and the number of the file."""


class CursorState(NamedTuple):
    """All that a checkpoint needs in order to continue from a place in the data."""

    position: int
    """The number of items that were taken or skipped, over all passes. Seeds follow from it."""
    pass_number: int
    pass_start: int
    """The position at which this pass began."""
    versions: list[tuple[int, list[tuple[str, int]]]]
    """Each size that the data has had in this pass: the items taken before it, and its files."""

    @classmethod
    def at(cls, position: int, sizes: Sizes) -> "CursorState":
        """Return the state at a position, for data that has always had these sizes."""
        total = sum(sizes.values())
        # The end of a pass belongs to that pass, so that rows which are appended next join it.
        pass_number = max(position - 1, 0) // total
        return cls(position, pass_number, pass_number * total, [(0, list(sizes.items()))])


class DataCursor:
    """Passes over the data again and again, and takes every item once in each pass.

    The order follows from the seed and the state alone, never from timing. If the data has grown
    when a run resumes, the items that were taken stay taken, and the new ones join the rest of the
    current pass. New items are assumed to be at the end of their file.

    Args:
        sizes: The data as it is now.
        shuffle: The order within each file, or None for the file's own order. Files are never
            mixed, so that only one of them has to be open.
        state: The place to continue from. By default the cursor starts at the beginning.
    """

    def __init__(self, sizes: Sizes, shuffle: Shuffle | None, state: CursorState | None) -> None:
        self._files = list(sizes.items())
        self._shuffle = shuffle
        state = state or CursorState.at(0, sizes)
        versions = list(state.versions)
        if [size for _, size in versions[-1][1]] != list(sizes.values()):
            versions.append((state.position - state.pass_start, self._files))
        self.state = state._replace(versions=versions)
        """The current place. It is replaced and never changed, so a caller may keep it."""

    @property
    def left_in_pass(self) -> int:
        """The number of items that the current pass has not yet reached."""
        return len(self._order) - (self.state.position - self.state.pass_start)

    @property
    def left_in_first_pass(self) -> int:
        """The number of items that no pass has reached yet."""
        return self.left_in_pass if self.state.pass_number == 0 else 0

    @property
    def epoch(self) -> float:
        """The number of passes that are done, counting the current one as a fraction."""
        return self.state.pass_number + 1 - self.left_in_pass / len(self._order)

    def take(
        self, count: int, load: Callable[[int], Item | None], may_skip: bool = True
    ) -> dict[int, Item]:
        """Take up to `count` items from the current pass, or from the next if this one is done.

        Args:
            count: How many items to take.
            load: Returns the item with an index, or None or an empty list if it must be skipped.
            may_skip: Whether `load` can ever do so. If it can, the cursor also moves past the
                skipped items that follow the last one, so no step is planned for those alone.

        Returns:
            The items by their position. They are fewer than `count` at the end of a pass.
        """
        if not self.left_in_pass:
            self.start_next_pass()
        items: dict[int, Item] = {}
        position = self.state.position
        for index in self._order[position - self.state.pass_start :]:
            if len(items) == count and not may_skip:
                break
            if item := load(int(index)):
                if len(items) == count:
                    break
                items[position] = item
            position += 1
        self.state = self.state._replace(position=position)
        return items

    def start_next_pass(self) -> None:
        """Begin the next pass. Call it only when the current one has no item left."""
        position = self.state.position
        self.state = CursorState(position, self.state.pass_number + 1, position, [(0, self._files)])
        del self._order

    @functools.cached_property
    def _order(self) -> np.ndarray:
        """The index of each item of this pass, with -1 for taken ones that no longer exist."""
        order = np.zeros(0, np.int64)
        old_files: list[tuple[str, int]] = []
        for taken, files in self.state.versions:
            order = _renumber(order, old_files, files)[:taken]
            is_left = np.ones(sum(size for _, size in files), bool)
            is_left[order[order >= 0]] = False
            whole_pass = self._whole_pass(files)
            order = np.concatenate([order, whole_pass[is_left[whole_pass]]])
            old_files = files
        return order

    def _whole_pass(self, files: list[tuple[str, int]]) -> np.ndarray:
        parts = []
        start = 0
        for number, (_, size) in enumerate(files):
            if self._shuffle is None:
                parts.append(np.arange(start, start + size))
            else:
                parts.append(start + self._shuffle(size, self.state.pass_number, number))
            start += size
        return np.concatenate(parts)


def state_from_checkpoint(progress: Mapping[str, Any], sizes: Sizes) -> CursorState:
    """Read the cursor's state from a checkpoint's progress.

    Checkpoints of versions 1 and 2 hold only the position, and version 2 also the data's total
    size. Any difference from today's total is then taken to lie at the end of the data.
    """
    if "data_cursor" in progress:
        return CursorState(**progress["data_cursor"])
    old_sizes = dict(sizes)
    growth = sum(sizes.values()) - progress.get("data", {}).get("groups", sum(sizes.values()))
    for name in reversed(old_sizes):
        removed = min(growth, old_sizes[name])
        old_sizes[name] -= removed
        growth -= removed
    return CursorState.at(progress["data_position"], old_sizes)


def _renumber(
    indices: np.ndarray, old_files: list[tuple[str, int]], new_files: list[tuple[str, int]]
) -> np.ndarray:
    """Translate items' indices from one version of the data to the next. Lost items become -1."""
    new_numbers = {name: number for number, (name, _) in enumerate(new_files)}
    new_starts = np.cumsum([0, *(size for _, size in new_files)])
    table = []
    for old_number, (name, old_size) in enumerate(old_files):
        # As many files as before are the same files, even if they were renamed.
        number = old_number if len(old_files) == len(new_files) else new_numbers.get(name)
        new_indices = np.full(old_size, -1)
        if number is not None:
            kept = min(old_size, new_files[number][1])
            new_indices[:kept] = new_starts[number] + np.arange(kept)
        table.append(new_indices)
    # The last entry is for the index -1, which stays -1.
    return np.concatenate([*table, [-1]])[indices]
