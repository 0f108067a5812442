"""The sampling mask, which records the ids that top-p or top-k allowed at each sampled token."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

_ID_LIMIT = 2**31


@dataclass(frozen=True, eq=False)
class SamplingMask:
    """The set of vocabulary ids that the sampler could draw from, for each token of a response.

    With top-p or top-k, the sampler normalizes its probabilities over such a set. The trainer
    normalizes over the same set, so that the importance ratio between the two is unbiased.
    `len(mask)` is the number of tokens.
    """

    ids: np.ndarray
    """The ids are the members of all the sets, concatenated in the order of the tokens."""
    sizes: np.ndarray
    """This holds the size of each token's set, with shape [tokens]. 0 allows every id."""

    @classmethod
    def from_sets(cls, sets: Sequence[Sequence[int] | np.ndarray | None]) -> Self:
        """Build a sampling mask from the allowed ids of each token.

        Args:
            sets: For each token, the ids that could be drawn, or None if every id could.

        Raises:
            ValueError: A set is empty, or holds something other than token ids.
            TypeError: `sets`, or one of its items, is not a sequence.
        """
        sizes = [0 if allowed is None else len(allowed) for allowed in sets]
        if sizes.count(0) != sum(allowed is None for allowed in sets):
            raise ValueError("a sampling mask must allow at least one id at each token")
        given = np.concatenate([np.zeros(0, np.int64), *itertools.compress(sets, sizes)])
        if given.ndim != 1 or given.dtype.kind not in "if":
            raise ValueError("a sampling mask must have a flat list of ids for each token")
        if not ((given >= 0) & (given < _ID_LIMIT) & (given == np.floor(given))).all():
            raise ValueError(f"a sampling mask's ids must be integers in [0, {_ID_LIMIT})")
        # An id that is listed twice must count once, so sort (token, id) keys and drop repeats.
        keys = np.repeat(np.arange(len(sets)), sizes) * _ID_LIMIT + given.astype(np.int64)
        keys.sort()
        tokens, ids = np.divmod(keys[np.diff(keys, prepend=-1) > 0], _ID_LIMIT)
        return cls(ids.astype(np.int32), np.bincount(tokens, minlength=len(sets)).astype(np.int32))

    @classmethod
    def unrestricted(cls, tokens: int) -> Self:
        """Build a sampling mask of `tokens` tokens that allows the whole vocabulary at each."""
        return cls(np.zeros(0, np.int32), np.zeros(tokens, np.int32))

    @classmethod
    def concatenate(cls, masks: Iterable["SamplingMask"]) -> Self:
        """Concatenate sampling masks along their tokens. No masks give a mask of length 0."""
        parts: list[SamplingMask] = [cls.unrestricted(0), *masks]
        ids = np.concatenate([part.ids for part in parts])
        sizes = np.concatenate([part.sizes for part in parts])
        return cls(ids, sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def tolist(self) -> list[list[int] | None]:
        """Return a list of the allowed ids for each token, with None where every id is allowed."""
        sets = np.split(self.ids, self.sizes.cumsum())[:-1]
        return [allowed.tolist() or None for allowed in sets]

    def token_indices(self) -> np.ndarray:
        """Return, for each entry of the flat `ids` array, the index of the token it belongs to."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def select(self, tokens: np.ndarray) -> "SamplingMask":
        """Return the sampling mask of a subset of the tokens.

        Args:
            tokens: The indices of the tokens to keep, in strictly increasing order.
        """
        if len(tokens) == len(self):
            return self
        is_kept = np.zeros(len(self), bool)
        is_kept[tokens] = True
        return SamplingMask(self.ids[np.repeat(is_kept, self.sizes)], self.sizes[tokens])

    def excludes(self, sampled: np.ndarray) -> np.ndarray:
        """Find the tokens at which the mask does not allow the id that was sampled.

        Args:
            sampled: The sampled ids, with shape [tokens].

        Returns:
            A boolean array of shape [tokens], which is true at those tokens.
        """
        tokens = self.token_indices()
        is_excluded = self.sizes > 0
        is_excluded[tokens[self.ids == sampled[tokens]]] = False
        return is_excluded
