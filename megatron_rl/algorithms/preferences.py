"""Direct preference optimization (DPO), as a sum over the tokens that one rank owns.

A pair's loss depends on all tokens of both of its responses. Those may lie on several ranks, and in
two micro-batches. So each pair's margin is first computed without a gradient. It gives a weight,
and the gradient is then that of each token's logprob times this weight.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from megatron_rl.algorithms.losses import Term
from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.shard import Shard


def record_log_ratios(logprobs: Tensor, ref_logprobs: Tensor, shard: Shard) -> None:
    """Write the log-ratio of each response in a micro-batch to `shard.pairs.log_ratios`.

    A response's log-ratio is the sum over its tokens of the policy's logprob minus the reference
    model's. This is a collective over the ranks that split the micro-batch.

    Args:
        logprobs: The policy's logprobs, [tokens].
        ref_logprobs: The reference model's logprobs, [tokens].
        shard: The tokens that this rank owns.
    """
    pairs = shard.pairs
    assert pairs is not None
    table = pairs.log_ratios.view(-1)
    differences = logprobs.detach().double() - ref_logprobs.double()
    per_token = torch.stack([differences, torch.ones_like(differences)])
    response = 2 * pairs.pair + (pairs.sign < 0)
    sums = table.new_zeros(2, len(table)).index_add_(1, response, per_token)
    # Other ranks own the remaining tokens of these responses, and all ranks need the same margins.
    log_ratios, token_counts = shard.sum_over_shards(sums)
    table.copy_(log_ratios.where(token_counts > 0, table))


def dpo(
    logprobs: Tensor, ref_logprobs: Tensor, shard: Shard, metric_sums: MetricSums, beta: float
) -> Term:
    """Compute DPO's loss, -logsigmoid(beta * margin), for the pairs of one micro-batch.

    Args:
        logprobs: The policy's logprobs with their gradient, [tokens].
        ref_logprobs: The reference model's logprobs, [tokens].
        shard: The tokens that this rank owns. For the gradient, `shard.pairs` must already hold the
            log-ratio of any response whose partner is here and which comes in a later micro-batch.
        metric_sums: This gets `dpo/accuracy` and `dpo/margin`.
        beta: The factor on the margin.

    Returns:
        The losses, [tokens], and an empty dict. One token of each pair has the pair's whole loss as
        its value, and the others have 0. Every token has its own part of the gradient.
    """
    record_log_ratios(logprobs, ref_logprobs, shard)
    pairs = shard.pairs
    assert pairs is not None
    chosen, rejected = pairs.log_ratios[pairs.pair].unbind(dim=1)
    margin = chosen - rejected
    metric_sums.mean("dpo/accuracy", (margin > 0).double(), pairs.counts_pair)
    metric_sums.mean("dpo/margin", margin, pairs.counts_pair)

    values = -logsigmoid(beta * margin).where(pairs.counts_pair, 0)
    # This is the derivative of the pair's loss by the logprob of one of its tokens.
    slopes = -beta * torch.sigmoid(-beta * margin) * pairs.sign
    zero_with_gradient = logprobs - logprobs.detach()
    return values.to(logprobs.dtype) + slopes.to(logprobs.dtype) * zero_with_gradient, {}
