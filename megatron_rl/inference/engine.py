"""An engine takes one request at a time, in token ids, and batches within itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from megatron_rl.data.routes import RouteShape
from megatron_rl.data.sample import Sample
from megatron_rl.data.sampling_mask import SamplingMask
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
    top_p: float = 1.0
    top_k: int | None = None
    is_replayed: bool = False
    """Whether it will be trained on, so that the completion needs its sampling mask."""
    routes: RouteShape | None = None
    """If the completion needs its routes."""

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_p < 1 or self.top_k is not None)

    @property
    def wants_mask(self) -> bool:
        return self.is_replayed and self.truncates


@dataclass(frozen=True)
class Completion:
    """A response, with each token's logprob at the time that it was sampled."""

    ids: list[int]
    """With the EOS, if one was sampled."""
    logprobs: list[float]
    """Among the ids of the sampling mask, if there is one."""
    weights_version: int = 0
    """The oldest that it was sampled with."""
    sampling_mask: SamplingMask | None = None
    routed_experts: np.ndarray | None = None
    """[positions of the prompt and the response but the last, MoE layers, choices]."""

    def as_sample(self, prompt: np.ndarray, finish_reason: str = "stop") -> Sample:
        return Sample(
            prompt_ids=prompt,
            response_ids=np.array(self.ids),
            rollout_logprobs=np.array(self.logprobs, dtype=np.float32),
            finish_reason=finish_reason,
            weights_version=self.weights_version,
            sampling_mask=self.sampling_mask,
            routed_experts=self.routed_experts,
        )


class Engine(Protocol):
    """What episodes sample from. How it gets its weights is no concern of theirs."""

    context: int | None
    """Its own limit on a sample's length, if it has one."""

    async def generate(self, request: Request, affinity: Affinity) -> Completion:
        """Sample one response. `affinity` keeps an episode where its history is cached."""

    async def close(self) -> None:
        """Let go of connections, once no request is open."""
