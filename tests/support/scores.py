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


@torch.no_grad()
def logprobs_in(model, rows):
    """A Transformers model's, of each response token of these saved rollouts."""
    found = []
    for row in rows:
        ids = torch.tensor(row["prompt_ids"] + row["response_ids"])
        scores = model(input_ids=ids[None]).logits[0, :-1].log_softmax(1)
        found += scores.gather(1, ids[1:, None])[-len(row["response_ids"]) :, 0].tolist()
    return found
