"""Scores from whole logits."""

import torch


def plain_scores(logits, row, token, sets):
    """[3, targets]: the logprob, the entropy, and the logprob among each target's set."""
    log_p = logits.log_softmax(dim=1)[row]
    allowed = torch.zeros_like(log_p, dtype=torch.bool)
    for own, ids in zip(allowed, sets, strict=True):
        own[slice(None) if ids is None else ids] = True
    restricted = log_p.where(allowed, -torch.inf).log_softmax(dim=1)
    at = torch.arange(len(row)), token
    return torch.stack([log_p[at], -(log_p.exp() * log_p).sum(dim=1), restricted[at]])
