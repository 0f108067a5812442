"""A micro-batch as a prefix tree, in depth-first order.

Sorted sequences are already a depth-first walk of their trie: each shares some prefix with
the one before, and adds the rest as new nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from megatron_rl.packing.sequence import TrainingSequence, scoring_position


def in_tree_order(sequences: Sequence[TrainingSequence]) -> list[TrainingSequence]:
    return sorted(sequences, key=lambda sequence: sequence.inputs.tobytes())


def shared_lengths(sequences: Sequence[TrainingSequence]) -> np.ndarray:
    """How many inputs each sequence has in common with the one before it."""
    shared = np.zeros(len(sequences), dtype=np.int64)
    for index, (before, sequence) in enumerate(pairwise(sequences), 1):
        length = min(len(before.inputs), len(sequence.inputs))
        differs = before.inputs[:length] != sequence.inputs[:length]
        shared[index] = differs.argmax() if differs.any() else length
    return shared


class Tree(NamedTuple):
    """Position q attends to k exactly when k <= q < subtree_end[k]."""

    tokens: np.ndarray
    depth: np.ndarray
    """Each token's position within its own sequence."""
    subtree_end: np.ndarray
    target_position: np.ndarray
    """For each target, the position whose output scores it. Targets may share one."""
    target_sample: np.ndarray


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

    @classmethod
    def of(
        cls, sequences: Sequence[TrainingSequence], shared: np.ndarray, columns: Sequence[str]
    ) -> Self:
        tokens = _join([s.inputs[skip:] for s, skip in zip(sequences, shared, strict=True)])
        return cls(
            size=len(tokens),
            tokens=tokens,
            lengths=np.array([len(s.inputs) for s in sequences], dtype=np.int64),
            shared=shared,
            target_counts=np.array([len(s.trainable_positions) for s in sequences], dtype=np.int64),
            trace_slots=np.array([s.trace_slot for s in sequences], dtype=np.int64),
            target_depth=scoring_position(_join([s.trainable_positions for s in sequences])),
            target_token=_join([s.tokens[s.trainable_positions] for s in sequences]),
            per_target={name: join_column(sequences, name) for name in columns},
        )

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


def join_column(sequences: Sequence[TrainingSequence], name: str) -> np.ndarray:
    """One per-target column of a pack, in the order of its targets."""
    return _join([sequence.per_target[name] for sequence in sequences], np.float32)


def _join(arrays: list[np.ndarray], dtype: type = np.int32) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)
