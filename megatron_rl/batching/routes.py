"""One route for each prefix, so that sharing it changes nothing."""

import bisect
from collections.abc import Iterable

import numpy as np

from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.data.sample import common_length


def settle_routes(sequences: Iterable[TrainingSequence]) -> None:
    """Where they start alike and differ in their routes, the first one's stand."""
    earlier: list[TrainingSequence] = []
    keys: list[bytes] = []
    for sequence in sequences:
        key = sequence.inputs.tobytes()
        place = bisect.bisect(keys, key)
        # In sorted order, the longest match is a neighbour, whose routes are already settled.
        for neighbour in earlier[max(place - 1, 0) : place + 1]:
            assert sequence.routes is not None
            assert neighbour.routes is not None
            settled = neighbour.routes[: common_length(sequence.inputs, neighbour.inputs)]
            if not np.array_equal(settled, sequence.routes[: len(settled)]):
                sequence.routes = np.concatenate([settled, sequence.routes[len(settled) :]])
        keys.insert(place, key)
        earlier.insert(place, sequence)
