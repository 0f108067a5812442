"""Engines take token ids, and give token ids with their logprobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    responses: int
    """For each prompt."""
    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    stop_ids: Sequence[int]
    seed: int


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """With the EOS, if one was sampled."""
    logprobs: list[float]


class Engine(Protocol):
    def generate(
        self, prompts: Sequence[np.ndarray], sampling: Sampling
    ) -> list[list[Completion]]: ...

    def load_weights(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        """Take the whole model, under Hugging Face's names."""
