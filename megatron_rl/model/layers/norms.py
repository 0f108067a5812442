"""RMS norms, alone and fused with the residual connection around them."""

from typing import Any

import torch
from torch import Tensor

from megatron_rl.model.ops.rms_norm import rms_norm
from megatron_rl.parallel.sharding import mark_sequence_parallel_sum
from megatron_rl.runtime.fusion import fused


class RMSNorm(torch.nn.Module):
    """An RMS norm of the last dimension, on this rank's sequence shard."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.is_centred = config.layernorm_zero_centered_gamma
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        mark_sequence_parallel_sum(self.weight, config)

    def forward(self, hidden: Tensor) -> Any:
        """Normalise the last dimension of `hidden`, and scale it by the norm's weight."""
        return rms_norm(hidden, self.weight, self.eps, self.is_centred)


class InputNorm(RMSNorm):
    """The RMS norm before a mixer or an MLP, which also returns the residual.

    The residual passes through the fused function, so that one backward kernel adds both gradients.
    """

    def forward(self, hidden: Tensor, addend: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the normalised input and the residual, each shaped like `hidden`.

        Any `addend` is added to `hidden` first. That saves a kernel, but the backward pass then
        reads both tensors. So it gains time only where they are small, as an MoE model's are.
        """
        if addend is None:
            return _norm_and_residual(hidden, self.weight, self.eps, self.is_centred)
        return _norm_of_sum(addend, hidden, self.weight, self.eps, self.is_centred)


class OutputNorm(RMSNorm):
    """The RMS norm after a mixer or an MLP, fused with the residual connection."""

    def forward(self, hidden: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        """Return `residual` plus the normalised `hidden`."""
        return _add_normalised(hidden, residual, self.weight, self.eps, self.is_centred)


@fused(token_arguments=1)
def _norm_and_residual(
    hidden: Tensor, weight: Tensor, eps: float, is_centred: bool
) -> tuple[Tensor, Tensor]:
    return rms_norm(hidden, weight, eps, is_centred), hidden


@fused(token_arguments=2)
def _norm_of_sum(
    output: Tensor, residual: Tensor, weight: Tensor, eps: float, is_centred: bool
) -> tuple[Tensor, Tensor]:
    return _norm_and_residual(residual + output, weight, eps, is_centred)


@fused(token_arguments=2)
def _add_normalised(
    hidden: Tensor, residual: Tensor, weight: Tensor, eps: float, is_centred: bool
) -> Tensor:
    return residual + rms_norm(hidden, weight, eps, is_centred)
