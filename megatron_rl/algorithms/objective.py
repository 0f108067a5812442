"""A shard's loss as a sum and a count. Nothing here divides by the count."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.algorithms.corrections import Correction, correct
from megatron_rl.algorithms.losses import kl_term, policy_term, value_term
from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.shard import SampleSums, Shard
from megatron_rl.config.objective import LossConfig, OffPolicyCorrection
from megatron_rl.runtime.errors import UserError


class LossSum(NamedTuple):
    """The update's loss is the sum of every `total` over max(the sum of every `count`, 1)."""

    total: Tensor
    count: Tensor  # type: ignore[assignment]
    metric_sums: MetricSums

    @property
    def tally(self) -> MetricSums:
        """`metric_sums`, under the name that programs may know it by."""
        return self.metric_sums


@dataclass(frozen=True)
class PolicyTokens:
    """Per-token inputs, each [tokens]. Entries that are not trainable may hold anything."""

    logprobs: Tensor
    advantages: Tensor
    entropy: Tensor | None = None
    old_logprobs: Tensor | None = None
    """None when the weights have not changed since the step began."""
    rollout_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None


@dataclass(frozen=True)
class Objective:
    loss: LossConfig
    correction: OffPolicyCorrection
    max_new_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.loss.reduction == "sequence_sum" and not self.max_new_tokens:
            raise UserError("the sequence_sum reduction divides by max_new_tokens: pass it")

    def policy(
        self, tokens: PolicyTokens, shard: Shard, observe: Callable[[Tensor], None] | None = None
    ) -> LossSum:
        """`observe` gets [tokens, 4]: the logprob, the old one, the advantage and `masked_by`."""
        config, metric_sums, sums = self.loss, MetricSums(), SampleSums(shard)
        logprobs = tokens.logprobs.where(shard.trainable, 0)
        advantages = tokens.advantages.where(shard.trainable, 0)
        old = (logprobs if tokens.old_logprobs is None else tokens.old_logprobs).detach()
        sums.add(drift=logprobs - old)
        correction = correct(old, tokens.rollout_logprobs, sums, self.correction, metric_sums)
        kept = correction.kept
        if observe:
            observe(torch.stack([logprobs.detach(), old, advantages, correction.masked_by], dim=1))

        policy, clipped = policy_term(logprobs, old, advantages, sums, config)
        losses = correction.weight * policy
        if config.kl_coef:
            if tokens.ref_logprobs is None:
                raise UserError("loss.kl_coef needs ref_logprobs")
            kl = kl_term(logprobs, tokens.ref_logprobs.detach(), kept, config.kl_estimator)
            losses = losses + config.kl_coef * kl
            metric_sums.mean("kl", kl, kept)
        if config.entropy_coef:
            if tokens.entropy is None:
                raise UserError("loss.entropy_coef needs the entropy")
            losses = losses - config.entropy_coef * tokens.entropy
        if tokens.entropy is not None:
            metric_sums.mean("entropy", tokens.entropy, kept)
        metric_sums.mean("clip_ratio", clipped, kept)
        return self._reduce(losses, correction, sums, metric_sums)

    def value(
        self, values: Tensor, old: Tensor, returns: Tensor, clip: float | None, shard: Shard
    ) -> LossSum:
        metric_sums, sums = MetricSums(), SampleSums(shard)
        uncorrected = correct(old, None, sums, OffPolicyCorrection(), metric_sums)
        losses, clipped = value_term(values, old, returns, clip)
        metric_sums.mean("clip_ratio", clipped, shard.trainable)
        return self._reduce(losses, uncorrected, sums, metric_sums)

    def _reduce(
        self, losses: Tensor, correction: Correction, sums: SampleSums, metric_sums: MetricSums
    ) -> LossSum:
        shard, kept, counts_kept = sums.shard, correction.kept, self.loss.denominator == "kept"
        losses = losses.where(kept, 0)
        count = (kept if counts_kept else shard.trainable).sum()
        if self.loss.reduction != "token_mean":
            lengths = sums["inside"] * correction.sample_kept if counts_kept else sums["trainable"]
            count = (lengths > 0).sum() * shard.counts_samples
            if self.loss.reduction == "sequence_mean":
                losses = losses / lengths.clamp(min=1).to(losses.dtype)[shard.sample]
            else:
                assert self.max_new_tokens is not None
                losses = losses / self.max_new_tokens
        metric_sums.total("trainable_tokens", shard.trainable)
        metric_sums.total("kept_tokens", kept)
        metric_sums.quotient("loss", losses, count)
        return LossSum(losses.sum(), count, metric_sums)
