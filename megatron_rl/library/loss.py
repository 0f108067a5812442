"""The loss for plain PyTorch, DDP and DeepSpeed. Megatron is not imported."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.objective import LossSum, Objective
from megatron_rl.algorithms.shard import Shard
from megatron_rl.config import LossConfig, OffPolicyCorrection
from megatron_rl.library.tokens import TokenBatch
from megatron_rl.runtime.errors import UserError


class LossBase:
    """The settings and the metrics that `PolicyLoss` and `ShardedLoss` share."""

    def __init__(
        self,
        loss: LossConfig | None = None,
        off_policy_correction: OffPolicyCorrection | None = None,
        *,
        temperature: float = 1.0,
        max_new_tokens: int | None = None,
    ) -> None:
        """Each config defaults to a run's: PPO's clipped loss, with no mask and no weight.

        `temperature` is the sampler's, and divides the logits. `max_new_tokens` is needed by the
        `sequence_sum` reduction.
        """
        if loss and loss.moe_aux_coef:
            raise UserError("loss.moe_aux_coef acts inside our trainer's model, not in your own")
        if loss and loss.reduction == "prompt_mean":
            raise UserError("prompt_mean needs whole groups' counts, which only our trainer has")
        if temperature <= 0:
            raise UserError(f"temperature must be above 0, not {temperature}")
        correction = off_policy_correction or OffPolicyCorrection()
        self._objective = Objective(loss or LossConfig(), correction, max_new_tokens)
        self._temperature = temperature

    def _metrics(self, parts: Iterable[MetricSums]) -> dict[str, float]:
        everyone = [MetricSums.merged(parts)]
        if dist.is_initialized():
            own, everyone = everyone[0], everyone * dist.get_world_size()
            # Sums and counts travel, since a mean of the ranks' means would weigh them wrongly.
            dist.all_gather_object(everyone, own)
        merged = MetricSums.merged(everyone)
        if error := self._objective.term.non_finite_error(merged):
            raise error
        return merged.metrics()


class PolicyLoss(LossBase):
    """The loss for a model that gives whole logits, with each rank holding different samples.

    Call it on each micro-batch of an update. It gives a sum and a count, and never a mean: divide
    the sums by `denominator` before backward, so that neither the micro-batches nor the number of
    ranks changes the gradient.
    """

    def __call__(self, logits: Tensor, batch: TokenBatch) -> LossSum:
        """The micro-batch's `total` and `count`, from logits [batch, length, vocabulary]."""
        return self.from_logprobs(*self.score(logits, batch), batch=batch)

    def score(self, logits: Tensor, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """Each token's logprob and entropy, lined up with `batch.tokens`. 0 where not trainable."""
        if logits.shape[:2] != batch.tokens.shape:
            raise UserError(
                f"logits are {list(logits.shape)} for tokens {list(batch.tokens.shape)}"
            )
        trainable = batch.trainable
        rows = logits[batch.scored_by_outputs(trainable)]
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        distribution = torch.distributions.Categorical(
            logits=rows / self._temperature, validate_args=False
        )
        zeros = rows.new_zeros(trainable.shape)
        logprobs = distribution.log_prob(batch.tokens[trainable])
        needs_gradient = self._objective.loss.entropy_coef or self._objective.term.reads("entropy")
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(needs_gradient)):
            entropy = distribution.entropy()
        return zeros.masked_scatter(trainable, logprobs), zeros.masked_scatter(trainable, entropy)

    def from_logprobs(
        self, logprobs: Tensor, entropy: Tensor | None = None, *, batch: TokenBatch
    ) -> LossSum:
        """As `__call__`, for a loop that computes its own logprobs.

        Both are [batch, length] and line up with `batch.tokens`, as `score` gives them.
        """
        flat_entropy = None if entropy is None else entropy.flatten()
        tokens = batch.policy_tokens(Tensor.flatten, logprobs.flatten(), flat_entropy)
        shard = Shard(batch.trainable.flatten(), batch.sample_ids.flatten(), batch.num_samples)
        return self._objective.policy(tokens, shard)

    def denominator(self, sums: Iterable[LossSum]) -> Tensor:
        """What to divide each `total` by, given all of this rank's micro-batches. A collective.

        DDP and ZeRO average gradients over the ranks, so this is the global count, clamped
        once, over the number of ranks.
        """
        count = torch.stack([each.count for each in sums]).sum()
        if not dist.is_initialized():
            return count.clamp(min=1)
        dist.all_reduce(count)  # ranks keep unequal numbers of tokens, which must weigh alike
        return count.clamp(min=1).double() / dist.get_world_size()

    def metrics(self, sums: Iterable[LossSum]) -> dict[str, float]:
        """`loss`, the counts and the masks' ratios, over all ranks. A collective."""
        return self._metrics(each.metric_sums for each in sums)
