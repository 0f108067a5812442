"""Off-policy masks and weights, from the gap between the trainer and the sampler."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.algorithms.losses import log_ratio
from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.shard import SampleSums
from megatron_rl.config.objective import Bounds, OffPolicyCorrection
from megatron_rl.runtime.errors import UserError

NO_LOGPROBS = (
    "off_policy_correction needs the sampler's rollout_logprobs, and these rollouts have none"
)

MASKS = ("outlier_mask", "token_mask", "sequence_mask")
# The histogram of log rho. The first and the last bin also take everything beyond them.
HISTOGRAM_BINS, HISTOGRAM_BIN_WIDTH = 81, 0.025


class Correction(NamedTuple):
    """Which tokens the off-policy masks leave, and how much each one's policy term weighs."""

    kept: Tensor
    weight: Tensor | float
    masked_by: Tensor
    """For each token: 0, or 1 + the index in `MASKS` of the first mask that removed it."""
    sample_kept: Tensor | bool = True


@torch.no_grad()
def correct(
    old: Tensor,
    rollout: Tensor | None,
    sums: SampleSums,
    config: OffPolicyCorrection,
    metric_sums: MetricSums,
) -> Correction:
    """The outlier mask, the token mask, the weight and the sequence mask, in that order.

    Adds the column `inside` to `sums`: the tokens that the token mask leaves.
    """
    trainable, sample = sums.shard.trainable, sums.shard.sample
    if rollout is None:
        if config.enabled:
            raise UserError(NO_LOGPROBS)
        sums.add(inside=trainable)
        return Correction(trainable, 1.0, torch.zeros_like(sample))

    known = trainable & rollout.isfinite()
    log_rho = log_ratio(old.double(), rollout.double(), known)
    rho = log_rho.exp()
    inside = trainable & ~_outside(rho, config.token_bounds).any(dim=0)
    sums.add(inside=inside)

    masked_by, weight = 2 * ~inside, torch.ones_like(rho)
    sample_kept: Tensor | bool = True
    if config.needs_whole_samples:
        low, high = _outside(rho, config.outlier_bounds)
        sums.add(low_outliers=low, high_outliers=high, log_product=log_rho.where(inside, 0))
        has_outlier, strays, sample_weight = _judge_samples(sums, config, metric_sums)
        masked_by = (masked_by + 3 * (inside & strays[sample])).where(~has_outlier[sample], 1)
        sample_kept, weight = ~has_outlier & ~strays, sample_weight[sample]
    if config.tis_ratio_type == "token":
        cap = config.token_tis_ratio_clip_high
        weight = rho.clamp(max=cap)
        metric_sums.mean("tis_token_clip_high_ratio", rho > cap, inside & (masked_by != 1))

    metric_sums.total("missing_rollout_logprobs", trainable & ~known)
    metric_sums.distribution("is_ratio", rho, trainable)
    bins = (log_rho / HISTOGRAM_BIN_WIDTH).round().long() + HISTOGRAM_BINS // 2
    metric_sums.histogram("is_ratio", bins.clamp(0, HISTOGRAM_BINS - 1), HISTOGRAM_BINS, trainable)
    metric_sums.mean("token_mask_ratio", masked_by == 2, trainable)
    bounds = config.outlier_bounds, config.token_bounds, config.sequence_bounds
    for number, (name, is_on) in enumerate(zip(MASKS, bounds, strict=True), 1):
        if is_on:
            metric_sums.total(f"tokens/{name}", trainable & (masked_by == number))
    return Correction(trainable & (masked_by == 0), weight.to(old.dtype), masked_by, sample_kept)


def _judge_samples(
    sums: SampleSums, config: OffPolicyCorrection, metric_sums: MetricSums
) -> tuple[Tensor, Tensor, Tensor]:
    """Which samples have an outlier, which fall to the sequence mask, and their weights."""
    counted = (sums["trainable"] > 0) & sums.shard.counts_samples
    outliers = torch.stack([sums["low_outliers"], sums["high_outliers"]]) > 0
    has_outlier, log_product = outliers.any(dim=0), sums["log_product"]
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
    strays = _outside(statistic, config.sequence_bounds) & ~has_outlier
    if config.sequence_bounds:
        _record_mask(
            metric_sums, f"{'geo' if geometric else 'product'}_sequence_mask", strays, counted
        )
    return has_outlier, strays.any(dim=0), weight


def _outside(ratio: Tensor, bounds: Bounds | None) -> Tensor:
    """[2, n]: below the bounds, and above them. The bounds themselves are inside."""
    low, high = bounds or (0.0, torch.inf)
    return torch.stack([ratio < low, ratio > high])


def _record_mask(metric_sums: MetricSums, name: str, outside: Tensor, counted: Tensor) -> None:
    metric_sums.mean(f"{name}_masked_ratio", outside.any(dim=0), counted)
    metric_sums.mean(f"{name}_under_low_ratio", outside[0], counted)
    metric_sums.mean(f"{name}_over_high_ratio", outside[1], counted)
