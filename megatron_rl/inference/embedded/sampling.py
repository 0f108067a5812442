"""From logits to a token. A row's own random number alone decides it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.inference.engine import Request

# A nucleus is looked for among this many ids first, since sorting all is slow.
LIKELY_NUCLEUS = 256


class Drawn(NamedTuple):
    token: int
    logprob: float
    """Among the ids that could be drawn."""
    allowed: np.ndarray | None
    """Those ids, unless they were all."""


def sample(logits: Tensor, requests: Sequence[Request], uniforms: Sequence[float]) -> list[Drawn]:
    """`logits` are [requests, vocabulary]. A model's own top-k and top-p play no part."""
    temperatures = [request.temperature for request in requests]
    settings = torch.tensor([temperatures, uniforms], dtype=torch.float64, device=logits.device)
    temperature, uniform = settings[..., None]
    is_greedy = temperature == 0
    logprobs = (logits.float() / temperature.float().masked_fill(is_greedy, 1)).log_softmax(dim=1)

    allowed: dict[int, np.ndarray] = {}
    limits = [(each.top_p, each.top_k) if each.truncates else None for each in requests]
    for limit in filter(None, set(limits)):
        rows = [row for row, own in enumerate(limits) if own == limit]
        logprobs[rows], sets = _truncated(logprobs[rows], *limit)
        allowed.update(zip(rows, sets, strict=True))

    cumulative = logprobs.exp().cumsum(dim=1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    if 0 in temperatures:
        tokens = torch.where(is_greedy, logprobs.argmax(dim=1, keepdim=True), tokens)
    tokens = tokens.clamp(max=logits.shape[1] - 1)
    drawn = zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True)
    return [Drawn(token, logprob, allowed.get(row)) for row, (token, logprob) in enumerate(drawn)]


def _truncated(
    logprobs: Tensor, top_p: float, top_k: int | None
) -> tuple[Tensor, list[np.ndarray]]:
    """As in Transformers and vLLM: the top k, and of those the fewest that reach top_p."""
    vocab = logprobs.shape[1]
    if top_k is not None:
        top, ids = logprobs.topk(min(top_k, vocab))
        top = top.log_softmax(dim=1)
    else:
        top, ids = logprobs.topk(min(LIKELY_NUCLEUS, vocab))
        while top.shape[1] < vocab and (top.double().exp().sum(dim=1) < top_p).any():
            top, ids = logprobs.topk(min(8 * top.shape[1], vocab))
    probabilities = top.double().exp()
    is_kept = (probabilities.cumsum(dim=1) - probabilities < top_p) | (top_p == 1)
    top = top.where(is_kept, -torch.inf).log_softmax(dim=1)
    sizes = is_kept.sum(dim=1).cpu().numpy()
    sets = np.split(ids[is_kept].int().cpu().numpy(), sizes.cumsum()[:-1])
    return torch.full_like(logprobs, -torch.inf).scatter_(1, ids, top), sets
