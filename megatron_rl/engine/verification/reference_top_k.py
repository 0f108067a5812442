"""The loss term of top-k distillation, computed plainly from full logits for the reference."""

import numpy as np
import torch
from torch import Tensor

from megatron_rl.data.top_tokens import TopTokens


def teacher_kl(teacher: TopTokens, log_p: Tensor) -> Tensor:
    """Return each token's KL from the teacher to the policy, over the top tokens and the rest.

    Args:
        teacher: The teacher's likeliest tokens, as NumPy arrays of [tokens, k].
        log_p: [tokens, vocabulary] The policy's logprobs, in float64.
    """
    vocabulary = np.arange(log_p.shape[1])
    divergences = []
    for ids, logprobs, policy in zip(teacher.ids, teacher.logprobs, log_p, strict=True):
        is_known = ids < len(vocabulary)
        target = np.exp(logprobs[is_known].astype(np.float64))
        outcomes = policy[ids[is_known].tolist()]
        if len(others := np.setdiff1d(vocabulary, ids, assume_unique=True)):
            target = np.append(target, max(1 - target.sum(), 0))
            outcomes = torch.cat([outcomes, policy[others].logsumexp(0, keepdim=True)])
        distribution = torch.tensor(target / target.sum())
        divergences.append(torch.nn.functional.kl_div(outcomes, distribution, reduction="sum"))
    return torch.stack(divergences)
