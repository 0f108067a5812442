"""Off-policy masks and weights, from the gap between the trainer and the sampler."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.algorithms.losses import log_ratio
from megatron_rl.algorithms.shard import Shard
from megatron_rl.algorithms.tally import Tally
from megatron_rl.config.objective import Bounds, OffPolicyCorrection
from megatron_rl.errors import UserError

NO_LOGPROBS = (
    "off_policy_correction needs the sampler's rollout_logprobs, and these rollouts have none"
)


class Correction(NamedTuple):
    kept: Tensor
    weight: Tensor | float


@torch.no_grad()
def correct(
    old: Tensor, rollout: Tensor | None, shard: Shard, config: OffPolicyCorrection, tally: Tally
) -> Correction:
    """The outlier mask, the token mask, the weight and the sequence mask, in that order."""
    trainable = shard.trainable
    if rollout is None:
        if config.enabled:
            raise UserError(NO_LOGPROBS)
        return Correction(trainable, 1.0)

    known = trainable & rollout.isfinite()
    log_rho = log_ratio(old.double(), rollout.double(), known)
    rho = log_rho.exp()
    tally.total("missing_rollout_logprobs", trainable & ~known)
    tally.distribution("is_ratio", rho, trainable)

    inside = trainable & ~_outside(rho, config.token_bounds).any(dim=0)
    kept, weight = inside, torch.ones_like(rho)
    reached_token_mask = trainable
    if config.needs_whole_samples:
        samples = _judge_samples(log_rho, inside, shard, config, tally)
        reached_token_mask = trainable & samples.no_outlier[shard.sample]
        kept, weight = inside & samples.kept[shard.sample], samples.weight[shard.sample]
    tally.mean("token_mask_ratio", reached_token_mask & ~inside, trainable)

    if config.tis_ratio_type == "token":
        cap = config.token_tis_ratio_clip_high
        weight = rho.clamp(max=cap)
        tally.mean("tis_token_clip_high_ratio", rho > cap, reached_token_mask & inside)
    return Correction(kept, weight.to(old.dtype))


class _Verdicts(NamedTuple):
    no_outlier: Tensor
    kept: Tensor
    weight: Tensor


def _judge_samples(
    log_rho: Tensor, inside: Tensor, shard: Shard, config: OffPolicyCorrection, tally: Tally
) -> _Verdicts:
    """The corrections that need a whole sample. One collective serves them all."""
    outliers = _outside(log_rho.exp(), config.outlier_bounds) & shard.trainable
    sums = shard.sum_per_sample(*outliers, shard.trainable, inside, log_rho.where(inside, 0))
    has_outlier, (trainable, survivors, log_product) = sums[:2] > 0, sums[2:]
    counted = (trainable > 0) & shard.counts_samples

    no_outlier = ~has_outlier.any(dim=0)
    if config.outlier_bounds:
        _tally_mask(tally, "outlier_seq", has_outlier, counted)

    weight = torch.ones_like(log_product)
    if config.tis_ratio_type == "sequence":
        cap = config.sequence_tis_ratio_clip_high
        weight = log_product.exp().clamp(max=cap)
        tally.mean("tis_seq_clip_high_ratio", no_outlier & (log_product.exp() > cap), counted)

    geometric = config.sequence_mask_metric == "geometric"
    statistic = (log_product / survivors.clamp(min=1) if geometric else log_product).exp()
    strays = _outside(statistic, config.sequence_bounds) & no_outlier
    if config.sequence_bounds:
        _tally_mask(tally, f"{'geo' if geometric else 'product'}_sequence_mask", strays, counted)
    return _Verdicts(no_outlier, no_outlier & ~strays.any(dim=0), weight)


def _outside(ratio: Tensor, bounds: Bounds | None) -> Tensor:
    """[2, n]: below the bounds, and above them. The bounds themselves are inside."""
    low, high = bounds or (0.0, torch.inf)
    return torch.stack([ratio < low, ratio > high])


def _tally_mask(tally: Tally, name: str, outside: Tensor, counted: Tensor) -> None:
    tally.mean(f"{name}_masked_ratio", outside.any(dim=0), counted)
    tally.mean(f"{name}_under_low_ratio", outside[0], counted)
    tally.mean(f"{name}_over_high_ratio", outside[1], counted)
