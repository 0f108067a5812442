"""Call the policy loss that `loss.policy` names, and check the results of a user-defined one."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_rl.algorithms.losses import POLICY_TERMS, Term
from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.preferences import dpo
from megatron_rl.algorithms.shard import SampleSums, Shard
from megatron_rl.config import Hook, LossConfig
from megatron_rl.runtime.errors import RunError, UserError
from megatron_rl.runtime.hooks import KeywordFunction, accepted_arguments

log = logging.getLogger(__name__)

TENSORS = (
    "logprobs",
    "old_logprobs",
    "rollout_logprobs",
    "anchor_logprobs",
    "ref_logprobs",
    "entropy",
    "advantages",
)
ARGUMENTS = (*TENSORS, "sample_mean", "sample_sum")
NOT_FINITE = "non_finite_losses"

Inputs = Mapping[str, Tensor | None]
"""The inputs map each name in `TENSORS` to a [tokens] tensor, or to None if it is unavailable."""


def policy_term(config: LossConfig) -> "PolicyTerm":
    """Return the policy loss that `loss.policy` names, with its options bound."""
    if isinstance(config.policy, Hook):
        return UserPolicyTerm(config.policy)
    if config.compares_pairs:
        return PreferenceTerm(config.dpo_beta)
    settings = accepted_arguments(POLICY_TERMS[config.policy], dict(config))
    return PolicyTerm(Hook(name=config.policy, options=settings))


class PolicyTerm:
    """A built-in policy loss. It is called on all tokens, with zeros for the untrainable ones."""

    def __init__(self, hook: Hook) -> None:
        function = hook.find(POLICY_TERMS, "loss", in_worker=False)
        self.function = KeywordFunction(
            function, hook.options, ARGUMENTS, f"the loss `{hook.name}`"
        )

    def __call__(self, inputs: Inputs, sums: SampleSums, metric_sums: MetricSums) -> Term:
        """Return the per-token losses, and the per-token tensors to log by metric name."""
        return self._call(inputs, sums.shard.sample_sum, sums, sums.shard.sample)

    def reads(self, name: str) -> bool:
        """Return whether the loss function has an argument called `name`."""
        return name in self.function.names

    def self_test(self, device: torch.device, has_reference: bool = True) -> None:
        """Do nothing. `UserPolicyTerm` overrides this to test a user's loss before training."""

    def non_finite_error(self, metric_sums: MetricSums) -> RunError | None:
        """Return an error if a user's loss or its gradient was NaN or infinite, and else None.

        Args:
            metric_sums: The merged sums of all ranks, after the backward pass. The count of
                non-finite tokens is removed from them.
        """
        if not (tokens := metric_sums.pop_total(NOT_FINITE)):
            return None
        return RunError(
            f"{self.function.description} gave NaN or infinity, "
            f"as the loss or the gradient of {tokens:,.0f} tokens"
        )

    def _call(
        self,
        inputs: Inputs,
        sample_sum: Callable[[Tensor], Tensor],
        sums: SampleSums,
        sample: Tensor,
    ) -> Any:
        def sample_mean(values: Tensor) -> Tensor:
            total = sample_sum(values)
            return total / sums["trainable"].clamp(min=1).to(total.dtype)[sample]

        return self.function(**inputs, sample_sum=sample_sum, sample_mean=sample_mean)


class PreferenceTerm(PolicyTerm):
    """DPO's loss. Unlike the other losses, it reads the shard's pairs and has metrics per pair."""

    def __init__(self, beta: float) -> None:
        arguments = (*TENSORS, "shard", "metric_sums")
        self.function = KeywordFunction(dpo, {"beta": beta}, arguments, "the loss `dpo`")

    def __call__(self, inputs: Inputs, sums: SampleSums, metric_sums: MetricSums) -> Term:
        return self.function(**inputs, shard=sums.shard, metric_sums=metric_sums)


class UserPolicyTerm(PolicyTerm):
    """A user-defined policy loss. It sees only trainable tokens, and every result is checked."""

    def __call__(self, inputs: Inputs, sums: SampleSums, metric_sums: MetricSums) -> Term:
        shard = sums.shard
        if missing := [name for name in inputs if inputs[name] is None and self.reads(name)]:
            raise UserError(f"{self.function.description} needs {missing[0]}")
        selection = slice(None) if shard.all_trainable else shard.trainable
        trainable_shard = replace(
            shard, trainable=shard.trainable[selection], sample=shard.sample[selection]
        )
        # The function gets copies. It may edit them, and their hooks see only its own gradient.
        inputs = {
            name: None if tensor is None else tensor[selection].clone()
            for name, tensor in inputs.items()
        }
        count_non_finite = _watch_for_non_finite(inputs, metric_sums)
        losses, extras = self._checked_call(inputs, trainable_shard, sums)
        count_non_finite(losses)

        def scatter_to_all_tokens(values: Tensor) -> Tensor:
            all_tokens = values.new_zeros(shard.trainable.shape)
            all_tokens[selection] = values
            return all_tokens

        logged = {
            f"loss/{name}": scatter_to_all_tokens(values.detach())
            for name, values in extras.items()
        }
        if "clip_ratio" in extras:
            logged["clip_ratio"] = logged["loss/clip_ratio"]
        return scatter_to_all_tokens(losses), logged

    def self_test(self, device: torch.device, has_reference: bool = True) -> None:
        """Call the user's loss on synthetic tokens, to find mistakes before any model loads.

        The loss runs on three samples together, on each sample alone, and on no tokens. A warning
        is logged if a token's loss depends on the other samples.

        Args:
            device: The device for the synthetic tensors.
            has_reference: Whether the run will have reference logprobs to pass.
        """
        sample = torch.arange(3, device=device).repeat_interleave(5)
        values = torch.randn(len(TENSORS), len(sample), generator=torch.Generator().manual_seed(0))
        synthetic = dict(zip(TENSORS, values.to(device) / 4 - 1, strict=True))
        synthetic |= {
            "entropy": -synthetic["entropy"],
            "advantages": 4 * synthetic["advantages"] + 4,
        }

        def compute_losses(tokens: Tensor) -> Tensor:
            shard = Shard(tokens[tokens], sample[tokens], 3, all_trainable=True)
            inputs = {name: tensor[tokens] for name, tensor in synthetic.items()}
            inputs |= {name: inputs[name].requires_grad_() for name in ("logprobs", "entropy")}
            absent = {} if has_reference else {"ref_logprobs": None}
            with torch.enable_grad():
                return self({**inputs, **absent}, SampleSums(shard), MetricSums())[0].detach()

        together = compute_losses(sample >= 0)
        # There is no sample number 3, so the last call has no tokens.
        apart = torch.cat([compute_losses(sample == number) for number in range(4)])
        if not torch.allclose(together, apart, rtol=1e-3, atol=1e-5, equal_nan=True):
            log.warning(
                f"{self.function.description} makes a token's loss depend on the other samples "
                "in its micro-batch, so its gradient will change with the layout and the packing: "
                "take means and sums with `sample_mean` and `sample_sum`"
            )

    def _checked_call(self, inputs: Inputs, shard: Shard, sums: SampleSums) -> Term:
        """Call the user's loss on trainable tokens, and check its result's shapes and gradient."""
        what = self.function.description
        tokens = len(shard.sample)
        logprobs = inputs["logprobs"]
        assert logprobs is not None
        # These empty sums are 0. Adding them to the loss makes the backward pass run every
        # collective on every rank, even on a rank whose loss did not use the collective's result.
        graph_links = [logprobs[:0].sum()]

        def sample_sum(values: Any) -> Tensor:
            self._check_shape(values, tokens, "pass to sample_sum and sample_mean")
            self._check_ranks_agree(shard, wants_a_sum=True)
            total = shard.sample_sum(values)
            graph_links.append(total[:0].sum())
            return total

        # Read the token counts now, so that their all-reduce does not run between the user's.
        sums["trainable"]
        circumstance = f" on {tokens} tokens"
        if tokens == 0:
            circumstance += ", as a rank may have"
        with self.function.reporting_failures(circumstance):
            result = self._call(inputs, sample_sum, sums, shard.sample)
        self._check_ranks_agree(shard, wants_a_sum=False)

        losses, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        self._check_shape(losses, tokens, "return as its unreduced loss")
        if not isinstance(extras, Mapping):
            raise UserError(f"{what} must return a dict after its loss, not {extras!r:.80}")
        for name, values in extras.items():
            self._check_shape(values, tokens, f"return as `{name}`")
        if tokens and logprobs.requires_grad and not losses.requires_grad:
            raise UserError(
                f"{what} returned a loss with no gradient{circumstance}: compute it from "
                "`logprobs` or `entropy`, in torch and without detaching them"
            )
        return losses + sum(graph_links), dict(extras)

    def _check_shape(self, values: Any, tokens: int, role: str) -> None:
        if not isinstance(values, Tensor) or values.shape != (tokens,):
            found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise UserError(
                f"{self.function.description} must {role} a tensor with an entry for each token, "
                f"of shape [{tokens}], and gave {found:.80}"
            )

    def _check_ranks_agree(self, shard: Shard, wants_a_sum: bool) -> None:
        """Raise if one rank asks for another sum over samples while another rank has returned.

        Without this check, the first rank would wait for ever in its collective.
        """
        if not (shard.all_reduce and self.function.takes("sample_mean", "sample_sum")):
            return
        # The all-reduce counts the ranks that want another sum, and those that have returned.
        ranks = torch.tensor([wants_a_sum, not wants_a_sum], device=shard.sample.device).double()
        if shard.sum_over_shards(ranks).all():
            raise UserError(
                f"{self.function.description} called sample_mean or sample_sum more often on one "
                "rank than on another: no call may depend on the tokens, or on there being any"
            )


def _watch_for_non_finite(inputs: Inputs, metric_sums: MetricSums) -> Callable[[Tensor], None]:
    """Count the tokens whose loss or gradient the user's function makes NaN or infinite.

    Hooks on `inputs` count the gradients during the backward pass. Nothing is counted if an input
    is already non-finite, because the model is then at fault.

    Returns:
        The function to call with the per-token losses.
    """
    tensors = [tensor for tensor in inputs.values() if tensor is not None]
    inputs_are_finite = torch.stack([tensor.isfinite() for tensor in tensors]).all()
    uncounted = inputs_are_finite.expand(tensors[0].shape).clone()

    def count(values: Tensor) -> None:
        found = ~values.isfinite() & uncounted
        metric_sums.total(NOT_FINITE, found)
        uncounted.logical_and_(~found)

    for tensor in tensors:
        if tensor.requires_grad:
            tensor.register_hook(count)
    return count
