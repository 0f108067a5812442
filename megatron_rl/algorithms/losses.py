"""Per-token loss terms."""

import torch
from torch import Tensor

from megatron_rl.algorithms.shard import SampleSums
from megatron_rl.config.objective import KlEstimator, LossConfig

MAX_LOG_RATIO = 20.0
MAX_SEQUENCE_LOG_RATIO = 10.0
MAX_K3 = 10.0


def log_ratio(logprobs: Tensor, baseline: Tensor, mask: Tensor) -> Tensor:
    """0 outside `mask`. Selected before any exp, since inf * 0 is NaN."""
    return torch.where(mask, logprobs - baseline, 0).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def policy_term(
    logprobs: Tensor, old: Tensor, advantages: Tensor, sums: SampleSums, config: LossConfig
) -> tuple[Tensor, Tensor]:
    """Each token's policy loss, and whether clipping changed it. GSPO reads `sums["drift"]`."""
    if config.policy == "gspo":
        ratio = _sequence_ratio(logprobs, sums)
    else:
        ratio = log_ratio(logprobs, old, sums.shard.trainable).exp()
    clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    if config.policy == "cispo":
        return -clipped.detach() * advantages * logprobs, clipped != ratio
    loss = -torch.minimum(ratio * advantages, clipped * advantages)
    if config.dual_clip is not None:
        loss = torch.where(advantages < 0, loss.minimum(-config.dual_clip * advantages), loss)
    return loss, loss != -(ratio * advantages)


def _sequence_ratio(logprobs: Tensor, sums: SampleSums) -> Tensor:
    """The sample's geometric mean ratio as the value, with each token's own gradient."""
    mean = (sums["drift"] / sums["trainable"].clamp(min=1)).to(logprobs.dtype)[sums.shard.sample]
    return (logprobs - logprobs.detach() + mean).clamp(max=MAX_SEQUENCE_LOG_RATIO).exp()


def kl_term(logprobs: Tensor, reference: Tensor, mask: Tensor, estimator: KlEstimator) -> Tensor:
    if estimator == "k3":
        reverse = log_ratio(reference, logprobs, mask)
        return (reverse.expm1() - reverse).clamp(max=MAX_K3)
    difference = torch.where(mask, logprobs - reference, 0)
    return difference if estimator == "k1" else difference.square() / 2


def value_term(
    values: Tensor, old: Tensor, returns: Tensor, clip: float | None
) -> tuple[Tensor, Tensor]:
    """Each token's value loss, and whether clipping changed it."""
    error = (values - returns).square()
    clipped = values if clip is None else values.clamp(old - clip, old + clip)
    clipped_error = (clipped - returns).square()
    return torch.maximum(error, clipped_error) / 2, clipped_error > error
