"""Sampling of the next token from logits, with temperature, top-k and top-p.

The caller supplies one uniform random number for each row. A request's token therefore depends
only on its own seed, and not on which other requests share the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.inference.engine import Request

# Top-p first looks at this many of the likeliest tokens, because sorting the vocabulary is slow.
FIRST_TOP_P_CANDIDATES = 256


class SampledToken(NamedTuple):
    """One sampled token, with its logprob and the set of tokens that it was drawn from."""

    token: int
    logprob: float
    """The logprob includes the temperature, and is normalised over the `allowed` tokens."""
    allowed: np.ndarray | None
    """This array holds the ids that top-k and top-p kept. It is None if neither was applied."""


def sample(
    logits: Tensor, requests: Sequence[Request], uniforms: Sequence[float]
) -> list[SampledToken]:
    """Sample one token for each request, by inverting the cumulative distribution of its row.

    Only the request's settings apply. The defaults in the model's generation config are ignored.

    Args:
        logits: The next-token logits, of shape [requests, vocabulary].
        requests: Each row's temperature, top-k and top-p. Temperature 0 takes the likeliest token,
            and reports its logprob at temperature 1.
        uniforms: One random number in [0, 1) for each row.

    Returns:
        One sampled token for each row, in order.
    """
    temperatures = [request.temperature for request in requests]
    # Both lists go into one tensor, so that they take one copy to the GPU.
    settings = torch.tensor([temperatures, uniforms], dtype=torch.float64, device=logits.device)
    temperature, uniform = settings[..., None]
    is_greedy = temperature == 0
    logprobs = (logits.float() / temperature.float().masked_fill(is_greedy, 1)).log_softmax(dim=1)

    # Rows with the same top-p and top-k are truncated together.
    rows_by_limits: dict[tuple[float, int | None], list[int]] = {}
    for row, request in enumerate(requests):
        if request.truncates:
            rows_by_limits.setdefault((request.top_p, request.top_k), []).append(row)
    allowed: dict[int, np.ndarray] = {}
    for (top_p, top_k), rows in rows_by_limits.items():
        logprobs[rows], kept_ids = _truncate(logprobs[rows], top_p, top_k)
        allowed.update(zip(rows, kept_ids, strict=True))

    cumulative = logprobs.exp().cumsum(dim=1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    if 0 in temperatures:
        tokens = torch.where(is_greedy, logprobs.argmax(dim=1, keepdim=True), tokens)
    # Rounding or a NaN can make the search end one place past the vocabulary.
    tokens = tokens.clamp(max=logits.shape[1] - 1)
    token_ids = tokens[:, 0].tolist()
    token_logprobs = logprobs.gather(1, tokens)[:, 0].tolist()
    return [
        SampledToken(token, logprob, allowed.get(row))
        for row, (token, logprob) in enumerate(zip(token_ids, token_logprobs, strict=True))
    ]


def _truncate(logprobs: Tensor, top_p: float, top_k: int | None) -> tuple[Tensor, list[np.ndarray]]:
    """Keep the `top_k` likeliest tokens, and of those the fewest whose probability reaches `top_p`.

    Transformers and vLLM apply the two limits in this same order.

    Returns:
        The renormalised logprobs, of shape [rows, vocabulary], with minus infinity for the tokens
        that were removed, and each row's kept ids.
    """
    vocab = logprobs.shape[1]
    if top_k is not None:
        top, ids = logprobs.topk(min(top_k, vocab))
        top = top.log_softmax(dim=1)
    else:
        top, ids = logprobs.topk(min(FIRST_TOP_P_CANDIDATES, vocab))
        while top.shape[1] < vocab and (top.double().exp().sum(dim=1) < top_p).any():
            top, ids = logprobs.topk(min(8 * top.shape[1], vocab))
    probabilities = top.double().exp()
    is_kept = (probabilities.cumsum(dim=1) - probabilities < top_p) | (top_p == 1)
    top = top.where(is_kept, -torch.inf).log_softmax(dim=1)
    kept_counts = is_kept.sum(dim=1).cpu().numpy()
    kept_ids = np.split(ids[is_kept].int().cpu().numpy(), kept_counts.cumsum()[:-1])
    return torch.full_like(logprobs, -torch.inf).scatter_(1, ids, top), kept_ids
