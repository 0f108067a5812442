"""Losses and advantages of the kind that users write."""

import torch


def spans_samples(logprobs, old_logprobs, advantages, sample_mean, beta=0.0):
    """Its gradient flows through a mean over each sample, twice."""
    drift = sample_mean(logprobs - old_logprobs)
    spread = sample_mean((logprobs - sample_mean(logprobs)) ** 2)
    return -advantages * drift.exp() + beta * spread, {"spread": spread}


def reads_everything(
    logprobs, rollout_logprobs, ref_logprobs, entropy, advantages, sample_sum, sample_mean
):
    weights = entropy / sample_sum(entropy)
    gain = advantages * (logprobs - rollout_logprobs).exp()
    loss = -weights * gain + 0.1 * (logprobs - ref_logprobs) ** 2
    return loss, {"clip_ratio": advantages > 0, "likely": sample_mean(logprobs > -4)}


def takes_a_plain_mean(logprobs, advantages):
    return -advantages * (logprobs - logprobs.mean()).exp()


def skips_a_sum(logprobs, advantages, sample_mean):
    return -advantages * (sample_mean(logprobs) if len(logprobs) % 2 else logprobs)


def nan_value(logprobs, advantages):
    return -logprobs * advantages.sqrt()


def nan_gradient(logprobs):
    return (logprobs - logprobs.detach()).abs().sqrt()


def by_rank_and_length(rewards, scores, trajectories, weight=1.0):
    lengths = [sum(len(turn.response_ids) for turn in turns) for turns in trajectories]
    ranks = torch.tensor(rewards).argsort(stable=True).argsort()
    return ranks - weight * torch.tensor(lengths) / 10 + torch.tensor(scores["style"])


def leaves_a_sum_unused(logprobs, advantages, sample_mean):
    mean = sample_mean(logprobs)
    return -advantages * mean if len(logprobs) else torch.zeros(0)
