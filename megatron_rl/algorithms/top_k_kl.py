"""The loss term of top-k distillation: a KL divergence over k tokens and the rest."""

import torch
from torch import Tensor


def top_k_kl(teacher_logprobs: Tensor, policy_logprobs: Tensor) -> Tensor:
    """Return KL(teacher || policy) over k + 1 outcomes: the teacher's top k tokens, and all others.

    Args:
        teacher_logprobs: [tokens, k] The teacher's logprobs of its k likeliest tokens.
        policy_logprobs: [tokens, k + 1] The policy's logprobs of the same tokens, and then of all
            other tokens together. Minus infinity marks an outcome that the policy's vocabulary
            lacks, and which would make the divergence infinite. The teacher's probability of such a
            token goes to the rest. If the policy has no rest either, the teacher's probabilities of
            the other outcomes are scaled up to sum to 1.

    Returns:
        [tokens] The divergence in nats, with a gradient for `policy_logprobs`.
    """
    exists = ~policy_logprobs.isneginf()
    top = teacher_logprobs.double().exp().where(exists[:, :-1], 0)
    # Where the top k hold nearly all of the probability, rounding can take their sum past 1.
    rest = (1 - top.sum(dim=1, keepdim=True)).clamp(min=0).where(exists[:, -1:], 0)
    teacher = torch.cat([top, rest], dim=1)
    teacher = (teacher / teacher.sum(dim=1, keepdim=True)).to(policy_logprobs.dtype)
    return (torch.xlogy(teacher, teacher) - teacher * policy_logprobs.where(exists, 0)).sum(dim=1)
