"""A sample as the model sees it: inputs, and the tokens that their outputs score."""

import functools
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

    token_bytes: bytes
    """The prompt and the response in int32: as bytes they sort into a tree without a copy."""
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
        start, trainable = len(sample.prompt_ids), sample.trainable
        if trainable.all():  # as most are: a view, which takes no memory
            stop = start + len(trainable)
            positions = _counting(stop.bit_length())[start:stop]
        else:
            positions = np.flatnonzero(trainable).astype(np.int32) + start
        response = sample.response_ids[: positions[-1] + 1 - start]
        tokens = b"".join(
            np.ascontiguousarray(x, np.int32).data for x in (sample.prompt_ids, response)
        )
        mask = None if sample.sampling_mask is None else sample.sampling_mask.at(positions - start)
        return cls(tokens, positions, {}, group=group, sampling_mask=mask)

    @property
    def tokens(self) -> np.ndarray:
        return np.frombuffer(self.token_bytes, np.int32)

    @property
    def inputs(self) -> np.ndarray:
        """The last token is only a target."""
        return self.tokens[:-1]

    @property
    def is_flat(self) -> bool:
        """Whether every advantage is known to be 0. GAE's are not known until after packing."""
        advantages = self.per_target.get("advantages")
        return advantages is not None and advantages[0] == 0 and not advantages.any()

    def target_spans(self) -> list[tuple[int, int]]:
        """For each unbroken run of targets: the position that scores its first, and how many."""
        positions = self.trainable_positions
        if positions[-1] - positions[0] + 1 == len(positions):
            return [(scoring_position(positions[0]), len(positions))]
        runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
        return [(scoring_position(run[0]), len(run)) for run in runs]


@functools.cache
def _counting(bits: int) -> np.ndarray:
    numbers = np.arange(2**bits, dtype=np.int32)
    numbers.flags.writeable = False
    return numbers
