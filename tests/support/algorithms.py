"""Loss and advantage functions of the kind that users write, both correct and faulty ones.

Each argument of a loss is a tensor with one entry for each token, except `sample_mean` and
`sample_sum`. Those are functions that give each token the mean or the sum over its sample.
"""

import torch


def spans_samples(logprobs, old_logprobs, advantages, sample_mean, beta=0.0):
    """Return a loss whose gradient flows through nested means over each sample, and one metric."""
    drift = sample_mean(logprobs - old_logprobs)
    spread = sample_mean((logprobs - sample_mean(logprobs)) ** 2)
    return -advantages * drift.exp() + beta * spread, {"spread": spread}


def reads_everything(
    logprobs, rollout_logprobs, ref_logprobs, entropy, advantages, sample_sum, sample_mean
):
    """Return a loss that uses the sampler's and the reference's logprobs, and two metrics."""
    weights = entropy / sample_sum(entropy)
    gain = advantages * (logprobs - rollout_logprobs).exp()
    loss = -weights * gain + 0.1 * (logprobs - ref_logprobs) ** 2
    return loss, {"clip_ratio": advantages > 0, "likely": sample_mean(logprobs > -4)}


def takes_a_plain_mean(logprobs, advantages):
    """Return a faulty loss, whose `.mean()` depends on which tokens share a micro-batch."""
    return -advantages * (logprobs - logprobs.mean()).exp()


def skips_a_sum(logprobs, advantages, sample_mean):
    """Return a faulty loss, which calls the collective `sample_mean` on some ranks only."""
    return -advantages * (sample_mean(logprobs) if len(logprobs) % 2 else logprobs)


def nan_value(logprobs, advantages):
    """Return a faulty loss, which is NaN wherever the advantage is negative."""
    return -logprobs * advantages.sqrt()


def nan_gradient(logprobs):
    """Return a faulty loss, whose value is 0 and whose gradient is NaN."""
    return (logprobs - logprobs.detach()).abs().sqrt()


def by_rank_and_length(rewards, scores, trajectories, weight=1.0):
    """Return each episode's advantage from its reward's rank, its length and its style score."""
    lengths = [sum(len(turn.response_ids) for turn in turns) for turns in trajectories]
    ranks = torch.tensor(rewards).argsort(stable=True).argsort()
    return ranks - weight * torch.tensor(lengths) / 10 + torch.tensor(scores["style"])


def leaves_a_sum_unused(logprobs, advantages, sample_mean):
    """Return a loss that discards the result of `sample_mean` on a rank that has no tokens."""
    mean = sample_mean(logprobs)
    return -advantages * mean if len(logprobs) else torch.zeros(0)
