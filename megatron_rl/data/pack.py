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
    target_sample: np.ndarray

    def samples_through(self) -> np.ndarray:
        """For each position, how many samples have it. A sample ends at its last target."""
        is_last = np.diff(self.target_sample, append=-1) != 0
        ends = np.sort(self.target_position[is_last])
        return ends.searchsorted(self.subtree_end) - ends.searchsorted(np.arange(len(self.depth)))


@dataclass
class Pack:
    """A micro-batch as the loader sends it. With no samples, it is a filler."""

    size: int
    """Positions, padding included."""
    tokens: np.ndarray
    """Each distinct prefix's last token, in depth-first order."""
    lengths: np.ndarray
    """[samples]: the number of inputs."""
    shared: np.ndarray
    """[samples]: how many of them the sample before has already placed."""
    target_counts: np.ndarray
    """[samples]."""
    trace_slots: np.ndarray
    """[samples]. See `TrainingSequence`."""
    target_depth: np.ndarray
    """[targets], sample by sample."""
    target_token: np.ndarray
    per_target: dict[str, np.ndarray]
    groups: np.ndarray
    """[samples]: each one's group, numbered within the step."""
    sampling_mask: SamplingMask | None
    """Of the targets."""
    routes: np.ndarray | None
    """[tokens, MoE layers, choices]."""

    def tree(self) -> Tree:
        """Spell the tree out. Done by the rank that trains on it, to spare the loader."""
        # Padding is one more sequence, which shares nothing and has no targets.
        lengths = np.append(self.lengths, self.size - len(self.tokens))
        counts = np.append(self.target_counts, 0)
        depth = np.empty(self.size, dtype=np.int64)
        subtree_end = np.full(self.size, self.size, dtype=np.int64)
        target_position = np.empty(len(self.target_depth), dtype=np.int64)
        path = np.empty(0, dtype=np.int64)  # the positions from the root to the latest node
        start = first_target = 0
        for length, shared, count in zip(lengths, [*self.shared, 0], counts, strict=True):
            subtree_end[path[shared:]] = start
            stop = start + length - shared
            depth[start:stop] = np.arange(shared, length)
            path = np.concatenate([path[:shared], np.arange(start, stop)])
            targets = slice(first_target, first_target + count)
            target_position[targets] = path[self.target_depth[targets]]
            start, first_target = stop, targets.stop
        tokens = np.pad(self.tokens, (0, self.size - len(self.tokens))).astype(np.int64)
        samples = np.repeat(np.arange(len(counts)), counts)
        return Tree(tokens, depth, subtree_end, target_position, samples)
