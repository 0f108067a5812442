"""Which queries of a pass attend together, so that siblings read their prompt's keys once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from megatron_rl.data.sample import common_length

# The branch of the keys that all of a block's queries have in their context.
TRUNK = -1


class Piece(NamedTuple):
    """The last `size` tokens of a sequence, which one pass computes."""

    slots: np.ndarray
    """Of all its tokens so far."""
    size: int


class Block(NamedTuple):
    """Three arrays for the queries, and three for every key that any of them sees."""

    places: np.ndarray
    """In the pass's row."""
    depths: np.ndarray
    branches: np.ndarray
    slots: np.ndarray
    key_depths: np.ndarray
    key_branches: np.ndarray


def blocks_of(pieces: Sequence[Piece]) -> Iterator[Block]:
    """One for each piece of a prompt, and one for each run of siblings that decode a token."""
    decoding, start = {}, 0
    for slots, size in pieces:
        if size == 1:
            decoding[start] = slots
        else:
            depths, trunk = np.arange(len(slots)), np.full(len(slots), TRUNK)
            yield Block(
                start + np.arange(size), depths[-size:], trunk[-size:], slots, depths, trunk
            )
        start += size

    run: dict[int, np.ndarray] = {}
    shared = keys = 0
    for place, slots in sorted(decoding.items(), key=lambda item: item[1].tobytes()):
        common = min(shared, common_length(slots, next(iter(run.values()), slots)))
        # Each query is scored against its siblings' keys too. That may at most double the work.
        if run and keys + len(slots) - (len(run) + 1) * common > common:
            yield _of_siblings(run, shared)
            run, keys = {}, 0
        shared, keys = common if run else len(slots), keys + len(slots)
        run[place] = slots
    if run:
        yield _of_siblings(run, shared)


def _of_siblings(siblings: dict[int, np.ndarray], shared: int) -> Block:
    """`siblings` has each one's slots by its place, and their first `shared` are the same."""
    places, sequences = np.array(list(siblings)), list(siblings.values())
    lengths = np.array(list(map(len, sequences)))
    return Block(
        places=places,
        depths=lengths - 1,
        branches=places,
        slots=np.concatenate([sequences[0][:shared], *(each[shared:] for each in sequences)]),
        key_depths=np.concatenate([np.arange(shared), *(np.arange(shared, n) for n in lengths)]),
        key_branches=np.append(TRUNK, places).repeat(np.append(shared, lengths - shared)),
    )
