"""Find a model's likeliest next tokens over a vocabulary that is split over ranks.

As for logprobs, each tensor-parallel rank computes its slice's logits one tile at a time. It keeps
only a running log-sum-exp and the k highest logits of each position.
"""

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from megatron_rl.data.top_tokens import TopTokens
from megatron_rl.parallel.logprobs import EMPTY, logit_tiles, merge_tile, slice_ids


@torch.no_grad()
def vocab_parallel_top_k(
    inputs: Tensor, weight: Tensor, k: int, vocab_size: int, temperature: float
) -> TopTokens:
    """Return the k likeliest tokens of each row under softmax(inputs @ weight.T / temperature).

    This is a collective over the tensor-parallel (TP) ranks, which all get the same result.

    Args:
        inputs: [rows, hidden] The final hidden states, which are the same on every TP rank.
        weight: [vocabulary / TP, hidden] This rank's slice of the output layer.
        k: The number of tokens for each row. A smaller vocabulary is returned whole.
        vocab_size: The true size of the vocabulary. Higher ids are padding, and are never returned.
        temperature: The sampling temperature, by which the logits are divided.
    """
    k = min(k, vocab_size)
    log_sum = inputs.new_full((len(inputs),), EMPTY, dtype=torch.float64)
    entropy = torch.zeros_like(log_sum)
    # A slice with fewer than k ids keeps some of these placeholders, until the ranks merge.
    best = inputs.new_full((len(inputs), k), EMPTY, dtype=torch.float32)
    best_ids = torch.zeros_like(best, dtype=torch.int64)
    for tile_ids, logits in logit_tiles(inputs, weight, slice_ids(len(weight), vocab_size)):
        tile_best, columns = logits.topk(min(k, len(tile_ids)), sorted=False)
        best, order = torch.cat([best, tile_best.float()], dim=1).topk(k, sorted=False)
        best_ids = torch.cat([best_ids, columns + tile_ids.start], dim=1).gather(1, order)
        log_sum, entropy = merge_tile(logits, log_sum, entropy, temperature)

    # Any slice may hold some of the top k, so every rank needs the candidates of all slices. They
    # travel in one tensor, because float64 holds the ids exactly.
    local = torch.cat([log_sum[:, None], best.double(), best_ids.double()], dim=1)
    slices = tensor_parallel.gather_from_sequence_parallel_region(local[None])
    log_sums, candidates, candidate_ids = (
        part.flatten(1) for part in slices.transpose(0, 1).split([1, k, k], dim=2)
    )
    # The sort is stable, so that all ranks break ties in the same way.
    order = candidates.argsort(dim=1, descending=True, stable=True)[:, :k]
    logprobs = candidates.gather(1, order) / temperature - log_sums.logsumexp(1, keepdim=True)
    return TopTokens(candidate_ids.gather(1, order).int(), logprobs.float())
