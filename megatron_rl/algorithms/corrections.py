"""Off-policy correction: masks and weights on the importance ratio between trainer and sampler.

That ratio, `rho`, is the trainer's probability of a token divided by the sampler's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.algorithms.losses import log_ratio
from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.shard import SampleSums
from megatron_rl.config.corrections import Bounds, OffPolicyCorrection
from megatron_rl.runtime.errors import UserError

NO_LOGPROBS = (
    "off_policy_correction needs the sampler's rollout_logprobs, and these rollouts have none"
)

MASKS = ("outlier_mask", "token_mask", "sequence_mask")
# The values of `Correction.masked_by`: 1 + a mask's index in `MASKS`, or 0 for no mask.
_NOT_MASKED = 0
_OUTLIER_MASK = 1
_TOKEN_MASK = 2
_SEQUENCE_MASK = 3
# The bins of the histogram of log(rho). The first and last bins also count everything beyond them.
HISTOGRAM_BINS = 81
HISTOGRAM_BIN_WIDTH = 0.025


class Correction(NamedTuple):
    """The result of off-policy correction for one rank's tokens of a micro-batch."""

    kept: Tensor
    """This mask, [tokens], is true for the trainable tokens that no off-policy mask removed."""
    weight: Tensor | float
    """The truncated importance sampling weight, [tokens] or 1.0, multiplies the policy term."""
    masked_by: Tensor
    """Each token has 1 + the index in `MASKS` of the first mask that removed it, or else 0."""
    sample_kept: Tensor | bool = True
    """This mask, [samples] or True, is false for samples that a per-sample mask removed."""


@torch.no_grad()
def compute_correction(
    old: Tensor,
    rollout: Tensor | None,
    sums: SampleSums,
    config: OffPolicyCorrection,
    metric_sums: MetricSums,
) -> Correction:
    """Apply the outlier mask, token mask, importance weight and sequence mask, in that order.

    Args:
        old: The trainer's logprobs under the weights that the step started with, [tokens].
        rollout: The sampler's logprobs, [tokens], if there are any. A token whose entry is not
            finite gets an importance ratio of 1.
        sums: Per-sample sums over this rank's shard. This function adds the column `inside`, which
            marks the tokens within the token mask's bounds.
        config: The masks and the weight to apply.
        metric_sums: Receives the statistics of the importance ratio and of each mask.

    Returns:
        The tokens that are kept, and their weights.

    Raises:
        UserError: `config` turns a correction on, and `rollout` is None.
    """
    trainable = sums.shard.trainable
    sample = sums.shard.sample
    if rollout is None:
        if config.enabled:
            raise UserError(NO_LOGPROBS)
        sums.add(inside=trainable)
        return Correction(trainable, 1.0, torch.zeros_like(sample))

    has_logprob = trainable & rollout.isfinite()
    log_rho = log_ratio(old.double(), rollout.double(), has_logprob)
    rho = log_rho.exp()
    inside = trainable & ~_out_of_bounds(rho, config.token_bounds).any(dim=0)
    sums.add(inside=inside)

    masked_by = _TOKEN_MASK * ~inside
    weight = torch.ones_like(rho)
    sample_kept: Tensor | bool = True
    if config.needs_whole_samples:
        low, high = _out_of_bounds(rho, config.outlier_bounds)
        sums.add(low_outliers=low, high_outliers=high, log_product=log_rho.where(inside, 0))
        has_outlier, sequence_masked, sample_weight = _correct_samples(sums, config, metric_sums)
        masked_by = masked_by + _SEQUENCE_MASK * (inside & sequence_masked[sample])
        masked_by = masked_by.where(~has_outlier[sample], _OUTLIER_MASK)
        sample_kept = ~has_outlier & ~sequence_masked
        weight = sample_weight[sample]
    if config.tis_ratio_type == "token":
        cap = config.token_tis_ratio_clip_high
        weight = rho.clamp(max=cap)
        metric_sums.mean(
            "tis_token_clip_high_ratio", rho > cap, inside & (masked_by != _OUTLIER_MASK)
        )

    metric_sums.total("missing_rollout_logprobs", trainable & ~has_logprob)
    metric_sums.distribution("is_ratio", rho, trainable)
    bins = (log_rho / HISTOGRAM_BIN_WIDTH).round().long() + HISTOGRAM_BINS // 2
    metric_sums.histogram("is_ratio", bins.clamp(0, HISTOGRAM_BINS - 1), HISTOGRAM_BINS, trainable)
    metric_sums.mean("token_mask_ratio", masked_by == _TOKEN_MASK, trainable)
    bounds = config.outlier_bounds, config.token_bounds, config.sequence_bounds
    for number, (name, is_on) in enumerate(zip(MASKS, bounds, strict=True), 1):
        if is_on:
            metric_sums.total(f"tokens/{name}", trainable & (masked_by == number))
    return Correction(
        trainable & (masked_by == _NOT_MASKED), weight.to(old.dtype), masked_by, sample_kept
    )


def _correct_samples(
    sums: SampleSums, config: OffPolicyCorrection, metric_sums: MetricSums
) -> tuple[Tensor, Tensor, Tensor]:
    """Return three [samples] tensors: has an outlier, fails the sequence mask, and the weight."""
    counted = (sums["trainable"] > 0) & sums.shard.counts_samples
    outliers = torch.stack([sums["low_outliers"], sums["high_outliers"]]) > 0
    has_outlier = outliers.any(dim=0)
    log_product = sums["log_product"]
    if config.outlier_bounds:
        _record_mask(metric_sums, "outlier_seq", outliers, counted)

    weight = torch.ones_like(log_product)
    if config.tis_ratio_type == "sequence":
        cap = config.sequence_tis_ratio_clip_high
        weight = log_product.exp().clamp(max=cap)
        metric_sums.mean(
            "tis_seq_clip_high_ratio", ~has_outlier & (log_product.exp() > cap), counted
        )

    geometric = config.sequence_mask_metric == "geometric"
    statistic = (log_product / sums["inside"].clamp(min=1) if geometric else log_product).exp()
    sequence_masked = _out_of_bounds(statistic, config.sequence_bounds) & ~has_outlier
    if config.sequence_bounds:
        _record_mask(
            metric_sums,
            f"{'geo' if geometric else 'product'}_sequence_mask",
            sequence_masked,
            counted,
        )
    return has_outlier, sequence_masked.any(dim=0), weight


def _out_of_bounds(ratio: Tensor, bounds: Bounds | None) -> Tensor:
    """Return a [2, n] mask of the ratios below the bounds and above them. Bounds are inclusive."""
    low, high = bounds or (0.0, torch.inf)
    return torch.stack([ratio < low, ratio > high])


def _record_mask(metric_sums: MetricSums, name: str, outside: Tensor, counted: Tensor) -> None:
    metric_sums.mean(f"{name}_masked_ratio", outside.any(dim=0), counted)
    metric_sums.mean(f"{name}_under_low_ratio", outside[0], counted)
    metric_sums.mean(f"{name}_over_high_ratio", outside[1], counted)
