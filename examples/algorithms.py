"""Three published methods as plain functions: an advantage, a loss and a reward.

`configs/gdpo.yaml`, `configs/icepop.yaml` and `configs/overlong.yaml` run them.
"""

import numpy as np
import torch


def gdpo(scores: dict[str, np.ndarray]) -> np.ndarray:
    """Compute GDPO's advantages (Liu et al., 2026), so that no reward dominates the others.

    Each reward is normalized within the group separately, and the results are summed.

    Args:
        scores: Each reward function's scores for one group, [trajectories], with NaN for None.
    """
    table = np.ma.masked_invalid(list(scores.values()))  # [functions, trajectories]
    centred = table - table.mean(axis=1, keepdims=True)
    return (centred / (table.std(axis=1, ddof=1, keepdims=True) + 1e-6)).filled(0).sum(axis=0)


def icepop(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    rollout_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    low: float = 0.5,
    high: float = 5.0,
    clip: float = 0.2,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Compute IcePop's loss (Ling Team, 2025): PPO, weighted by the trainer-to-sampler ratio.

    Args:
        logprobs: The policy's logprobs with their gradient, [tokens].
        old_logprobs: The trainer's logprobs at the start of the step, [tokens].
        rollout_logprobs: The sampler's logprobs, [tokens].
        advantages: The advantages, [tokens].
        low: A token whose trainer-to-sampler ratio is below this gets no loss.
        high: A token whose trainer-to-sampler ratio is above this gets no loss.
        clip: PPO's clip range.

    Returns:
        Each token's loss, and which tokens were out of bounds, to be logged as `loss/popped`.
    """
    rho = (old_logprobs - rollout_logprobs).exp()
    ratio = (logprobs - old_logprobs).exp()
    popped = (rho < low) | (rho > high)
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    return -rho.masked_fill(popped, 0) * gain, {"popped": popped}


def overlong(completion_ids: list[list[int]], limit: int, buffer: int) -> list[float]:
    """Compute DAPO's length penalty (Yu et al., 2025), a reward between 0 and -1 for each response.

    Args:
        completion_ids: The token ids of each response.
        limit: The length at which the reward reaches -1.
        buffer: The reward falls linearly from 0 over this many tokens before the limit.
    """
    return [-min(max(len(ids) - (limit - buffer), 0) / buffer, 1) for ids in completion_ids]
