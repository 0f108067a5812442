"""Three published methods as plain functions. Each has a recipe in `configs/`."""

import numpy as np
import torch


def gdpo(scores: dict[str, np.ndarray]) -> np.ndarray:
    """An advantage (Liu et al., 2026): normalise each reward by itself, so none drowns another."""
    table = np.ma.masked_invalid(list(scores.values()))  # [functions, trajectories]; None is NaN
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
    """A loss (Ling Team, 2025): PPO weighted by rho, and 0 where the sampler was too far off."""
    rho, ratio = (old_logprobs - rollout_logprobs).exp(), (logprobs - old_logprobs).exp()
    popped = (rho < low) | (rho > high)
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    return -rho.masked_fill(popped, 0) * gain, {"popped": popped}


def overlong(completion_ids: list[list[int]], limit: int, buffer: int) -> list[float]:
    """A reward (Yu et al., 2025): falls from 0 to -1 over the last `buffer` tokens allowed."""
    return [-min(max(len(ids) - (limit - buffer), 0) / buffer, 1) for ids in completion_ids]
