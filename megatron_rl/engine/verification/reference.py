"""The loss written the plain way, to judge the real one by.

A Transformers model in float64, one sample at a time, full logits, no packing, no collectives,
and none of the product's loss code.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from megatron_rl.config import Config, Hook, LossConfig, OffPolicyCorrection
from megatron_rl.data.sample import Sample
from megatron_rl.runtime.hooks import KeywordFunction


def load_plain(folder: Path, dtype: torch.dtype) -> Any:
    """Transformers' own model, which runs its experts one by one and so in any dtype."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", trust_remote_code=False
    )
    # Transformers withholds this id's gradient as an input, though it may end every turn.
    model.get_input_embeddings().padding_idx = None
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.forward = functools.partial(_with_unstacked_experts, module, module.forward)
    return model


def _with_unstacked_experts(
    experts: torch.nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run a layer's experts with each stacked parameter replaced by a tuple of its slices.

    Transformers indexes the stack once for each expert, and the backward pass of every index
    builds a gradient of the whole stack. That cost grows with the square of the number of experts.
    """
    slices = {name: stack.unbind() for name, stack in experts.named_parameters(recurse=False)}
    vars(experts).update(slices)
    try:
        return forward(*args, **kwargs)
    finally:
        for name in slices:
            del vars(experts)[name]


def load_baseline(folder: Path, dtype: torch.dtype) -> Any:
    """Load Transformers' model in a lower precision, to see what rounding alone costs.

    A bfloat16 product adds in float32 and rounds once. Here that is spelled out, because on a CPU
    without bfloat16 instructions torch's own product is many times slower.
    """
    model = load_plain(folder, dtype)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = functools.partial(_linear_in_float32, module)  # type: ignore[method-assign]
    return model


def _linear_in_float32(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.float()
    return F.linear(inputs.float(), layer.weight.float(), bias).to(inputs.dtype)


def load_reference(folder: Path, rounded_to: torch.dtype = torch.float64) -> Any:
    """In float64, with the weights that a model of the dtype `rounded_to` would have."""
    model = load_plain(folder, torch.float64)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(rounded_to).double()
    # Transformers computes these in float32, whatever the model's dtype.
    for name, module in list(model.named_modules()):
        kind = type(module).__name__
        if kind.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            norm = torch.nn.RMSNorm(module.weight.shape, module.variance_epsilon)
            norm.weight = module.weight
            model.set_submodule(name, norm)
        elif kind.endswith(("RMSNorm", "DeltaNet", "TopkRouter")):
            module.forward = functools.partial(_in_float64, module.forward)
    return model.eval()


def _in_float64(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Float64ForFloat32():
        return forward(*args, **kwargs)


class _Float64ForFloat32(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.float:
            return args[0].double()
        widened = (torch.float64 if each is torch.float32 else each for each in args)
        return function(*widened, **kwargs or {})


def score(model: Any, sample: Sample, temperature: float) -> tuple[Tensor, Tensor]:
    """The logprob and entropy at each trainable token, over the whole vocabulary."""
    return score_fully(model, sample, temperature)[:2]


def score_fully(model: Any, sample: Sample, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Also the logprob among the ids of the sampling mask."""
    ids = torch.tensor([*sample.prompt_ids, *sample.response_ids], dtype=torch.int64)
    prompt, trainable = len(sample.prompt_ids), torch.tensor(sample.trainable)
    logits = model(ids[None]).logits[0, prompt - 1 : -1].double()
    log_p = (logits / temperature).log_softmax(dim=-1)
    excluded = torch.zeros_like(log_p, dtype=torch.bool)
    for token, allowed in enumerate(sample.sampling_mask.tolist() if sample.sampling_mask else ()):
        if allowed is not None:
            excluded[token] = True
            excluded[token, allowed] = False
    restricted = log_p.masked_fill(excluded, -math.inf).log_softmax(dim=-1)
    whole, as_sampled = (
        each.gather(1, ids[prompt:, None])[trainable, 0] for each in (log_p, restricted)
    )
    return whole, -(log_p.exp() * log_p).sum(dim=-1)[trainable], as_sampled


@dataclass
class Example:
    """A sample, and tensors with an entry for each of its trainable tokens."""

    sample: Sample
    advantages: Tensor
    old: Tensor | None = None
    ref: Tensor | None = None
    teacher: Tensor | None = None
    old_whole: Tensor | None = None
    """Over the whole vocabulary, where `old` is over the sampling mask."""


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
    logged: dict[str, Tensor]
    """By a user's own loss."""


def policy_backward(
    model: Any, examples: Sequence[Example], config: Config
) -> tuple[float, list[Outcome]]:
    """Leave one update's gradient in the model, and return its loss."""
    outcomes = [_outcome(model, example, config) for example in examples]
    groups = [example.sample.group_id for example in examples]
    loss = reduce([o.loss for o in outcomes], [o.kept for o in outcomes], groups, config)
    model.zero_grad()
    if loss.requires_grad:
        loss.backward()
    return loss.item(), outcomes


def policy_backward_by_sample(
    model: Any, examples: Sequence[Example], config: Config
) -> tuple[float, int]:
    """Leave the gradient of `policy_backward` in the model, with one sample's graph in memory.

    The masks must be known without the model. So an example whose sample has the sampler's
    logprobs must also have its `old` ones.

    Returns:
        The update's loss, and the number of tokens that its masks keep.
    """
    kept = [_kept(example, config) for example in examples]
    groups = [example.sample.group_id for example in examples]
    # The reduction is linear, so its gradient is the weight of each token in the update's loss.
    zeros = [torch.zeros(len(mask), dtype=torch.float64, requires_grad=True) for mask in kept]
    token_weights = torch.autograd.grad(reduce(zeros, kept, groups, config), zeros)
    model.zero_grad()
    loss = 0.0
    for example, mask, weights in zip(examples, kept, token_weights, strict=True):
        part = (_outcome(model, example, config).loss * weights)[mask].sum()
        part.backward()
        loss += part.item()
    return loss, sum(int(mask.sum()) for mask in kept)


def _kept(example: Example, config: Config) -> Tensor:
    rho = torch.ones(len(example.advantages), dtype=torch.float64)
    if example.sample.rollout_logprobs is not None:
        assert example.old is not None
        rho = (example.old - _rollout_logprobs(example.sample, example.old)).clamp(-20, 20).exp()
    return _corrections(rho, config.off_policy_correction)[0]


def _rollout_logprobs(sample: Sample, old: Tensor) -> Tensor:
    """Return the sampler's logprobs of the trainable tokens, with `old` where it gave none."""
    if sample.rollout_logprobs is None:
        return old
    given = torch.tensor(sample.rollout_logprobs[sample.trainable], dtype=torch.float64)
    return given.where(given.isfinite(), old)


def reduce(
    losses: Sequence[Tensor], kept: Sequence[Tensor], groups: Sequence[Hashable], config: Config
) -> Tensor:
    """One update's loss from each sample's token losses, as `loss.reduction` defines it."""
    sums = [loss[mask].sum() for loss, mask in zip(losses, kept, strict=True)]
    counts = [int(mask.sum()) if config.loss.denominator == "kept" else len(mask) for mask in kept]
    if config.loss.reduction == "prompt_mean":
        members = [[n for n, each in enumerate(groups) if each == group] for group in set(groups)]
        sums = [torch.stack([sums[n] for n in own]).sum() for own in members]
        counts = [sum(counts[n] for n in own) for own in members]
    samples, zero = max(sum(count > 0 for count in counts), 1), torch.zeros((), dtype=torch.float64)
    if config.loss.reduction == "token_mean":
        return sum(sums, zero) / max(sum(counts), 1)
    if config.loss.reduction in ("sequence_mean", "prompt_mean"):
        return (
            sum((s / max(count, 1) for s, count in zip(sums, counts, strict=True)), zero) / samples
        )
    return sum(sums, zero) / (samples * config.rollout.max_new_tokens)


def _outcome(model: Any, example: Example, config: Config) -> Outcome:
    sample, settings, advantages = example.sample, config.loss, example.advantages
    whole, entropy, logprobs = score_fully(model, sample, config.rollout.temperature)
    old = logprobs.detach() if example.old is None else example.old
    if example.teacher is not None:
        old_whole = whole.detach() if example.old_whole is None else example.old_whole
        advantages = advantages + config.distillation.coef * (example.teacher - old_whole)
    rollout = _rollout_logprobs(sample, old)
    rho = (old - rollout).clamp(-20, 20).exp()
    kept, token_masked, weight = _corrections(rho, config.off_policy_correction)

    anchor, logged = rollout if settings.anchors_on_rollout else old, dict[str, Tensor]()
    if isinstance(settings.policy, Hook):
        policy, logged = _own_policy(
            settings.policy,
            logprobs=logprobs,
            old_logprobs=old,
            rollout_logprobs=rollout,
            anchor_logprobs=anchor,
            ref_logprobs=example.ref,
            entropy=entropy,
            advantages=advantages,
        )
        clipped = logged.get("clip_ratio", torch.zeros_like(kept))
    else:
        policy, clipped = _policy(logprobs, anchor, advantages, settings)
    kl = torch.zeros_like(old) if example.ref is None else _kl(whole - example.ref, settings)
    loss = weight * policy + settings.kl_coef * kl - settings.entropy_coef * entropy
    return Outcome(loss, rho, kept, token_masked, clipped, entropy.detach(), kl.detach(), logged)


def _own_policy(hook: Hook, **tensors: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
    """A user's function, on one whole sample, in the float32 that it was written for."""
    arguments: dict[str, Any] = {
        **{name: None if each is None else each.float() for name, each in tensors.items()},
        "sample_mean": lambda values: values.float().mean().repeat(len(values)),
        "sample_sum": lambda values: values.float().sum().repeat(len(values)),
    }
    found = hook.find({}, "loss", own_process=False)
    function = KeywordFunction(found, hook.options, list(arguments), f"the loss `{hook.name}`")
    with function.failing_by_name(" on one whole sample"):
        result = function(**arguments)
    losses, logged = result if isinstance(result, tuple) else (result, {})
    return losses.double(), logged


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
    unclipped = torch.zeros_like(ratio, dtype=torch.bool)
    if config.policy == "sft":
        return -logprobs, unclipped
    if config.policy == "sapo":
        taus = config.sapo_tau_negative, config.sapo_tau_positive
        tau = ratio.new_tensor(taus)[(advantages > 0).long()]
        return -advantages * 4 / tau / (1 + (-tau * (ratio - 1)).exp()), unclipped
    if config.policy == "dppo":
        moved = (logprobs.exp() - old.exp()) * advantages.sign()
        stopped = torch.where(advantages > 0, moved > config.clip_high, moved > config.clip_low)
        return (-advantages * ratio).masked_fill(stopped, 0), stopped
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
