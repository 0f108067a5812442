"""`TopTokens`, the part of a teacher's distribution that top-k distillation matches."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np


class TopTokens(NamedTuple):
    """A teacher's k likeliest next tokens at each of some positions, as arrays or as tensors."""

    ids: Any
    """The int32 token ids are [positions, k], and are distinct at each position."""
    logprobs: Any
    """The float32 logprobs are [positions, k], and are normalized over the whole vocabulary."""

    def select(self, positions: Any) -> Self:
        """Return the tokens at some of the positions, given their indices."""
        return type(self)(self.ids[positions], self.logprobs[positions])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the positions of one or more parts that hold NumPy arrays."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))
