"""The sharded loss, for a user's own Megatron `forward_step`."""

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
    """The loss for a stock GPTModel, whose logits are [batch, length / CP, vocabulary / TP].

    Return `functools.partial(loss, batch=batch)` from your `forward_step`. The logits are never
    gathered, and the gradient is divided by the whole update's count after the last backward.
    """

    def __init__(self, model_config: Any, vocab_size: int, *args: Any, **kwargs: Any) -> None:
        """`vocab_size` leaves out Megatron's padding. The rest is as for `PolicyLoss`.

        Sets `model_config.finalize_model_grads_func`, which divides by the global count.
        """
        super().__init__(*args, **kwargs)
        if not model_config.calculate_per_token_loss:
            raise UserError(
                "build the model with calculate_per_token_loss=True: without it, Megatron "
                "averages each micro-batch by itself"
            )
        self._model_config, self._vocab_size = model_config, vocab_size
        model_config.finalize_model_grads_func = finalize_gradients

    def __call__(self, logits: Tensor, batch: TokenBatch) -> LossSum:
        """What Megatron wants of a loss function. `batch` is whole, even with CP."""
        if self._model_config.finalize_model_grads_func is not finalize_gradients:
            raise UserError(
                "finalize_model_grads_func was replaced after ShardedLoss set it, and Megatron's "
                "own does not sum the count over tensor-parallel ranks"
            )
        held = _held_positions(batch)
        scores = self._score(logits, batch, held)
        owned = owned_span(len(held))

        def select(tensor: Tensor) -> Tensor:
            return batch.scored_by_outputs(tensor)[:, held[owned]].flatten()

        logprobs, entropy, _ = (each[:, owned].flatten() for each in scores)
        shard = sequence_shard(select(batch.trainable), select(batch.sample_ids), batch.num_samples)
        return self._objective.policy(batch.policy_tokens(select, logprobs, entropy), shard)

    def logprobs(self, logits: Tensor, batch: TokenBatch) -> Tensor:
        """[batch, length], lined up with `batch.tokens`, and the same on every TP x CP rank.

        A term of your own on them, added to the loss's `total` on each of those ranks, counts once
        in the gradient: a rank's gradient flows only through the tokens that it owns.
        """
        held = _held_positions(batch)
        owned = owned_span(len(held))
        own = logits.new_zeros(batch.tokens.shape, dtype=torch.float32)
        own[:, held[owned]] = self._score(logits, batch, held).logprobs[:, owned]
        # Each position has one owner, so the sum over the ranks puts the whole together.
        whole = own.detach().clone()
        dist.all_reduce(whole, group=parallel_state.get_tensor_and_context_parallel_group())
        by_output = whole + (own - own.detach())
        scored = batch.scored_by_outputs(batch.trainable)
        return torch.zeros_like(whole).masked_scatter(batch.trainable, by_output[scored])

    def metrics(self, results: Iterable[MetricSums]) -> dict[str, float]:
        """From what Megatron's schedule returned. A collective, for every stage."""
        return self._metrics(results)

    def _score(self, logits: Tensor, batch: TokenBatch, held: Tensor) -> Scores:
        ranks, (rows, length, width) = self._model_config.tensor_model_parallel_size, logits.shape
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
        return Scores(*(each.view(rows, length) for each in scores))


def _held_positions(batch: TokenBatch) -> Tensor:
    """Megatron cuts each sample into 2 x CP chunks, and gives rank r the r-th from either end."""
    ranks = parallel_state.get_context_parallel_world_size()
    position, length = batch.position_ids[0], batch.tokens.shape[1]
    if ranks == 1:
        return torch.arange(length, device=position.device)
    lengths = length if batch.cu_seqlens is None else batch.cu_seqlens.diff()[batch.sample_ids[0]]
    chunk = position * 2 * ranks // lengths
    mine = torch.minimum(chunk, 2 * ranks - 1 - chunk) == parallel_state.get_context_parallel_rank()
    return mine.nonzero()[:, 0]
