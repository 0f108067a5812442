"""Packing sequences into a prefix tree.

Sorted sequences are already a depth-first walk of their trie: each shares some prefix with
the one before, and adds the rest as new nodes.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from megatron_rl.batching.sequence import TrainingSequence, scoring_position
from megatron_rl.data.pack import Pack
from megatron_rl.data.sample import common_length
from megatron_rl.data.sampling_mask import SamplingMask


def in_tree_order(sequences: Sequence[TrainingSequence]) -> list[TrainingSequence]:
    return sorted(sequences, key=lambda sequence: sequence.inputs.tobytes())


def shared_lengths(sequences: Sequence[TrainingSequence]) -> np.ndarray:
    """How many inputs each sequence has in common with the one before it."""
    shared = np.zeros(len(sequences), dtype=np.int64)
    for index, (before, sequence) in enumerate(pairwise(sequences), 1):
        shared[index] = common_length(before.inputs, sequence.inputs)
    return shared


def pack_of(
    sequences: Sequence[TrainingSequence], shared: np.ndarray, columns: Sequence[str]
) -> Pack:
    """`sequences` are in tree order, and `shared` is their `shared_lengths`."""
    tokens = _join([s.inputs[skip:] for s, skip in zip(sequences, shared, strict=True)])
    routes = [
        s.routes[skip:] for s, skip in zip(sequences, shared, strict=True) if s.routes is not None
    ]
    return Pack(
        size=len(tokens),
        tokens=tokens,
        lengths=np.array([len(s.inputs) for s in sequences], dtype=np.int64),
        shared=shared,
        target_counts=np.array([len(s.trainable_positions) for s in sequences], dtype=np.int64),
        trace_slots=np.array([s.trace_slot for s in sequences], dtype=np.int64),
        target_depth=scoring_position(_join([s.trainable_positions for s in sequences])),
        target_token=_join([s.tokens[s.trainable_positions] for s in sequences]),
        per_target={name: join_column(sequences, name) for name in columns},
        groups=np.array([s.group for s in sequences], dtype=np.int64),
        sampling_mask=_join_masks(sequences),
        routes=np.concatenate(routes) if routes else None,
    )


def join_column(sequences: Sequence[TrainingSequence], name: str) -> np.ndarray:
    """One per-target column of a pack, in the order of its targets."""
    return _join([sequence.per_target[name] for sequence in sequences], np.float32)


def _join_masks(sequences: Sequence[TrainingSequence]) -> SamplingMask | None:
    if all(sequence.sampling_mask is None for sequence in sequences):
        return None
    return SamplingMask.joined(
        s.sampling_mask or SamplingMask.unrestricted(len(s.trainable_positions)) for s in sequences
    )


def _join(arrays: list[np.ndarray], dtype: type = np.int32) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)
