"""A micro-batch on its way from the loader to a rank: a prefix tree, in depth-first order."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron_rl.data.sampling_mask import SamplingMask

# FlexAttention's block, to which each rank's tokens are padded on a GPU.
GPU_BLOCK = 128


class Tree(NamedTuple):
    """Position q attends to k exactly when k <= q < subtree_end[k]."""

    tokens: np.ndarray
    depth: np.ndarray
    """Each token's position within its own sequence."""
    subtree_end: np.ndarray
    target_position: np.ndarray
    """For each target, the position whose output scores it. Targets may share one."""
    target_token: np.ndarray
    target_sample: np.ndarray

    def samples_through(self) -> np.ndarray:
        """For each position, how many samples have it. A sample ends at its last target."""
        is_last = np.diff(self.target_sample, append=-1) != 0
        ends = np.sort(self.target_position[is_last])
        return ends.searchsorted(self.subtree_end) - ends.searchsorted(np.arange(len(self.depth)))


@dataclass
class Pack:
    """A micro-batch as the loader sends it. With no samples, it is a filler.

    One process packs for all ranks, so whatever a rank can work out for itself is left to it.
    """

    size: int
    """Positions, padding included."""
    branches: list[np.ndarray]
    """The inputs that each sample adds. Joined, they are the tree in depth-first order."""
    lengths: np.ndarray
    """[samples]: the number of inputs."""
    shared: np.ndarray
    """[samples]: how many of them the sample before has already placed."""
    target_counts: np.ndarray
    """[samples]."""
    trace_slots: np.ndarray
    """[samples]. See `TrainingSequence`."""
    last_tokens: np.ndarray
    """[samples]: each one's last target. Its other targets are also among its inputs."""
    target_spans: np.ndarray
    """[runs of targets, 2], sample by sample: the depth that scores the first, and how many."""
    per_target: dict[str, list[np.ndarray]]
    """Each column's part for each sample."""
    per_sample: dict[str, np.ndarray]
    """Columns that are the same for all of a sample's targets."""
    groups: np.ndarray
    """[samples]: each one's group, numbered within the step."""
    sampling_mask: SamplingMask | None
    """Of the targets."""
    routes: np.ndarray | None
    """[tokens, MoE layers, choices]."""

    @property
    def filled(self) -> int:
        """Positions that are not padding."""
        return sum(map(len, self.branches))

    def columns(self) -> dict[str, np.ndarray]:
        """Each is [targets]."""
        spread = {name: each.repeat(self.target_counts) for name, each in self.per_sample.items()}
        return spread | {name: joined(parts, np.float32) for name, parts in self.per_target.items()}

    def tree(self) -> Tree:
        """Spell the tree out."""
        tokens = np.pad(joined(self.branches, np.int64), (0, self.size - self.filled))
        first_depth, run = self.target_spans.T
        target_depth = np.arange(run.sum()) + (first_depth - run.cumsum() + run).repeat(run)
        # Padding is one more sequence, which shares nothing and has no targets.
        lengths = np.append(self.lengths, self.size - self.filled)
        counts = np.append(self.target_counts, 0)
        depth = np.empty(self.size, dtype=np.int64)
        subtree_end = np.full(self.size, self.size, dtype=np.int64)
        target_position, target_token = np.empty((2, len(target_depth)), dtype=np.int64)
        path = np.empty(0, dtype=np.int64)  # the positions from the root to the latest node
        start = first_target = 0
        samples = zip(lengths, [*self.shared, 0], counts, [*self.last_tokens, 0], strict=True)
        for length, shared, count, last_token in samples:
            subtree_end[path[shared:]] = start
            stop = start + length - shared
            depth[start:stop] = np.arange(shared, length)
            path = np.concatenate([path[:shared], np.arange(start, stop)])
            targets = slice(first_target, first_target + count)
            scoring = target_depth[targets]
            target_position[targets] = path[scoring]
            target_token[targets] = np.append(tokens[path[scoring[:-1] + 1]], last_token)
            start, first_target = stop, targets.stop
        target_sample = np.arange(len(counts)).repeat(counts)
        return Tree(tokens, depth, subtree_end, target_position, target_token, target_sample)


def joined(parts: list[np.ndarray], dtype: type) -> np.ndarray:
    """Also of no parts."""
    return np.concatenate([np.empty(0, dtype), *parts], dtype=dtype)
