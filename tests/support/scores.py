"""Scores from whole logits."""

import torch

from tests.support import models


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


@torch.no_grad()
def logprobs_with_one_end(model, sample, temperature, ends=(models.EOS, models.OTHER_EOS)):
    """Each trainable token's logprob, where any of the end tokens has the probability of all."""
    ids = torch.tensor([*sample.prompt_ids, *sample.response_ids], dtype=torch.int64)
    logits = model(ids[None]).logits[0, len(sample.prompt_ids) - 1 : -1].double()
    probabilities = (logits / temperature).softmax(dim=1)
    probabilities[:, ends] = probabilities[:, ends].sum(dim=1, keepdim=True)
    of_response = probabilities.gather(1, ids[len(sample.prompt_ids) :, None])[:, 0]
    return of_response.log()[torch.tensor(sample.trainable)]
