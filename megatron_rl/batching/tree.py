"""Pack sequences into a prefix tree, in which a shared prefix is computed once.

Sorted sequences are already a depth-first walk of their trie. Each sequence shares some prefix with
the one before it, and adds its remaining tokens as new nodes.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter, methodcaller
from typing import NamedTuple

import numpy as np

from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.data.pack import Pack, concatenate_arrays
from megatron_rl.data.placed_images import PlacedImage
from megatron_rl.data.sample import common_prefix_length
from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.data.top_tokens import TopTokens
from megatron_rl.data.trunk import TrunkRole

# Sorting compares this many tokens of each sequence at a time.
_TOKENS_PER_SORT_KEY = 8192


class PlannedPack(NamedTuple):
    """A packed micro-batch, with the sequences that it was built from, in the same order."""

    pack: Pack
    sequences: list[TrainingSequence]


def in_tree_order(sequences: Iterable[TrainingSequence]) -> list[TrainingSequence]:
    """Sort sequences by tokens and images, so that those with a common prefix are neighbours.

    The order is that of `key_bytes`, and the sort is stable. The whole keys of a long episode's
    turns would not fit in memory together. So sequences are sorted by their first tokens, those
    that tie are sorted by their next tokens, and so on.
    """
    ordered = list(sequences)
    # Each entry is a range of `ordered`, and the number of leading tokens in which it ties.
    ties = [(0, len(ordered), 0)]
    while ties:
        first, last, depth = ties.pop()
        next_depth = depth + _TOKENS_PER_SORT_KEY
        sort_key = methodcaller("key_bytes_between", depth, next_depth)
        # Neighbours with equal keys, such as an episode's turns, keep only one copy of the key.
        runs = [(key, list(run)) for key, run in groupby(ordered[first:last], sort_key)]
        runs.sort(key=itemgetter(0))
        for key, equal_runs in groupby(runs, itemgetter(0)):
            tied = [sequence for _, run in equal_runs for sequence in run]
            ordered[first : first + len(tied)] = tied
            if key and len(tied) > 1:
                ties.append((first, first + len(tied), next_depth))
            first += len(tied)
    return ordered


def shared_lengths(sequences: Sequence[TrainingSequence]) -> np.ndarray:
    """Return how many input tokens each sequence shares with the one before it, as [sequences]."""
    shared = np.zeros(len(sequences), dtype=np.int64)
    keys = (sequence.input_keys for sequence in sequences)
    for index, (previous, current) in enumerate(pairwise(keys), 1):
        shared[index] = common_prefix_length(previous, current)
    return shared


def build_pack(
    sequences: Sequence[TrainingSequence], shared: np.ndarray, columns: Sequence[str]
) -> Pack:
    """Pack sequences into one micro-batch, without padding.

    Args:
        sequences: The sequences, as `in_tree_order` sorts them.
        shared: How many input tokens each sequence shares with the one before it, [sequences].
        columns: The names of the per-target columns to include, such as `"advantages"`.
    """
    branches = list(map(TrainingSequence.inputs_from, sequences, shared.tolist()))
    routes = [
        sequence.routes[skip:]
        for sequence, skip in zip(sequences, shared, strict=True)
        if sequence.routes is not None
    ]
    tops = [sequence.teacher_top for sequence in sequences if sequence.teacher_top is not None]
    spans = [span for sequence in sequences for span in sequence.target_spans()]
    # An estimator such as GRPO broadcasts one advantage over a sample, so one number is sent.
    uniform = [
        name
        for name in columns
        if all(sequence.per_target[name].strides == (0,) for sequence in sequences)
    ]
    return Pack(
        size=sum(map(len, branches)),
        branches=branches,
        lengths=np.array([sequence.input_count for sequence in sequences], dtype=np.int64),
        shared=shared,
        target_counts=np.array(
            [len(sequence.trainable_positions) for sequence in sequences], dtype=np.int64
        ),
        trace_slots=np.array([sequence.trace_slot for sequence in sequences], dtype=np.int64),
        last_tokens=np.array([sequence.response_ids[-1] for sequence in sequences], dtype=np.int64),
        target_spans=np.array(spans, dtype=np.int32).reshape(-1, 2),
        per_target={
            name: [
                sequence.per_target[name].astype(np.float32, copy=False) for sequence in sequences
            ]
            for name in columns
            if name not in uniform
        },
        per_sample={
            name: np.array(
                [sequence.per_target[name][0] for sequence in sequences], dtype=np.float32
            )
            for name in uniform
        },
        groups=np.array([sequence.group for sequence in sequences], dtype=np.int64),
        sampling_mask=_join_masks(sequences),
        routes=np.concatenate(routes) if routes else None,
        teacher_top=TopTokens.concatenate(tops) if tops else None,
        images=list(_images_in_tree(sequences, shared)),
    )


def empty_pack(columns: Sequence[str], role: TrunkRole | None = None) -> Pack:
    """Return a pack with these per-target columns and no sequences."""
    pack = build_pack([], np.zeros(0, np.int64), columns)
    pack.role = role
    return pack


def join_column(sequences: Sequence[TrainingSequence], name: str) -> np.ndarray:
    """Concatenate one per-target column of the sequences, as [targets] in float32."""
    return concatenate_arrays([sequence.per_target[name] for sequence in sequences], np.float32)


def _images_in_tree(
    sequences: Sequence[TrainingSequence], shared: np.ndarray
) -> Iterator[PlacedImage]:
    """Yield the images on each sequence's own branch, with their positions in the tree."""
    start = 0
    for sequence, skip in zip(sequences, shared.tolist(), strict=True):
        for image in sequence.placed_images:
            if image.positions[-1] >= skip:
                first = int(image.positions.searchsorted(skip))
                positions = image.positions[first:] + (start - skip)
                yield image._replace(positions=positions, first_token=first)
        start += sequence.input_count - skip


def _join_masks(sequences: Sequence[TrainingSequence]) -> SamplingMask | None:
    if all(sequence.sampling_mask is None for sequence in sequences):
        return None
    return SamplingMask.concatenate(
        sequence.sampling_mask or SamplingMask.unrestricted(len(sequence.trainable_positions))
        for sequence in sequences
    )
