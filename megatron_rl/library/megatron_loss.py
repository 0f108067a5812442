"""`ShardedLoss`, the RL loss for your own Megatron `forward_step`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.objective import LossSum
from megatron_rl.library.loss import LossBase
from megatron_rl.library.tokens import TokenBatch
from megatron_rl.parallel.logprobs import Scores, Targets, vocab_parallel_scores
from megatron_rl.parallel.sharding import finalize_gradients, owned_span, sequence_shard
from megatron_rl.runtime.errors import UserError


class ShardedLoss(LossBase):
    """The policy loss for a Megatron `GPTModel` under tensor (TP) and context (CP) parallelism.

    Return `functools.partial(loss, batch=batch)` from your `forward_step`. The loss works on each
    rank's shard of the logits, which are never gathered. After the last backward pass, the gradient
    is divided by the token count of all micro-batches and ranks.

    Args:
        model_config: The model's `TransformerConfig`, with `calculate_per_token_loss=True`. The
            constructor sets its `finalize_model_grads_func`, which must not be replaced afterwards.
        vocab_size: The size of the real vocabulary, without Megatron's padding.
        *args: `loss` and `off_policy_correction`, as for `PolicyLoss`.
        **kwargs: Any arguments of `PolicyLoss`, such as `temperature` and `max_new_tokens`.

    Raises:
        UserError: `calculate_per_token_loss` is off, or the loss settings are not supported.

    Example:
        loss = ShardedLoss(model.config, vocab_size, LossConfig(clip_high=0.28))

        def forward_step(batches, model):
            batch = next(batches).to("cuda")
            logits = model(batch.tokens, batch.position_ids, None)
            return logits, functools.partial(loss, batch=batch)

        results = get_forward_backward_func()(forward_step_func=forward_step, ...)
        metrics = loss.metrics(results)
    """

    def __init__(self, model_config: Any, vocab_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not model_config.calculate_per_token_loss:
            raise UserError(
                "build the model with calculate_per_token_loss=True: without it, Megatron "
                "averages each micro-batch by itself"
            )
        self._model_config = model_config
        self._vocab_size = vocab_size
        model_config.finalize_model_grads_func = finalize_gradients

    def __call__(self, logits: Tensor, batch: TokenBatch) -> LossSum:
        """Compute the summed loss of the tokens that this rank owns in one micro-batch.

        Every rank of the TP x CP group must call this.

        Args:
            logits: This rank's shard of the output, [batch, length / CP, padded vocabulary / TP].
            batch: The complete micro-batch, also under context parallelism.

        Returns:
            A `LossSum`, which is the (loss, count, metrics) triple that Megatron's schedules
            expect.

        Raises:
            UserError: The logits have the wrong shape, or `finalize_model_grads_func` was replaced.
        """
        if self._model_config.finalize_model_grads_func is not finalize_gradients:
            raise UserError(
                "finalize_model_grads_func was replaced after ShardedLoss set it, and Megatron's "
                "default does not sum the count over tensor-parallel ranks: build ShardedLoss "
                "after the code that replaces it"
            )
        held = _held_positions(batch)
        scores = self._score(logits, batch, held)
        owned = owned_span(len(held))

        def select(tensor: Tensor) -> Tensor:
            return batch.scored_by_outputs(tensor)[:, held[owned]].flatten()

        logprobs, entropy, _ = (score[:, owned].flatten() for score in scores)
        shard = sequence_shard(select(batch.trainable), select(batch.sample_ids), batch.num_samples)
        return self._objective.policy(batch.policy_tokens(select, logprobs, entropy), shard)

    def logprobs(self, logits: Tensor, batch: TokenBatch) -> Tensor:
        """Return every token's logprob. All ranks of the TP x CP group must call this.

        Use the result as `old_logprobs` or `ref_logprobs`, or to compute a loss term of your own.
        Add such a term to the loss's `total` on each of these ranks. It still counts only once in
        the gradient, because a rank's gradient flows only through the tokens that it owns.

        Args:
            logits: This rank's shard of the output, [batch, length / CP, padded vocabulary / TP].
            batch: The complete micro-batch, also under context parallelism.

        Returns:
            The logprobs in float32, [batch, length], aligned with `batch.tokens`. They are 0 at
            tokens that are not trainable.
        """
        held = _held_positions(batch)
        owned = owned_span(len(held))
        local_logprobs = logits.new_zeros(batch.tokens.shape, dtype=torch.float32)
        local_logprobs[:, held[owned]] = self._score(logits, batch, held).logprobs[:, owned]
        # Exactly one rank owns each position, so the sum over the ranks fills every position.
        all_logprobs = local_logprobs.detach().clone()
        dist.all_reduce(all_logprobs, group=parallel_state.get_tensor_and_context_parallel_group())
        # The added difference is 0, and carries the gradient of the positions that this rank owns.
        by_output = all_logprobs + (local_logprobs - local_logprobs.detach())
        scored = batch.scored_by_outputs(batch.trainable)
        return torch.zeros_like(all_logprobs).masked_scatter(batch.trainable, by_output[scored])

    def metrics(self, results: Iterable[MetricSums]) -> dict[str, float]:
        """Return the metrics of one optimizer step. Every pipeline stage's ranks must call this.

        Args:
            results: The list that Megatron's forward-backward function returned on this rank.

        Returns:
            The metrics by name, such as `loss`, `kept_tokens` and `clip_ratio`.

        Raises:
            RunError: A user-defined policy loss gave NaN or infinity.
        """
        return self._metrics(results)

    def _score(self, logits: Tensor, batch: TokenBatch, held: Tensor) -> Scores:
        """Compute the logprob and entropy of the next token at each position in `held`."""
        ranks = self._model_config.tensor_model_parallel_size
        (rows, length, width) = logits.shape
        if (rows, length) != (len(batch.tokens), len(held)) or width * ranks < self._vocab_size:
            raise UserError(
                f"logits are {list(logits.shape)}, and should be [{len(batch.tokens)}, "
                f"{len(held)}, a vocabulary of {self._vocab_size} over {ranks} ranks]"
            )
        tokens = batch.scored_by_outputs(batch.tokens)[:, held].flatten()
        targets = Targets(np.arange(len(tokens)), tokens.cpu().numpy(), tokens.device)
        scores = vocab_parallel_scores(
            logits.flatten(0, 1), None, targets, self._vocab_size, self._temperature
        )
        return Scores(*(score.view(rows, length) for score in scores))


def _held_positions(batch: TokenBatch) -> Tensor:
    """Return the positions of the batch that Megatron gives to this context-parallel rank.

    Megatron cuts each sample into 2 x CP chunks, and gives rank r the r-th chunk from either end.
    """
    ranks = parallel_state.get_context_parallel_world_size()
    position = batch.position_ids[0]
    length = batch.tokens.shape[1]
    if ranks == 1:
        return torch.arange(length, device=position.device)
    lengths = length if batch.cu_seqlens is None else batch.cu_seqlens.diff()[batch.sample_ids[0]]
    chunk = position * 2 * ranks // lengths
    is_held = (
        torch.minimum(chunk, 2 * ranks - 1 - chunk) == parallel_state.get_context_parallel_rank()
    )
    return is_held.nonzero()[:, 0]
