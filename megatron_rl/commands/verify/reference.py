"""The loss written the plain way, to judge the real one by.

A Transformers model in float64, one sample at a time, full logits, no packing, no collectives,
and none of the product's loss code.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from megatron_rl.config import Config, LossConfig, OffPolicyCorrection
from megatron_rl.data.sample import Sample


def load_plain(folder: Path, dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", trust_remote_code=False
    )


def load_reference(folder: Path, rounded_to: torch.dtype = torch.float64) -> Any:
    """In float64, with the weights that a model of the dtype `rounded_to` would have."""
    model = load_plain(folder, torch.float64)
    for parameter in model.parameters():
        parameter.data.copy_(parameter.data.to(rounded_to))
    # Transformers' own norm rounds its input to float32.
    for name, module in list(model.named_modules()):
        if type(module).__name__.endswith("RMSNorm"):
            norm = torch.nn.RMSNorm(module.weight.shape, module.variance_epsilon)
            norm.weight = module.weight
            model.set_submodule(name, norm)
    return model.eval()


def score(model: Any, sample: Sample, temperature: float) -> tuple[Tensor, Tensor]:
    """The logprob and entropy at each trainable token."""
    ids = torch.tensor([*sample.prompt_ids, *sample.response_ids], dtype=torch.int64)
    prompt, trainable = len(sample.prompt_ids), torch.tensor(sample.trainable)
    logits = model(ids[None]).logits[0, prompt - 1 : -1].double()
    log_p = (logits / temperature).log_softmax(dim=-1)
    logprobs = log_p.gather(1, ids[prompt:, None])[:, 0]
    return logprobs[trainable], -(log_p.exp() * log_p).sum(dim=-1)[trainable]


@dataclass
class Example:
    """A sample, and tensors with an entry for each of its trainable tokens."""

    sample: Sample
    advantages: Tensor
    old: Tensor | None = None
    ref: Tensor | None = None


@dataclass
class Outcome:
    """What became of an example's trainable tokens."""

    loss: Tensor
    rho: Tensor
    kept: Tensor
    token_masked: Tensor
    clipped: Tensor
    entropy: Tensor
    kl: Tensor


def policy_backward(
    model: Any, examples: Sequence[Example], config: Config
) -> tuple[float, list[Outcome]]:
    """Leave one update's gradient in the model, and return its loss."""
    outcomes = [_outcome(model, example, config) for example in examples]
    loss = reduce([each.loss for each in outcomes], [each.kept for each in outcomes], config)
    model.zero_grad()
    if loss.requires_grad:
        loss.backward()
    return loss.item(), outcomes


def reduce(losses: Sequence[Tensor], kept: Sequence[Tensor], config: Config) -> Tensor:
    sums = [loss[mask].sum() for loss, mask in zip(losses, kept, strict=True)]
    counts = [int(mask.sum()) if config.loss.denominator == "kept" else len(mask) for mask in kept]
    samples, zero = max(sum(count > 0 for count in counts), 1), torch.zeros((), dtype=torch.float64)
    if config.loss.reduction == "token_mean":
        return sum(sums, zero) / max(sum(counts), 1)
    if config.loss.reduction == "sequence_mean":
        return (
            sum((s / max(count, 1) for s, count in zip(sums, counts, strict=True)), zero) / samples
        )
    return sum(sums, zero) / (samples * config.rollout.max_new_tokens)


def _outcome(model: Any, example: Example, config: Config) -> Outcome:
    sample, settings = example.sample, config.loss
    logprobs, entropy = score(model, sample, config.rollout.temperature)
    old = logprobs.detach() if example.old is None else example.old
    rho = torch.ones_like(old)
    if sample.rollout_logprobs is not None:
        rollout = torch.tensor(sample.rollout_logprobs[sample.trainable], dtype=torch.float64)
        known = rollout.isfinite()
        rho[known] = (old - rollout)[known].clamp(-20, 20).exp()
    kept, token_masked, weight = _corrections(rho, config.off_policy_correction)
    policy, clipped = _policy(logprobs, old, example.advantages, settings)
    kl = torch.zeros_like(old) if example.ref is None else _kl(logprobs - example.ref, settings)
    loss = weight * policy + settings.kl_coef * kl - settings.entropy_coef * entropy
    return Outcome(loss, rho, kept, token_masked, clipped, entropy.detach(), kl.detach())


def _corrections(rho: Tensor, config: OffPolicyCorrection) -> tuple[Tensor, Tensor, Tensor]:
    kept, weight = torch.ones_like(rho, dtype=torch.bool), torch.ones_like(rho)
    token_masked = ~kept
    if (bounds := config.outlier_bounds) and (rho.min() < bounds[0] or rho.max() > bounds[1]):
        kept = ~kept
    if bounds := config.token_bounds:
        token_masked = kept & ((rho < bounds[0]) | (rho > bounds[1]))
        kept = kept & ~token_masked
    product = math.prod(rho[kept].tolist())
    if config.tis_ratio_type == "token":
        weight = rho.clamp(max=config.token_tis_ratio_clip_high)
    if config.tis_ratio_type == "sequence":
        weight = weight * min(product, config.sequence_tis_ratio_clip_high)
    if (bounds := config.sequence_bounds) and kept.any():
        root = int(kept.sum()) if config.sequence_mask_metric == "geometric" else 1
        kept = kept & (bounds[0] <= product ** (1 / root) <= bounds[1])
    return kept, token_masked, weight


def _policy(
    logprobs: Tensor, old: Tensor, advantages: Tensor, config: LossConfig
) -> tuple[Tensor, Tensor]:
    ratio = (logprobs - old).clamp(-20, 20).exp()
    if config.policy == "gspo":
        ratio = (
            (logprobs - logprobs.detach() + (logprobs - old).mean().detach()).clamp(max=10).exp()
        )
    low, high = 1 - config.clip_low, 1 + config.clip_high
    if config.policy == "cispo":
        return -ratio.clamp(low, high).detach() * advantages * logprobs, (ratio < low) | (
            ratio > high
        )
    # For a gain, only the upper clip can bind. For a loss, only the lower and the dual clip.
    bounded = torch.where(
        advantages >= 0, ratio.clamp(max=high), ratio.clamp(low, config.dual_clip)
    )
    return -bounded * advantages, (bounded != ratio) & (advantages != 0)


def _kl(difference: Tensor, config: LossConfig) -> Tensor:
    x = (-difference).clamp(-20, 20)
    estimates = {"k1": difference, "k2": difference**2 / 2, "k3": (x.exp() - x - 1).clamp(max=10)}
    return estimates[config.kl_estimator]
