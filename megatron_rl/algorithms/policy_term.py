"""Calling the loss that `loss.policy` names, and holding a user's own to the rules."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_rl.algorithms.losses import POLICY_TERMS, Term
from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.shard import SampleSums, Shard
from megatron_rl.config import Hook, LossConfig
from megatron_rl.runtime.errors import RunError, UserError
from megatron_rl.runtime.hooks import KeywordFunction, accepted

log = logging.getLogger(__name__)

TENSORS = (
    *("logprobs", "old_logprobs", "rollout_logprobs", "anchor_logprobs", "ref_logprobs"),
    *("entropy", "advantages"),
)
ARGUMENTS = (*TENSORS, "sample_mean", "sample_sum")
NOT_FINITE = "non_finite_losses"

Inputs = Mapping[str, Tensor | None]
"""Each of `TENSORS`, as [tokens]."""


def policy_term(config: LossConfig) -> "PolicyTerm":
    """The loss that `loss.policy` names, with its options bound."""
    if isinstance(config.policy, Hook):
        return OwnPolicyTerm(config.policy)
    settings = accepted(POLICY_TERMS[config.policy], dict(config))
    return PolicyTerm(Hook(name=config.policy, options=settings))


class PolicyTerm:
    """One of ours, for which tokens that are not trainable may come along as zeros."""

    def __init__(self, hook: Hook) -> None:
        function = hook.find(POLICY_TERMS, "loss", own_process=False)
        self.function = KeywordFunction(
            function, hook.options, ARGUMENTS, f"the loss `{hook.name}`"
        )

    def __call__(self, inputs: Inputs, sums: SampleSums, metric_sums: MetricSums) -> Term:
        """Each token's loss, and what to log by the metrics' names."""
        return self._call(inputs, sums.shard.sample_sum, sums, sums.shard.sample)

    def reads(self, name: str) -> bool:
        return name in self.function.names

    def try_out(self, device: torch.device, has_reference: bool = True) -> None:
        """Find mistakes before any model loads."""

    def non_finite_error(self, metric_sums: MetricSums) -> RunError | None:
        """Given all ranks' sums, after backward."""
        if not (tokens := metric_sums.take(NOT_FINITE)):
            return None
        return RunError(
            f"{self.function.what} gave NaN or infinity, "
            f"as the loss or the gradient of {tokens:,.0f} tokens"
        )

    def _call(
        self, inputs: Inputs, sum_of: Callable[[Tensor], Tensor], sums: SampleSums, sample: Tensor
    ) -> Any:
        def mean_of(values: Tensor) -> Tensor:
            total = sum_of(values)
            return total / sums["trainable"].clamp(min=1).to(total.dtype)[sample]

        return self.function(**inputs, sample_sum=sum_of, sample_mean=mean_of)


class OwnPolicyTerm(PolicyTerm):
    """A user's, which sees trainable tokens alone, and whose every result is checked."""

    def __call__(self, inputs: Inputs, sums: SampleSums, metric_sums: MetricSums) -> Term:
        shard = sums.shard
        if missing := [name for name in inputs if inputs[name] is None and self.reads(name)]:
            raise UserError(f"{self.function.what} needs {missing[0]}")
        own = slice(None) if shard.all_trainable else shard.trainable
        trainable = replace(shard, trainable=shard.trainable[own], sample=shard.sample[own])
        # Copies, which it may edit, and whose hooks see only the gradient that it sends back.
        inputs = {name: None if x is None else x[own].clone() for name, x in inputs.items()}
        count_non_finite = _watch_for_non_finite(inputs, metric_sums)
        losses, extras = self._checked_call(inputs, trainable, sums)
        count_non_finite(losses)

        def spread(values: Tensor) -> Tensor:
            whole = values.new_zeros(shard.trainable.shape)
            whole[own] = values
            return whole

        logged = {f"loss/{name}": spread(values.detach()) for name, values in extras.items()}
        if "clip_ratio" in extras:
            logged["clip_ratio"] = logged["loss/clip_ratio"]
        return spread(losses), logged

    def try_out(self, device: torch.device, has_reference: bool = True) -> None:
        """On made-up tokens: all together, each sample alone, and none."""
        sample = torch.arange(3, device=device).repeat_interleave(5)
        values = torch.randn(len(TENSORS), len(sample), generator=torch.Generator().manual_seed(0))
        given = dict(zip(TENSORS, values.to(device) / 4 - 1, strict=True))
        given |= {"entropy": -given["entropy"], "advantages": 4 * given["advantages"] + 4}

        def losses_of(tokens: Tensor) -> Tensor:
            shard = Shard(tokens[tokens], sample[tokens], 3, all_trainable=True)
            inputs = {name: each[tokens] for name, each in given.items()}
            inputs |= {name: inputs[name].requires_grad_() for name in ("logprobs", "entropy")}
            absent = {} if has_reference else {"ref_logprobs": None}
            with torch.enable_grad():
                return self({**inputs, **absent}, SampleSums(shard), MetricSums())[0].detach()

        together = losses_of(sample >= 0)
        apart = torch.cat([losses_of(sample == number) for number in range(4)])
        if not torch.allclose(together, apart, rtol=1e-3, atol=1e-5, equal_nan=True):
            log.warning(
                f"{self.function.what} gives a token another loss when other samples are beside "
                "it, so its gradient will change with the layout and the packing: take means and "
                "sums with `sample_mean` and `sample_sum`"
            )

    def _checked_call(self, inputs: Inputs, shard: Shard, sums: SampleSums) -> Term:
        what, tokens, logprobs = self.function.what, len(shard.sample), inputs["logprobs"]
        assert logprobs is not None
        # Sums of nothing. Added to the loss, they take backward through every collective on every
        # rank, also on one that has not used its result.
        ties = [logprobs[:0].sum()]

        def sum_of(values: Any) -> Tensor:
            self._check_shape(values, tokens, "pass to sample_sum and sample_mean")
            self._keep_in_step(shard, wants_a_sum=True)
            total = shard.sample_sum(values)
            ties.append(total[:0].sum())
            return total

        sums["trainable"]  # its collective must not fall between the function's own
        circumstance = f" on {tokens} tokens" + ", as a rank may have" * (tokens == 0)
        with self.function.failing_by_name(circumstance):
            result = self._call(inputs, sum_of, sums, shard.sample)
        self._keep_in_step(shard, wants_a_sum=False)

        losses, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        self._check_shape(losses, tokens, "return as its loss, which we then reduce,")
        if not isinstance(extras, Mapping):
            raise UserError(f"{what} must return a dict after its loss, not {extras!r:.80}")
        for name, values in extras.items():
            self._check_shape(values, tokens, f"return as `{name}`")
        if tokens and logprobs.requires_grad and not losses.requires_grad:
            raise UserError(
                f"{what} returned a loss with no gradient{circumstance}: compute it from "
                "`logprobs` or `entropy`, in torch and without detaching them"
            )
        return losses + sum(ties), dict(extras)

    def _check_shape(self, values: Any, tokens: int, role: str) -> None:
        if not isinstance(values, Tensor) or values.shape != (tokens,):
            found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise UserError(
                f"{self.function.what} must {role} a tensor with an entry for each token, "
                f"of shape [{tokens}], and gave {found:.80}"
            )

    def _keep_in_step(self, shard: Shard, wants_a_sum: bool) -> None:
        """A rank that skipped a sum would leave the others waiting in its collective."""
        if not (shard.all_reduce and self.function.takes("sample_mean", "sample_sum")):
            return
        # [2]: the ranks that want another sum, and those that have returned.
        ranks = torch.tensor([wants_a_sum, not wants_a_sum], device=shard.sample.device).double()
        if shard.sum_over_shards(ranks).all():
            raise UserError(
                f"{self.function.what} called sample_mean or sample_sum more often on one rank "
                "than on another: no call may depend on the tokens, or on there being any"
            )


def _watch_for_non_finite(inputs: Inputs, metric_sums: MetricSums) -> Callable[[Tensor], None]:
    """Gives what counts the losses. Gradients follow later, and what the model spoilt never."""
    tensors = [each for each in inputs.values() if each is not None]
    is_sound = torch.stack([each.isfinite() for each in tensors]).all()
    uncounted = is_sound.expand(tensors[0].shape).clone()

    def count(values: Tensor) -> None:
        found = ~values.isfinite() & uncounted
        metric_sums.total(NOT_FINITE, found)
        uncounted.logical_and_(~found)

    for each in tensors:
        if each.requires_grad:
            each.register_hook(count)
    return count
