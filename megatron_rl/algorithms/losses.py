"""Per-token loss terms. The policy terms have the signature that users' own have."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.config.objective import KlEstimator
from megatron_rl.runtime.fusion import fused

MAX_LOG_RATIO = 20.0
MAX_SEQUENCE_LOG_RATIO = 10.0
MAX_K3 = 10.0

Term = tuple[Tensor, dict[str, Tensor]]
"""Each token's loss, and values for each token whose means are logged."""


def ppo(
    logprobs: Tensor,
    anchor_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Term:
    """The ratio times the advantage, with no gradient once the ratio has gained past its clip."""
    losses, clipped = _ppo(logprobs, anchor_logprobs, advantages, clip_low, clip_high, dual_clip)
    return losses, {"clip_ratio": clipped}


def gspo(
    logprobs: Tensor,
    anchor_logprobs: Tensor,
    advantages: Tensor,
    sample_mean: Callable[[Tensor], Tensor],
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Term:
    """The sample's geometric mean ratio as the value, with each token's own gradient."""
    drift = sample_mean(logprobs.detach() - anchor_logprobs)
    ratio = (logprobs - logprobs.detach() + drift).clamp(max=MAX_SEQUENCE_LOG_RATIO).exp()
    losses, clipped = _clipped(ratio, advantages, clip_low, clip_high, dual_clip)
    return losses, {"clip_ratio": clipped}


def cispo(
    logprobs: Tensor, anchor_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Term:
    """REINFORCE with the clipped ratio as a fixed weight, so a clipped token keeps a gradient."""
    ratio = _ratio(logprobs, anchor_logprobs).detach()
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantages * logprobs, {"clip_ratio": weight != ratio}


def dppo(
    logprobs: Tensor, anchor_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Term:
    """A trust region on the change of the probability itself, which spares rare tokens."""
    change = logprobs.exp() - anchor_logprobs.exp()
    too_far = ((advantages > 0) & (change > clip_high)) | ((advantages < 0) & (change < -clip_low))
    return -advantages * _ratio(logprobs, anchor_logprobs) * ~too_far, {"clip_ratio": too_far}


def sapo(
    logprobs: Tensor,
    anchor_logprobs: Tensor,
    advantages: Tensor,
    sapo_tau_positive: float,
    sapo_tau_negative: float,
) -> Term:
    """A smooth gate in place of the clip."""
    tau = torch.full_like(logprobs, sapo_tau_negative).masked_fill(
        advantages > 0, sapo_tau_positive
    )
    gate = torch.sigmoid(tau * (_ratio(logprobs, anchor_logprobs) - 1))
    return -advantages * 4 / tau * gate, {}


def sft(logprobs: Tensor) -> Term:
    """Cross-entropy on the response, whatever its reward."""
    return -logprobs, {}


POLICY_TERMS: dict[str, Callable[..., Term]] = {
    function.__name__: function for function in (ppo, gspo, cispo, dppo, sapo, sft)
}


def _ratio(logprobs: Tensor, anchor: Tensor) -> Tensor:
    return (logprobs - anchor).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


@fused(token_arguments=3)
def _ppo(
    logprobs: Tensor,
    anchor: Tensor,
    advantages: Tensor,
    low: float,
    high: float,
    dual_clip: float | None,
) -> tuple[Tensor, Tensor]:
    return _clipped(_ratio(logprobs, anchor), advantages, low, high, dual_clip)


@fused(token_arguments=2)
def _clipped(
    ratio: Tensor, advantages: Tensor, low: float, high: float, dual_clip: float | None
) -> tuple[Tensor, Tensor]:
    """Return each token's clipped loss, and whether clipping changed it."""
    loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)
    if dual_clip is not None:
        loss = torch.where(advantages < 0, loss.minimum(-dual_clip * advantages), loss)
    return loss, loss != -(ratio * advantages)


def log_ratio(logprobs: Tensor, baseline: Tensor, mask: Tensor) -> Tensor:
    """0 outside `mask`. Selected before any exp, since inf * 0 is NaN."""
    return torch.where(mask, logprobs - baseline, 0).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


@fused(token_arguments=3)
def kl_term(logprobs: Tensor, reference: Tensor, mask: Tensor, estimator: KlEstimator) -> Tensor:
    """Each token's estimate of the KL from the policy to the reference. 0 outside `mask`."""
    if estimator == "k3":
        reverse = log_ratio(reference, logprobs, mask)
        return (reverse.expm1() - reverse).clamp(max=MAX_K3)
    difference = torch.where(mask, logprobs - reference, 0)
    return difference if estimator == "k1" else difference.square() / 2


@fused(token_arguments=3)
def value_term(
    values: Tensor, old: Tensor, returns: Tensor, clip: float | None
) -> tuple[Tensor, Tensor]:
    """Each token's value loss, and whether clipping changed it."""
    error = (values - returns).square()
    clipped = values if clip is None else values.clamp(old - clip, old + clip)
    clipped_error = (clipped - returns).square()
    return torch.maximum(error, clipped_error) / 2, clipped_error > error
