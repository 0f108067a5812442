"""A shard's loss as a sum and a count. Nothing here divides by the count."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.algorithms.corrections import Correction, correct
from megatron_rl.algorithms.losses import kl_term, value_term
from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.policy_term import policy_term
from megatron_rl.algorithms.shard import SampleSums, Shard
from megatron_rl.config import Config
from megatron_rl.config.objective import LossConfig, OffPolicyCorrection, anchor_conflict
from megatron_rl.runtime.errors import UserError


class LossSum(NamedTuple):
    """The update's loss is the sum of every `total` over max(the sum of every `count`, 1)."""

    total: Tensor
    """The sum of this rank's token losses, with its gradient."""
    count: Tensor  # type: ignore[assignment]
    """How many tokens that is, or samples under a `sequence_` reduction."""
    metric_sums: MetricSums
    """What the loss's `metrics` turns into numbers."""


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
    teacher_logprobs: Tensor | None = None
    whole_logprobs: Tensor | None = None
    """Over the whole vocabulary, where `logprobs` are over a sampling mask."""
    old_whole_logprobs: Tensor | None = None
    """What the teacher's logprobs are compared with. In both, all end tokens count as one."""


class Objective:
    """The policy's and the critic's loss, on the tokens that one rank owns."""

    def __init__(
        self,
        loss: LossConfig,
        correction: OffPolicyCorrection,
        max_new_tokens: int | None = None,
        distillation_coef: float = 0.0,
    ) -> None:
        if loss.reduction == "sequence_sum" and not max_new_tokens:
            raise UserError("the sequence_sum reduction divides by max_new_tokens: pass it")
        if conflict := anchor_conflict(loss, correction):
            raise UserError(conflict)
        self.loss = loss
        self.correction = correction
        self.max_new_tokens = max_new_tokens
        self.term = policy_term(loss)
        self._distillation_coef = distillation_coef

    @property
    def masks_change_the_count(self) -> bool:
        return self.correction.has_masks and self.loss.denominator == "kept"

    @property
    def needs_reference(self) -> bool:
        return self.loss.kl_coef > 0 or self.term.reads("ref_logprobs")

    def kept(self, old: Tensor, rollout: Tensor | None, shard: Shard) -> Tensor:
        """The tokens that `policy` will keep."""
        return correct(old, rollout, SampleSums(shard), self.correction, MetricSums()).kept

    def policy(
        self, tokens: PolicyTokens, shard: Shard, observe: Callable[[Tensor], None] | None = None
    ) -> LossSum:
        """`observe` gets [tokens, 4]: the logprob, the old one, the advantage and `masked_by`."""
        config = self.loss
        metric_sums = MetricSums()
        sums = SampleSums(shard)
        trainable = shard.trainable
        rollout = tokens.rollout_logprobs
        logprobs, advantages = (x.where(trainable, 0) for x in (tokens.logprobs, tokens.advantages))
        old = _given_or(tokens.old_logprobs, logprobs).detach().where(trainable, 0)
        whole = _given_or(tokens.whole_logprobs, logprobs)
        if tokens.teacher_logprobs is not None:
            gap = tokens.teacher_logprobs - _given_or(tokens.old_whole_logprobs, whole)
            advantages = advantages + self._distillation_coef * gap.detach().where(trainable, 0)
            metric_sums.mean("distillation/kl", -gap, trainable)
        correction = correct(old, rollout, sums, self.correction, metric_sums)
        kept = correction.kept
        if observe:
            observe(torch.stack([logprobs.detach(), old, advantages, correction.masked_by], dim=1))

        if rollout is not None:
            rollout = rollout.detach().to(old.dtype).where(trainable & rollout.isfinite(), old)
        inputs = {
            "logprobs": logprobs,
            "old_logprobs": old,
            "rollout_logprobs": _given_or(rollout, old),
            "anchor_logprobs": _given_or(rollout, old) if config.anchors_on_rollout else old,
            "ref_logprobs": None if tokens.ref_logprobs is None else tokens.ref_logprobs.detach(),
            "entropy": tokens.entropy,
            "advantages": advantages,
        }
        policy, logged = self.term(inputs, sums, metric_sums)
        losses = correction.weight * policy
        if config.kl_coef:
            if tokens.ref_logprobs is None:
                raise UserError("loss.kl_coef needs ref_logprobs")
            kl = kl_term(whole, tokens.ref_logprobs.detach(), kept, config.kl_estimator)
            losses = losses + config.kl_coef * kl
            metric_sums.mean("kl", kl, kept)
        if config.entropy_coef:
            if tokens.entropy is None:
                raise UserError("loss.entropy_coef needs the entropy")
            losses = losses - config.entropy_coef * tokens.entropy
        if tokens.entropy is not None:
            metric_sums.mean("entropy", tokens.entropy, kept)
        for name, values in ({"clip_ratio": torch.zeros_like(kept)} | logged).items():
            metric_sums.mean(name, values, kept)
        return self._reduce(losses, correction, sums, metric_sums)

    def value(
        self, values: Tensor, old: Tensor, returns: Tensor, clip: float | None, shard: Shard
    ) -> LossSum:
        metric_sums = MetricSums()
        sums = SampleSums(shard)
        uncorrected = correct(old, None, sums, OffPolicyCorrection(), metric_sums)
        losses, clipped = value_term(values, old, returns, clip)
        metric_sums.mean("clip_ratio", clipped, shard.trainable)
        return self._reduce(losses, uncorrected, sums, metric_sums)

    def _reduce(
        self, losses: Tensor, correction: Correction, sums: SampleSums, metric_sums: MetricSums
    ) -> LossSum:
        shard = sums.shard
        kept = correction.kept
        counts_kept = self.loss.denominator == "kept"
        losses = losses.where(kept, 0)
        count = (kept if counts_kept else shard.trainable).sum()
        if self.loss.reduction == "prompt_mean":
            assert shard.prompts is not None
            losses = losses / shard.prompts.tokens.clamp(min=1)
            count = shard.prompts.count
        elif self.loss.reduction != "token_mean":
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


def objective_of(config: Config, device: torch.device) -> Objective:
    """A run's. A user's own loss is tried out on that device."""
    settings = config.loss, config.off_policy_correction, config.rollout.max_new_tokens
    objective = Objective(*settings, config.distillation.coef)
    # On an instance of its own, since a class may keep state.
    policy_term(config.loss).try_out(device, objective.needs_reference)
    return objective


def _given_or(tensor: Tensor | None, default: Tensor) -> Tensor:
    return default if tensor is None else tensor
