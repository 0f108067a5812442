"""An engine takes one request at a time, in token ids, and batches within itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from megatron_rl.inference.routing import Affinity


@dataclass(frozen=True)
class Request:
    """A prompt, and how to sample one response to it."""

    ids: np.ndarray
    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    stop_ids: Sequence[int]
    seed: int
    stop: Sequence[str] = ()
    """The response ends with the token that completes one of these."""


@dataclass(frozen=True)
class Completion:
    """A response, with each token's logprob at the time that it was sampled."""

    ids: list[int]
    """With the EOS, if one was sampled."""
    logprobs: list[float]
    weights_version: int = 0
    """The oldest that it was sampled with."""


class Engine(Protocol):
    """What episodes sample from. How it gets its weights is no concern of theirs."""

    context: int | None
    """Its own limit on a sample's length, if it has one."""

    async def generate(self, request: Request, affinity: Affinity) -> Completion: ...

    async def close(self) -> None: ...
