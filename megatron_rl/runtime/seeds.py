"""Seeds that follow from what they are for, and never from the order in which they are drawn."""

import functools
import hashlib

import numpy as np


class Seeds:
    """A node in a tree of seeds, whose root is the run's."""

    def __init__(self, *path: int | str) -> None:
        self._path = path

    def within(self, *names: int | str) -> "Seeds":
        return Seeds(*self._path, *names)

    def of(self, *names: int | str) -> int:
        """Below 2**31, which every server takes."""
        name = "/".join(map(str, (*self._path, *names)))
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=4).digest()) >> 1


@functools.lru_cache(maxsize=1)
def shuffled_order(size: int, *seeds: int) -> np.ndarray:
    """The order of one pass over the data. Cached, since each step of the pass asks again."""
    return np.random.default_rng(seeds).permutation(size)
