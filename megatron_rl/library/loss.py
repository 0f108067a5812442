"""`PolicyLoss`, the RL loss for plain PyTorch, DDP and DeepSpeed. It does not import Megatron."""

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
        """Check the settings and build the objective. `PolicyLoss` describes the arguments."""
        if loss and loss.moe_aux_coef:
            raise UserError(
                "loss.moe_aux_coef applies only to the model that megatron_rl.train builds: leave "
                "it at 0, and add a load-balancing loss in your own model"
            )
        if loss and loss.reduction == "prompt_mean":
            raise UserError(
                "the prompt_mean reduction needs each group's token count over all ranks, which "
                "only megatron_rl.train has: choose another loss.reduction"
            )
        if loss and loss.compares_pairs:
            raise UserError(
                "dpo needs both responses of a pair on one rank, which RolloutLoader does not "
                "arrange: use megatron_rl.train or megatron_rl.Trainer for `loss.policy: dpo`"
            )
        if temperature <= 0:
            raise UserError(f"temperature must be above 0, not {temperature}")
        correction = off_policy_correction or OffPolicyCorrection()
        self._objective = Objective(loss or LossConfig(), correction, max_new_tokens)
        self._temperature = temperature

    def _metrics(self, parts: Iterable[MetricSums]) -> dict[str, float]:
        """Merge this rank's metric sums with those of all other ranks, and return the metrics."""
        local_sums = MetricSums.merged(parts)
        sums_by_rank = [local_sums]
        if dist.is_initialized():
            sums_by_rank *= dist.get_world_size()
            # Sums and counts are gathered, since a mean of ranks' means weights tokens unequally.
            dist.all_gather_object(sums_by_rank, local_sums)
        merged = MetricSums.merged(sums_by_rank)
        if error := self._objective.term.non_finite_error(merged):
            raise error
        return merged.metrics()


class PolicyLoss(LossBase):
    """The policy loss for a model that returns full logits, alone or under DDP or DeepSpeed.

    Call it on each micro-batch of an optimizer step. It returns a sum and a count, never a mean.
    Divide the sums by `denominator` before the backward pass. The gradient then does not depend on
    how the samples are split among micro-batches and ranks.

    Args:
        loss: The policy term, its clip range, the KL and entropy terms and the reduction. The
            default is PPO's clipped loss, averaged over tokens.
        off_policy_correction: Masks and weights on the importance ratio between trainer and
            sampler. The default applies none.
        temperature: The temperature that the rollouts were sampled at. Logits are divided by it.
        max_new_tokens: The limit on a response's length. Only the `sequence_sum` reduction needs
            it.

    Raises:
        UserError: The settings conflict, or only `megatron_rl.train` supports them (`dpo`,
            `prompt_mean` and `moe_aux_coef`).

    Example:
        >>> model = torch.nn.Embedding(10, 10)  # any function from token ids to logits
        >>> group = [Sample([5, 6], [8, 9, 2], reward=1.0), Sample([5, 6], [4, 2], reward=0.0)]
        >>> loss = PolicyLoss(LossConfig(clip_high=0.28))
        >>> for step in RolloutLoader([group]):
        ...     sums = [loss(model(batch.tokens), batch) for batch in step.micro_batches]
        ...     (sum(loss_sum.total for loss_sum in sums) / loss.denominator(sums)).backward()
        >>> loss.metrics(sums)["kept_tokens"]
        5
    """

    def __call__(self, logits: Tensor, batch: TokenBatch) -> LossSum:
        """Compute the summed loss of one micro-batch from the model's logits.

        Args:
            logits: The model's output for `batch.tokens`, [batch, length, vocabulary], not shifted.
            batch: The micro-batch.

        Returns:
            A `LossSum`: the sum of the token losses as `total`, and how many there are as `count`.
        """
        return self.from_logprobs(*self.score(logits, batch), batch=batch)

    def score(self, logits: Tensor, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """Compute each token's logprob and the entropy of the distribution that predicts it.

        Args:
            logits: The model's output for `batch.tokens`, [batch, length, vocabulary], not shifted.
            batch: The micro-batch.

        Returns:
            The logprobs and the entropies. Both are [batch, length], aligned with `batch.tokens`,
            and 0 at tokens that are not trainable. The entropies have a gradient only if the loss
            uses them.

        Raises:
            UserError: The first two dimensions of `logits` differ from the shape of `batch.tokens`.
        """
        if logits.shape[:2] != batch.tokens.shape:
            raise UserError(
                f"logits are {list(logits.shape)} for tokens {list(batch.tokens.shape)}: pass "
                "the model's output for batch.tokens, without shifting or cutting it"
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
        """Compute the summed loss of one micro-batch from logprobs that your loop computed.

        Args:
            logprobs: Each token's logprob with its gradient, [batch, length]. Entry `[b, t]` is the
                logprob of `batch.tokens[b, t]`, as `score` returns it.
            entropy: Each token's entropy, in the same layout. `LossConfig.entropy_coef` needs it.
            batch: The micro-batch.

        Returns:
            A `LossSum`: the sum of the token losses as `total`, and how many there are as `count`.
        """
        flat_entropy = None if entropy is None else entropy.flatten()
        tokens = batch.policy_tokens(Tensor.flatten, logprobs.flatten(), flat_entropy)
        shard = Shard(batch.trainable.flatten(), batch.sample_ids.flatten(), batch.num_samples)
        return self._objective.policy(tokens, shard)

    def denominator(self, sums: Iterable[LossSum]) -> Tensor:
        """Return the number to divide each `total` by before backward. All ranks must call this.

        Args:
            sums: The results of this loss for all of this rank's micro-batches in one optimizer
                step.

        Returns:
            A scalar: the count over all ranks, clamped to at least 1, divided by the number of
            ranks. That division cancels the averaging of gradients in DDP and ZeRO.
        """
        count = torch.stack([loss_sum.count for loss_sum in sums]).sum()
        if not dist.is_initialized():
            return count.clamp(min=1)
        # Ranks hold different numbers of tokens, and every token must get the same weight.
        dist.all_reduce(count)
        return count.clamp(min=1).double() / dist.get_world_size()

    def metrics(self, sums: Iterable[LossSum]) -> dict[str, float]:
        """Return the metrics of one optimizer step over all ranks. All ranks must call this.

        Args:
            sums: The results of this loss for all of this rank's micro-batches.

        Returns:
            The metrics by name, such as `loss`, `kept_tokens`, `clip_ratio` and the ratios of the
            off-policy masks.

        Raises:
            RunError: A user-defined policy loss gave NaN or infinity.
        """
        return self._metrics(loss_sum.metric_sums for loss_sum in sums)
