"""The ids that top-p or top-k left to the sampler, at each token of a response."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

_ID_LIMIT = 2**31


@dataclass(frozen=True, eq=False)
class SamplingMask:
    """A set of ids for each token, in two flat arrays."""

    ids: np.ndarray
    """The sets, end to end."""
    sizes: np.ndarray
    """[tokens]. 0 stands for the whole vocabulary."""

    @classmethod
    def of(cls, sets: Sequence[Sequence[int] | np.ndarray | None]) -> Self:
        """Raises `ValueError` or `TypeError` unless each is None, or holds ids."""
        sizes = [0 if each is None else len(each) or -1 for each in sets]
        given = np.concatenate([np.zeros(0, np.int64), *itertools.compress(sets, sizes)])
        if given.ndim != 1 or given.dtype.kind not in "if" or -1 in sizes:
            raise ValueError("not sets of ids")
        if not ((given >= 0) & (given < _ID_LIMIT) & (given == np.floor(given))).all():
            raise ValueError("not ids")
        # An id that is listed twice must count once.
        keys = np.repeat(np.arange(len(sets)), sizes) * _ID_LIMIT + given.astype(np.int64)
        keys.sort()
        tokens, ids = np.divmod(keys[np.diff(keys, prepend=-1) > 0], _ID_LIMIT)
        return cls(ids.astype(np.int32), np.bincount(tokens, minlength=len(sets)).astype(np.int32))

    @classmethod
    def unrestricted(cls, tokens: int) -> Self:
        return cls(np.zeros(0, np.int32), np.zeros(tokens, np.int32))

    @classmethod
    def joined(cls, masks: Iterable["SamplingMask"]) -> Self:
        parts: list[SamplingMask] = [cls.unrestricted(0), *masks]
        return cls(np.concatenate([m.ids for m in parts]), np.concatenate([m.sizes for m in parts]))

    def __len__(self) -> int:
        return len(self.sizes)

    def tolist(self) -> list[list[int] | None]:
        return [each.tolist() or None for each in np.split(self.ids, self.sizes.cumsum())[:-1]]

    def owners(self) -> np.ndarray:
        """For each entry of `ids`, its token."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def at(self, tokens: np.ndarray) -> "SamplingMask":
        """The sets of these tokens, whose indices rise."""
        if len(tokens) == len(self):
            return self
        is_taken = np.zeros(len(self), bool)
        is_taken[tokens] = True
        return SamplingMask(self.ids[np.repeat(is_taken, self.sizes)], self.sizes[tokens])

    def excludes(self, sampled: np.ndarray) -> np.ndarray:
        """[tokens]: where the sampled id is not in its set."""
        owners, excluded = self.owners(), self.sizes > 0
        excluded[owners[self.ids == sampled[owners]]] = False
        return excluded
