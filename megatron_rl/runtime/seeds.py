"""Derive seeds from what they are for, so that they never depend on the order of their use."""

import functools
import hashlib

import numpy as np


class Seeds:
    """A family of seeds, identified by a path of names that starts with the run's seed.

    Each seed is a hash of its full path. The same path gives the same seed in every process and
    after every resume.

    Example:
        group_seeds = Seeds(config.seed, "train").within(17)
        seed = group_seeds.of("reset")  # This equals Seeds(config.seed).of("train", 17, "reset").
    """

    def __init__(self, *path: int | str) -> None:
        self._path = path

    def within(self, *names: int | str) -> "Seeds":
        """Return the family of seeds whose path is this one's, followed by `names`."""
        return Seeds(*self._path, *names)

    def of(self, *names: int | str) -> int:
        """Return the seed for this family's path followed by `names`.

        The seed is below 2**31, so every inference server accepts it.
        """
        path = "/".join(map(str, (*self._path, *names)))
        digest = hashlib.blake2b(path.encode(), digest_size=4).digest()
        return int.from_bytes(digest) >> 1


@functools.lru_cache(maxsize=1)
def shuffled_order(size: int, *seeds: int) -> np.ndarray:
    """Return a permutation of `range(size)` that depends only on `seeds`.

    This is the order of one pass over the data. The last result is cached, because every step of
    the pass asks for it again, so do not modify the array.
    """
    return np.random.default_rng(seeds).permutation(size)
