"""A micro-batch as plain tensors, padded or packed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.algorithms.objective import PolicyTokens
from megatron_rl.batching.sequence import TrainingSequence, scoring_position
from megatron_rl.data.sample import Sample
from megatron_rl.runtime.errors import UserError


@dataclass(frozen=True)
class TokenBatch:
    """A micro-batch for `PolicyLoss` or `ShardedLoss`, from `RolloutLoader` or your own tensors.

    Every tensor is [batch, length] and lines up with `tokens`: do not shift anything.
    """

    tokens: Tensor
    """Each sample's prompt and response, and then padding. This is the model's input."""
    loss_mask: Tensor
    """True at `[b, t]` if `tokens[b, t]` is trained on."""
    advantages: Tensor
    """Of each token. Outside `loss_mask`, this and the logprobs below are not used."""
    rollout_logprobs: Tensor | None = None
    """The sampler's, NaN where one is missing. Needed by `OffPolicyCorrection`."""
    old_logprobs: Tensor | None = None
    """Under the step's starting weights. Needed only when those have changed since."""
    ref_logprobs: Tensor | None = None
    """The reference model's. Needed by `LossConfig.kl_coef`."""
    cu_seqlens: Tensor | None = None
    """For THD packing: the bounds of the samples in the one row, padding included."""
    samples: Sequence[Sample | None] = ()
    """From `RolloutLoader`: the token at `[b, t]` is of `samples[sample_ids[b, t]]`, and is at
    `position_ids[b, t]` in its prompt and response. An empty row has None."""

    def __post_init__(self) -> None:
        for name, tensor in self._tensors().items():
            if name != "cu_seqlens" and (tensor.ndim != 2 or tensor.shape != self.tokens.shape):
                raise UserError(
                    f"{name} is {list(tensor.shape)}, and must be [batch, length] like tokens, "
                    f"which is {list(self.tokens.shape)}"
                )
        if self.cu_seqlens is not None and len(self.tokens) != 1:
            raise UserError(f"a packed batch is one row, and tokens has {len(self.tokens)}")

    @classmethod
    def padded(
        cls,
        sequences: Sequence[tuple[Sample, TrainingSequence]],
        rows: int,
        length: int,
        columns: Sequence[str],
    ) -> Self:
        """One row for each sequence. The rest are empty."""
        shape = rows, length
        tokens, mask = np.zeros(shape, np.int64), np.zeros(shape, bool)
        values = {name: np.zeros(shape, np.float32) for name in columns}
        for row, (_, sequence) in enumerate(sequences):
            tokens[row, : len(sequence.tokens)] = sequence.tokens
            mask[row, sequence.trainable_positions] = True
            for name in columns:
                values[name][row, sequence.trainable_positions] = sequence.per_target[name]
        tensors = {name: torch.from_numpy(array) for name, array in values.items()}
        samples = [*(sample for sample, _ in sequences), *[None] * (rows - len(sequences))]
        return cls(torch.from_numpy(tokens), torch.from_numpy(mask), samples=samples, **tensors)

    def packed(self, multiple: int = 1) -> Self:
        """This padded batch as one THD row. Each sample's length is rounded up to `multiple`."""
        ends = (self.loss_mask.bool() * (self.position_ids + 1)).amax(dim=1).clamp(min=1)
        lengths = (ends + multiple - 1) // multiple * multiple
        width = int(lengths.max())
        inside = torch.arange(width, device=lengths.device) < lengths[:, None]
        rows: dict[str, Any] = {
            name: F.pad(x, (0, width - x.shape[1]))[inside][None]
            for name, x in self._tensors().items()
        }
        return replace(self, **rows, cu_seqlens=F.pad(lengths.cumsum(0), (1, 0)).to(torch.int32))

    def to(self, device: torch.device | str) -> Self:
        """A copy with every tensor on that device."""
        moved: dict[str, Any] = {name: each.to(device) for name, each in self._tensors().items()}
        return replace(self, **moved)

    @property
    def num_samples(self) -> int:
        """The rows, empty ones too, or when packed the samples in the one row."""
        return len(self.tokens) if self.cu_seqlens is None else len(self.cu_seqlens) - 1

    @property
    def sample_ids(self) -> Tensor:
        """[batch, length]: which sample each token is in."""
        device, (rows, length) = self.tokens.device, self.tokens.shape
        if self.cu_seqlens is None:
            return torch.arange(rows, device=device)[:, None].expand(rows, length)
        return torch.bucketize(
            torch.arange(length, device=device), self.cu_seqlens[1:-1], right=True
        )[None]

    @property
    def position_ids(self) -> Tensor:
        """[batch, length]: each token's place in its own sample, for the model's RoPE."""
        index = torch.arange(self.tokens.shape[1], device=self.tokens.device).expand_as(self.tokens)
        return index if self.cu_seqlens is None else index - self.cu_seqlens[self.sample_ids]

    def scored_by_outputs(self, tensor: Tensor) -> Tensor:
        """Move each token's entry to the position whose output scores it."""
        return tensor.roll(scoring_position(0), dims=1)

    @property
    def trainable(self) -> Tensor:
        """`loss_mask` as booleans, without each sample's first token, which no output scores."""
        return self.loss_mask.bool() & (self.position_ids > 0)

    def policy_tokens(
        self, select: Callable[[Tensor], Tensor], logprobs: Tensor, entropy: Tensor | None
    ) -> PolicyTokens:
        """The loss's flat inputs. `select` picks a tensor's entries that go with `logprobs`."""
        names = ("advantages", "old_logprobs", "rollout_logprobs", "ref_logprobs")
        columns = {
            name: select(tensor) for name, tensor in self._tensors().items() if name in names
        }
        return PolicyTokens(logprobs=logprobs, entropy=entropy, **columns)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
