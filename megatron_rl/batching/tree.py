"""Packing sequences into a prefix tree.

Sorted sequences are already a depth-first walk of their trie: each shares some prefix with
the one before, and adds the rest as new nodes.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.data.pack import Pack, joined
from megatron_rl.data.sample import common_length
from megatron_rl.data.sampling_mask import SamplingMask


def in_tree_order(sequences: Iterable[TrainingSequence]) -> list[TrainingSequence]:
    return sorted(sequences, key=lambda sequence: sequence.token_bytes)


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
    branches = [s.inputs[skip:] for s, skip in zip(sequences, shared, strict=True)]
    routes = [
        s.routes[skip:] for s, skip in zip(sequences, shared, strict=True) if s.routes is not None
    ]
    spans = [span for sequence in sequences for span in sequence.target_spans()]
    # A group's estimator gives a sample one advantage, which is broadcast over its targets.
    uniform = [n for n in columns if all(s.per_target[n].strides == (0,) for s in sequences)]
    return Pack(
        size=sum(map(len, branches)),
        branches=branches,
        lengths=np.array([len(s.inputs) for s in sequences], dtype=np.int64),
        shared=shared,
        target_counts=np.array([len(s.trainable_positions) for s in sequences], dtype=np.int64),
        trace_slots=np.array([s.trace_slot for s in sequences], dtype=np.int64),
        last_tokens=np.array([s.tokens[-1] for s in sequences], dtype=np.int64),
        target_spans=np.array(spans, dtype=np.int32).reshape(-1, 2),
        per_target={
            name: [s.per_target[name].astype(np.float32, copy=False) for s in sequences]
            for name in columns
            if name not in uniform
        },
        per_sample={
            name: np.array([s.per_target[name][0] for s in sequences], dtype=np.float32)
            for name in uniform
        },
        groups=np.array([s.group for s in sequences], dtype=np.int64),
        sampling_mask=_join_masks(sequences),
        routes=np.concatenate(routes) if routes else None,
    )


def join_column(sequences: Sequence[TrainingSequence], name: str) -> np.ndarray:
    """One per-target column of a pack, in the order of its targets."""
    return joined([sequence.per_target[name] for sequence in sequences], np.float32)


def _join_masks(sequences: Sequence[TrainingSequence]) -> SamplingMask | None:
    if all(sequence.sampling_mask is None for sequence in sequences):
        return None
    return SamplingMask.joined(
        s.sampling_mask or SamplingMask.unrestricted(len(s.trainable_positions)) for s in sequences
    )
