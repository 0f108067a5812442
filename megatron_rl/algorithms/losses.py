"""The built-in per-token loss terms: policy losses, the KL estimate and the value loss.

The policy losses have the same signature as a user-defined loss. All tensors are flat, [tokens].
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.config.objective import KlEstimator
from megatron_rl.runtime.fusion import fused

MAX_LOG_RATIO = 20.0
MAX_SEQUENCE_LOG_RATIO = 10.0
MAX_K3 = 10.0

Term = tuple[Tensor, dict[str, Tensor]]
"""A term is the per-token loss, with named per-token tensors whose means are logged."""


def ppo(
    logprobs: Tensor,
    anchor_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Term:
    """Compute PPO's clipped loss, -min(ratio * A, clip(ratio) * A), for each token.

    Args:
        logprobs: The policy's logprobs with their gradient, [tokens].
        anchor_logprobs: The logprobs in the ratio's denominator, [tokens].
        advantages: The advantages A, [tokens].
        clip_low: The ratio is clipped below at 1 - clip_low.
        clip_high: The ratio is clipped above at 1 + clip_high.
        dual_clip: If given, the loss of a negative advantage is at most -dual_clip * A.

    Returns:
        The losses, and under `clip_ratio` whether clipping changed each of them.
    """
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
    """Compute GSPO's loss, which is PPO's loss on each sample's geometric mean ratio.

    Every token has its sample's ratio as the value, and the gradient of its own logprob.

    Args:
        logprobs: The policy's logprobs with their gradient, [tokens].
        anchor_logprobs: The logprobs in the ratio's denominator, [tokens].
        advantages: The advantages A, [tokens].
        sample_mean: A function that replaces each token's value with the mean over its sample.
        clip_low: The ratio is clipped below at 1 - clip_low.
        clip_high: The ratio is clipped above at 1 + clip_high.
        dual_clip: If given, the loss of a negative advantage is at most -dual_clip * A.

    Returns:
        The losses, and under `clip_ratio` whether clipping changed each of them.
    """
    mean_log_ratio = sample_mean(logprobs.detach() - anchor_logprobs)
    ratio = (logprobs - logprobs.detach() + mean_log_ratio).clamp(max=MAX_SEQUENCE_LOG_RATIO).exp()
    losses, clipped = _clipped(ratio, advantages, clip_low, clip_high, dual_clip)
    return losses, {"clip_ratio": clipped}


def cispo(
    logprobs: Tensor, anchor_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Term:
    """Compute CISPO's loss: REINFORCE, weighted by the clipped ratio as a constant.

    Unlike in PPO, a clipped token keeps a gradient.

    Args:
        logprobs: The policy's logprobs with their gradient, [tokens].
        anchor_logprobs: The logprobs in the ratio's denominator, [tokens].
        advantages: The advantages, [tokens].
        clip_low: The weight is clipped below at 1 - clip_low.
        clip_high: The weight is clipped above at 1 + clip_high.

    Returns:
        The losses, and under `clip_ratio` whether each token's weight was clipped.
    """
    ratio = _ratio(logprobs, anchor_logprobs).detach()
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantages * logprobs, {"clip_ratio": weight != ratio}


def dppo(
    logprobs: Tensor, anchor_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Term:
    """Compute DPPO's loss, -ratio * A, or 0 for a token whose probability has moved too far.

    The bounds apply to the difference of the probabilities and not to their ratio, so a rare token
    can still grow by a large factor.

    Args:
        logprobs: The policy's logprobs with their gradient, [tokens].
        anchor_logprobs: The logprobs that the ratio and the difference refer to, [tokens].
        advantages: The advantages A, [tokens].
        clip_low: The most that the probability of a token with a negative advantage may fall.
        clip_high: The most that the probability of a token with a positive advantage may rise.

    Returns:
        The losses, and under `clip_ratio` whether each token was beyond its bound.
    """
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
    """Compute SAPO's loss, which replaces PPO's clip with a sigmoid gate on the ratio.

    Args:
        logprobs: The policy's logprobs with their gradient, [tokens].
        anchor_logprobs: The logprobs in the ratio's denominator, [tokens].
        advantages: The advantages, [tokens].
        sapo_tau_positive: The gate's temperature for tokens with a positive advantage.
        sapo_tau_negative: The gate's temperature for tokens with a negative or zero advantage.

    Returns:
        The losses, and an empty dict, because SAPO logs nothing more.
    """
    tau = torch.full_like(logprobs, sapo_tau_negative).masked_fill(
        advantages > 0, sapo_tau_positive
    )
    gate = torch.sigmoid(tau * (_ratio(logprobs, anchor_logprobs) - 1))
    return -advantages * 4 / tau * gate, {}


def sft(logprobs: Tensor) -> Term:
    """Return each token's cross-entropy, `-logprobs`, and an empty dict of values to log."""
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
    """Return `logprobs - baseline`, clamped to [-20, 20], where `mask` is true, and 0 elsewhere.

    The mask is applied before the caller exponentiates, because inf * 0 would be NaN afterwards.
    """
    return torch.where(mask, logprobs - baseline, 0).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


@fused(token_arguments=3)
def kl_term(logprobs: Tensor, reference: Tensor, mask: Tensor, estimator: KlEstimator) -> Tensor:
    """Estimate the KL divergence from the policy to the reference model at each token.

    Args:
        logprobs: The policy's logprobs, [tokens].
        reference: The reference model's logprobs, [tokens].
        mask: The tokens to estimate it for. The result is 0 for all others.
        estimator: `k1` is the log ratio d, `k2` is d^2 / 2, and `k3` is exp(-d) + d - 1, up to 10.
    """
    if estimator == "k3":
        reverse = log_ratio(reference, logprobs, mask)
        return (reverse.expm1() - reverse).clamp(max=MAX_K3)
    difference = torch.where(mask, logprobs - reference, 0)
    return difference if estimator == "k1" else difference.square() / 2


@fused(token_arguments=3)
def value_term(
    values: Tensor, old: Tensor, returns: Tensor, clip: float | None
) -> tuple[Tensor, Tensor]:
    """Compute PPO's clipped value loss for each token.

    Args:
        values: The critic's values with their gradient, [tokens].
        old: The critic's values at the start of the step, [tokens].
        returns: The critic's targets, [tokens].
        clip: How far a value may move from its old value, or None for no clipping.

    Returns:
        The losses, and whether clipping changed each of them.
    """
    error = (values - returns).square()
    clipped = values if clip is None else values.clamp(old - clip, old + clip)
    clipped_error = (clipped - returns).square()
    return torch.maximum(error, clipped_error) / 2, clipped_error > error
