"""A sample as the model sees it: inputs, and the tokens that their outputs score."""

from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from megatron_rl.data.sample import Sample
from megatron_rl.data.sampling_mask import SamplingMask

Indices = TypeVar("Indices", int, np.ndarray)


def scoring_position(token_position: Indices) -> Indices:
    """The shift: the output at position t scores the token at t + 1."""
    return token_position - 1


@dataclass(eq=False)
class TrainingSequence:
    """One sample with at least one trainable token, cut after the last of them."""

    tokens: np.ndarray
    """The prompt and the response."""
    trainable_positions: np.ndarray
    """Indices into `tokens`, rising."""
    per_target: dict[str, np.ndarray]
    """Values for each trainable token: `advantages`, `rollout_logprobs` and the like."""
    trace_slot: int = -1
    """If the report shows it: where its targets start among the traced ones."""
    group: int = 0
    """Numbered within the step."""
    sampling_mask: SamplingMask | None = None
    """Of the trainable tokens."""
    routes: np.ndarray | None = None
    """[inputs, MoE layers, choices], if they are replayed."""

    @classmethod
    def from_sample(cls, sample: Sample, group: int = 0) -> Self:
        positions = np.flatnonzero(sample.trainable).astype(np.int32)
        response = sample.response_ids[: positions[-1] + 1]
        tokens = np.concatenate([sample.prompt_ids, response], dtype=np.int32, casting="unsafe")
        mask = None if sample.sampling_mask is None else sample.sampling_mask.at(positions)
        return cls(tokens, positions + len(sample.prompt_ids), {}, group=group, sampling_mask=mask)

    @property
    def inputs(self) -> np.ndarray:
        """The last token is only a target."""
        return self.tokens[:-1]
