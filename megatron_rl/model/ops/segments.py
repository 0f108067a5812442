"""A prefix tree as recurrent layers need it: each position's ancestors, and unbranched segments."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.model.ops.permutation import Permutation


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """The host does not wait for the copy."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


class Chunks(NamedTuple):
    """Sequences cut into padded chunks: all the first chunks, then all the second, and so on."""

    source: Tensor
    """[chunks, size]: each place's token. Padding has the number after the last token's."""
    place: Tensor
    """[tokens]: the other way round."""
    counts: list[int]
    """How many sequences have a first chunk, a second, and so on."""


class Sequences:
    """Sequences that lie end to end, the longest first."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.lengths, self._device = lengths, device
        self.bounds = np.concatenate([[0], lengths.cumsum()])
        self.bounds_on_device = sent(self.bounds, device)
        self.chunks = functools.cache(self._chunks)
        self.numbered_chunks = functools.cache(self._numbered_chunks)

    def _numbered_chunks(self, size: int) -> Tensor:
        """[chunks, 2], sequence by sequence: each one's sequence, and its number within that."""
        return sent(np.argwhere(self._has_chunk(size).T), self._device)

    def _has_chunk(self, size: int) -> np.ndarray:
        return np.arange(0, self.lengths[0], size)[:, None] < self.lengths

    def _chunks(self, size: int) -> Chunks:
        number, sequence = np.nonzero(self._has_chunk(size))
        source = (self.bounds[sequence] + number * size)[:, None] + np.arange(size)
        source[source >= self.bounds[sequence + 1, None]] = self.bounds[-1]
        place = source.flatten().argsort()[: self.bounds[-1]]
        on_device = sent(source, self._device), sent(place, self._device)
        return Chunks(*on_device, np.bincount(number).tolist())


class Level(NamedTuple):
    """The segments that are equally many branchings from a root."""

    sequences: Sequences
    parents: Tensor | None
    """Each one's among the level before."""


class Segments:
    """A tree, cut wherever it branches. A state flows from each segment into its children."""

    def __init__(self, depth: np.ndarray, device: torch.device) -> None:
        """`depth` is each position's, in depth-first order."""
        size, self._device = len(depth), device
        position = np.arange(size)
        # A parent is the last position before that is one less deep. A root gets `size`.
        ranked = np.sort(depth * size + position)
        before = ranked[ranked.searchsorted((depth - 1) * size + position) - 1] % size
        self._parent = np.append(np.where(depth > 0, before, size), size)
        parent = self._parent[:-1]
        starts = np.flatnonzero((depth == 0) | (np.bincount(parent)[parent] > 1))
        lengths = np.diff(starts, append=size)
        above = np.where(depth[starts] > 0, starts.searchsorted(parent[starts], "right") - 1, -1)

        self.levels: list[Level] = []
        order, last, rank = [], np.array([-1]), np.zeros(len(starts), np.int64)
        while len(own := np.flatnonzero(np.isin(above, last))):
            last = own[np.argsort(-lengths[own], kind="stable")]
            parents = sent(rank[above[last]], device) if self.levels else None
            self.levels.append(Level(Sequences(lengths[last], device), parents))
            rank[last] = np.arange(len(last))
            order += [position[starts[each] :][: lengths[each]] for each in last]
        by_level = np.concatenate(order)
        self.by_level = Permutation(sent(by_level, device), sent(by_level.argsort(), device))
        """Reorders the tree's positions level by level."""
        self.is_one_level_in_order = len(self.levels) == 1 and bool((by_level == position).all())
        self.ancestors = functools.cache(self._ancestors)
        self.windows = functools.cache(self._windows)
        self.jumps = functools.cache(self._jumps)

    def _ancestors(self, taps: int) -> Tensor:
        """[taps - 1, positions], the furthest first. Above a root is the tree's size."""
        return sent(self._ancestors_on_host(taps), self._device)

    def _windows(self, taps: int) -> Tensor:
        """Return [positions, taps]: each position's ancestors, and then the position itself."""
        ancestors = self._ancestors_on_host(taps)
        return sent(np.column_stack([*ancestors, np.arange(ancestors.shape[1])]), self._device)

    def _jumps(self, taps: int) -> Tensor:
        """Find the ancestors that lie further back than their distance, as at a branch's start.

        The result is [3, such ancestors]: the tap, the position that it serves, and the ancestor.
        """
        ancestors = self._ancestors_on_host(taps)
        size = ancestors.shape[1]
        neighbours = np.arange(size) - np.arange(taps - 1, 0, -1)[:, None]
        tap, position = np.nonzero((ancestors != neighbours) & (ancestors < size))
        return sent(np.stack([tap, position, ancestors[tap, position]]), self._device)

    def _ancestors_on_host(self, taps: int) -> np.ndarray:
        lines = [np.arange(len(self._parent) - 1)]
        for _ in range(taps - 1):
            lines.insert(0, self._parent[lines[0]])
        return np.stack(lines)[:-1]
