"""The policy and value losses of one rank's tokens, as a sum and a count.

Nothing here divides by the count. The caller does that once it has the counts of all micro-batches
and ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.algorithms.corrections import Correction, compute_correction
from megatron_rl.algorithms.losses import kl_term, value_term
from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.policy_term import policy_term
from megatron_rl.algorithms.shard import SampleSums, Shard
from megatron_rl.config import Config
from megatron_rl.config.corrections import OffPolicyCorrection, anchor_conflict
from megatron_rl.config.objective import LossConfig
from megatron_rl.runtime.errors import UserError


class LossSum(NamedTuple):
    """The loss of one micro-batch on one rank, as a sum and a count.

    The loss of an optimizer step is the sum of all `total`s divided by the sum of all `count`s,
    which is clamped to at least 1.
    """

    total: Tensor
    """The total is the sum of this rank's token losses, a scalar with a gradient."""
    count: Tensor  # type: ignore[assignment]
    """The count is this rank's part of the denominator: tokens, samples, groups or pairs."""
    metric_sums: MetricSums
    """The loss's `metrics` method turns these accumulated sums into numbers."""


@dataclass(frozen=True)
class PolicyTokens:
    """The per-token inputs of the policy loss, each of shape [tokens].

    Entries of tokens that are not trainable are ignored, and may even be NaN.
    """

    logprobs: Tensor
    advantages: Tensor
    entropy: Tensor | None = None
    old_logprobs: Tensor | None = None
    """The old logprobs come from the step's starting weights. None means those are unchanged."""
    rollout_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    full_vocab_logprobs: Tensor | None = None
    """The KL term uses these full-vocabulary logprobs. `logprobs` may be over a sampling mask."""
    old_full_vocab_logprobs: Tensor | None = None
    """Distillation compares the teacher's logprobs with these full-vocabulary old logprobs.

    In both, all end-of-turn tokens count as a single token.
    """
    teacher_kl: Tensor | None = None
    """In top-k distillation, this differentiable KL takes the place of `teacher_logprobs`."""


class Objective:
    """The loss functions of the policy and the critic, for the tokens that one rank owns.

    Args:
        loss: The policy term, the KL and entropy terms and the reduction.
        correction: The off-policy masks and weights.
        max_new_tokens: The constant that the `sequence_sum` reduction divides by.
        distillation_coef: The weight of (teacher logprob - old logprob) in each token's advantage,
            or in top-k distillation that of the KL from the teacher in each token's loss.

    Raises:
        UserError: `sequence_sum` has no `max_new_tokens`, or the anchor conflicts with the
            correction.
    """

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
        """Return whether the loss's denominator depends on what the off-policy masks remove."""
        return self.correction.has_masks and self.loss.denominator == "kept"

    @property
    def needs_reference(self) -> bool:
        """Return whether the loss needs the reference model's logprobs."""
        return self.loss.kl_coef > 0 or self.term.reads("ref_logprobs")

    def kept(self, old: Tensor, rollout: Tensor | None, shard: Shard) -> Tensor:
        """Return the mask, [tokens], of the trainable tokens that pass the off-policy masks.

        Args:
            old: The trainer's logprobs under the step's starting weights, [tokens].
            rollout: The sampler's logprobs, [tokens], if there are any.
            shard: The tokens that this rank owns.
        """
        return compute_correction(
            old, rollout, SampleSums(shard), self.correction, MetricSums()
        ).kept

    def policy(
        self, tokens: PolicyTokens, shard: Shard, observe: Callable[[Tensor], None] | None = None
    ) -> LossSum:
        """Compute the summed policy loss of this rank's tokens of one micro-batch.

        All ranks that split the micro-batch must call this, because sums over samples are
        collectives.

        Args:
            tokens: The logprobs, advantages and other per-token inputs.
            shard: Which tokens are trainable, and which sample each belongs to.
            observe: An optional callback for the report. It gets a [tokens, 4] tensor with each
                token's logprob, old logprob, advantage and `Correction.masked_by`.

        Raises:
            UserError: The settings need an input that `tokens` does not have.
        """
        config = self.loss
        metric_sums = MetricSums()
        sums = SampleSums(shard)
        trainable = shard.trainable
        rollout = tokens.rollout_logprobs
        # Untrainable entries may be NaN, so they are replaced before any arithmetic.
        logprobs = tokens.logprobs.where(trainable, 0)
        advantages = tokens.advantages.where(trainable, 0)
        old = _or_default(tokens.old_logprobs, logprobs).detach().where(trainable, 0)
        full_vocab_logprobs = _or_default(tokens.full_vocab_logprobs, logprobs)
        if tokens.teacher_logprobs is not None:
            teacher_log_ratio = tokens.teacher_logprobs - _or_default(
                tokens.old_full_vocab_logprobs, full_vocab_logprobs
            )
            advantages = advantages + self._distillation_coef * teacher_log_ratio.detach().where(
                trainable, 0
            )
            metric_sums.mean("distillation/kl", -teacher_log_ratio, trainable)
        correction = compute_correction(old, rollout, sums, self.correction, metric_sums)
        kept = correction.kept
        if observe:
            observe(torch.stack([logprobs.detach(), old, advantages, correction.masked_by], dim=1))

        if rollout is not None:
            # Where the sampler's logprob is missing, the old logprob stands in for it.
            rollout = rollout.detach().to(old.dtype).where(trainable & rollout.isfinite(), old)
        inputs = {
            "logprobs": logprobs,
            "old_logprobs": old,
            "rollout_logprobs": _or_default(rollout, old),
            "anchor_logprobs": _or_default(rollout, old) if config.anchors_on_rollout else old,
            "ref_logprobs": None if tokens.ref_logprobs is None else tokens.ref_logprobs.detach(),
            "entropy": tokens.entropy,
            "advantages": advantages,
        }
        policy_losses, logged = self.term(inputs, sums, metric_sums)
        losses = correction.weight * policy_losses
        if config.kl_coef:
            if tokens.ref_logprobs is None:
                raise UserError("loss.kl_coef needs ref_logprobs")
            kl = kl_term(
                full_vocab_logprobs, tokens.ref_logprobs.detach(), kept, config.kl_estimator
            )
            losses = losses + config.kl_coef * kl
            metric_sums.mean("kl", kl, kept)
        if tokens.teacher_kl is not None:
            losses = losses + self._distillation_coef * tokens.teacher_kl
            metric_sums.mean("distillation/kl", tokens.teacher_kl, trainable)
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
        """Compute the critic's summed loss on this rank's tokens of one micro-batch.

        Args:
            values: The critic's values with their gradient, [tokens].
            old: The critic's values at the start of the step, [tokens].
            returns: The critic's targets, [tokens].
            clip: How far a value may move from its old value, or None for no clipping.
            shard: Which tokens are trainable, and which sample each belongs to.
        """
        metric_sums = MetricSums()
        sums = SampleSums(shard)
        uncorrected = compute_correction(old, None, sums, OffPolicyCorrection(), metric_sums)
        losses, clipped = value_term(values, old, returns, clip)
        metric_sums.mean("clip_ratio", clipped, shard.trainable)
        return self._reduce(losses, uncorrected, sums, metric_sums)

    def _reduce(
        self, losses: Tensor, correction: Correction, sums: SampleSums, metric_sums: MetricSums
    ) -> LossSum:
        """Weight the token losses as `loss.reduction` says, and return their sum with the count."""
        shard = sums.shard
        kept = correction.kept
        counts_kept = self.loss.denominator == "kept"
        losses = losses.where(kept, 0)
        count = (kept if counts_kept else shard.trainable).sum()
        if shard.pairs is not None:
            count = shard.pairs.counts_pair.sum()
        elif self.loss.reduction == "prompt_mean":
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


def build_objective(config: Config, device: torch.device) -> Objective:
    """Build a run's `Objective`, and test a user-defined loss on synthetic tokens on `device`."""
    objective = Objective(
        config.loss,
        config.off_policy_correction,
        config.longest_response,
        config.distillation.coef,
    )
    # The test uses a separate instance, because a user's loss class may keep state between calls.
    policy_term(config.loss).self_test(device, objective.needs_reference)
    return objective


def _or_default(tensor: Tensor | None, default: Tensor) -> Tensor:
    return default if tensor is None else tensor
