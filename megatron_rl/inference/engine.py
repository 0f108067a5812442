"""Engines take token ids, and give token ids with their logprobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


class Request(NamedTuple):
    ids: np.ndarray
    group: int
    """A group's requests go to one server, whose prefix cache then serves them all."""


@dataclass(frozen=True)
class Sampling:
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
    context: int | None
    """Its own limit on a sample's length, if it has one."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]: ...

    def receive_weights(self, weights: Iterator[tuple[str, "Tensor"]]) -> None:
        """Take the whole model, under Hugging Face's names, while the other ranks send it."""

    def use_weights(self) -> None:
        """Whatever slow work remains before the next `generate`."""
