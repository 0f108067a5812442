"""The config sections that decide the gradient: advantages, loss, teacher and corrections."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from megatron_rl.config.hooks import Hook, built_in_name_or_hook
from megatron_rl.config.rollouts import RolloutConfig, server_root
from megatron_rl.config.section import Section

Bounds = tuple[float, float]
Estimator = Literal["grpo", "rloo", "maxrl", "reinforce++", "gae", "given"]
PolicyName = Literal["ppo", "gspo", "cispo", "dppo", "sapo", "sft"]
KlEstimator = Literal["k1", "k2", "k3"]


class AdvantageConfig(Section):
    """The settings that turn rewards into an advantage for each response token.

    This is the `advantage` section of a run's config. `RolloutLoader` takes one too. The default is
    GRPO: subtract the mean reward of a group, which holds the episodes of one prompt, and divide by
    the group's standard deviation. `docs/algorithms.md` has every formula.

    Args:
        estimator: `"grpo"`, `"rloo"`, `"maxrl"`, `"reinforce++"`, `"gae"`, `"given"`, or your own
            function.
        normalize_std: What GRPO divides by: the group's standard deviation (True), that of the
            whole step (`"batch"`), or nothing (False).
        gamma: The discount per trainable token, for `"reinforce++"` and `"gae"`.
        lambd: GAE's lambda.

    Raises:
        ValueError: A setting is out of range, or the chosen estimator would not use it.

    Example:
        >>> AdvantageConfig(normalize_std=False).estimator  # Dr. GRPO's advantages
        'grpo'
        >>> AdvantageConfig(estimator="gae", lambd=0.95).discounts
        True
    """

    estimator: Annotated[Estimator | Hook, built_in_name_or_hook(Estimator)] = "grpo"
    """`advantage.estimator` chooses how rewards become advantages. `grpo`, `rloo` and `maxrl`
    compare the episodes of one prompt with each other. `reinforce++` uses each token's discounted
    return. `gae` also trains a value model, which the `critic` section configures. `given` uses the
    advantages that a rollout file or a filter has set. You can also name [your own
    function](own-algorithms.md), as `file.py:function`.
    """
    normalize_std: bool | Literal["batch"] = True
    """`advantage.normalize_std` chooses what `advantage.estimator: grpo` divides by, after it has
    subtracted the mean reward of the prompt's episodes. `true` divides by the standard deviation
    within that group, `batch` divides by that of the whole step, and `false` does not divide.
    """
    gamma: float = Field(default=1.0, ge=0, le=1)
    """`advantage.gamma` is the discount factor from one trainable token to the next, between 0 and
    1. A value of 1 means no discount. It applies only when `advantage.estimator` is `reinforce++`
    or `gae`.
    """
    lambd: float = Field(default=1.0, ge=0, le=1)
    """`advantage.lambd` is the lambda of generalized advantage estimation, between 0 and 1. At 0 an
    advantage relies fully on the critic's value of the next token, and at 1 the critic is only a
    baseline. It applies only with `advantage.estimator: gae`.
    """

    @property
    def compares_within_group(self) -> bool:
        """Return whether the estimator is a built-in one that compares a prompt's episodes."""
        return self.estimator in ("grpo", "rloo", "maxrl")

    @property
    def discounts(self) -> bool:
        """Return whether the estimator discounts rewards, giving each token its own advantage."""
        return self.estimator in ("reinforce++", "gae")

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        name = getattr(self.estimator, "name", self.estimator)
        if self.changed("gamma") and not self.discounts:
            raise ValueError(f"{name} does not discount, so gamma would have no effect: remove it")
        if self.normalize_std == "batch" and name != "grpo" and isinstance(self.estimator, str):
            raise ValueError(f"`normalize_std: batch` is for grpo or your own function, not {name}")
        if self.changed("lambd") and self.estimator != "gae":
            raise ValueError(f"lambd belongs to gae, and the estimator is {name}: remove lambd")
        return self


class LossConfig(Section):
    """The settings of the loss: the term for each token, and how the terms are averaged.

    This is the `loss` section of a run's config, and an argument of `PolicyLoss` and `ShardedLoss`.
    Each token adds `policy term + kl_coef * KL - entropy_coef * entropy`. The default is PPO's
    clipped objective, averaged over tokens, with no KL or entropy term. `docs/algorithms.md` has
    every formula.

    Args:
        policy: The policy term: `"ppo"`, `"gspo"`, `"cispo"`, `"dppo"`, `"sapo"`, `"sft"`, or your
            own function.
        anchor: Which logprobs the policy ratio is taken against: the trainer's at the start of the
            step (`"old"`), or the sampler's (`"rollout"`).
        clip_low: The ratio is clipped below at `1 - clip_low`.
        clip_high: The ratio is clipped above at `1 + clip_high`.
        dual_clip: Caps the loss of a token with a negative advantage A at `-dual_clip * A`.
        sapo_tau_positive: SAPO's gate temperature for positive advantages.
        sapo_tau_negative: SAPO's gate temperature for negative and zero advantages.
        reduction: Whether to average over tokens, over samples or over prompts.
        denominator: Whether the average counts tokens after or before the off-policy masks.
        kl_coef: The weight of the KL divergence from the reference model.
        kl_estimator: The per-token estimate of that divergence: `"k1"`, `"k2"` or `"k3"`.
        entropy_coef: The weight of the entropy bonus.
        moe_aux_coef: The weight of the load-balancing loss of mixture-of-experts layers.

    Raises:
        ValueError: A setting is out of range, or the chosen policy term would not use it.

    Example:
        >>> dapo = LossConfig(clip_high=0.28)
        >>> grpo = LossConfig(reduction="sequence_mean", kl_coef=0.04)
        >>> LossConfig(policy="dppo").anchors_on_rollout
        True
    """

    policy: Annotated[PolicyName | Hook, built_in_name_or_hook(PolicyName)] = "ppo"
    """`loss.policy` chooses the [policy term of the loss](algorithms.md#the-loss). `ppo` is the
    clipped objective that GRPO and DAPO use too, and `sft` is the plain negative log-likelihood.
    You can also name [your own function](own-algorithms.md), as `file.py:function`.
    """
    anchor: Literal["old", "rollout"] | None = None
    """`loss.anchor` chooses the denominator of the policy ratio. `old` is a token's probability
    under the trainer's weights at the start of the step, and `rollout` is the probability that the
    sampler reported. `null` means `rollout` with `loss.policy: dppo`, and `old` otherwise.
    """
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """`loss.clip_low` sets the lower clipping bound of the policy ratio, which is 1 minus this
    value. It applies when `loss.policy` is `ppo`, `gspo` or `cispo`. With `dppo`, it is instead the
    largest amount by which a token's probability may fall.
    """
    clip_high: NonNegativeFloat = 0.2
    """`loss.clip_high` sets the upper clipping bound of the policy ratio, which is 1 plus this
    value. It applies when `loss.policy` is `ppo`, `gspo` or `cispo`. With `dppo`, it is instead the
    largest amount by which a token's probability may rise.
    """
    dual_clip: float | None = Field(default=None, gt=1)
    """`loss.dual_clip` caps the loss of a token with a negative advantage at this multiple of the
    advantage's size, as in dual-clip PPO. It must be above 1, and `null` means no cap. It applies
    only when `loss.policy` is `ppo` or `gspo`.
    """
    sapo_tau_positive: PositiveFloat = 1.0
    """`loss.sapo_tau_positive` is SAPO's gate temperature for tokens with a positive advantage. A
    higher value makes the gradient fade sooner as the policy ratio moves away from 1. It applies
    only with `loss.policy: sapo`.
    """
    sapo_tau_negative: PositiveFloat = 1.05
    """`loss.sapo_tau_negative` is SAPO's gate temperature for tokens with a negative or zero
    advantage. A higher value makes the gradient fade sooner as the policy ratio moves away from 1.
    It applies only with `loss.policy: sapo`.
    """
    reduction: Literal["token_mean", "sequence_mean", "sequence_sum", "prompt_mean"] = "token_mean"
    """`loss.reduction` chooses how the tokens' losses are combined into the loss of one optimizer
    update. `token_mean` averages over all tokens. `sequence_mean` averages within each response,
    and then over responses. `prompt_mean` averages over the tokens of each prompt's responses, and
    then over prompts. `sequence_sum` divides the sum by the number of responses times
    `rollout.max_new_tokens`, as Dr. GRPO does.
    """
    denominator: Literal["kept", "trainable"] = "kept"
    """`loss.denominator` chooses which tokens are counted when `loss.reduction` takes its average.
    `kept` counts those that remain after the masks of `off_policy_correction`, and `trainable` also
    counts those that the masks removed.
    """
    kl_coef: NonNegativeFloat = 0.0
    """`loss.kl_coef` is the weight of the KL divergence from the reference model, which has the
    run's starting weights. At 0 there is no KL term, and no reference model is loaded.
    """
    kl_estimator: KlEstimator = "k3"
    """`loss.kl_estimator` chooses the per-token estimate of the KL divergence that `loss.kl_coef`
    weights. If d is the policy's logprob minus the reference model's, `k1` is d, `k2` is d^2 / 2,
    and `k3` is exp(-d) + d - 1, capped at 10.
    """
    entropy_coef: float = 0.0
    """`loss.entropy_coef` is the weight of the entropy bonus, which is subtracted from each token's
    loss. A positive value favours higher entropy, and 0 turns the bonus off.
    """
    moe_aux_coef: NonNegativeFloat = 0.0
    """`loss.moe_aux_coef` is the weight of the load-balancing loss that each mixture-of-experts
    layer adds. A value of 0 turns that loss off.
    """

    @property
    def anchors_on_rollout(self) -> bool:
        """Return whether the policy ratio is taken against the sampler's logprobs.

        Otherwise it is taken against the trainer's logprobs at the start of the step.
        """
        return self.anchor == "rollout" or (self.anchor is None and self.policy == "dppo")

    @property
    def user_function(self) -> Hook | None:
        """Return the user's loss function, or None if `loss.policy` names a built-in loss."""
        return self.policy if isinstance(self.policy, Hook) else None

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if self.dual_clip is not None and self.policy == "cispo":
            raise ValueError("cispo already bounds its weight, so dual_clip does not apply to it")
        name = getattr(self.policy, "name", self.policy)
        for setting, policies in _POLICIES_THAT_USE.items():
            if self.changed(setting) and name not in policies:
                advice = f"remove {setting}"
                if self.user_function:
                    advice = "give your function its options as `{name: {option: value}}`"
                raise ValueError(
                    f"{setting} belongs to {', '.join(policies)}, and the policy is {name}: "
                    f"{advice}"
                )
        if self.anchor and self.policy == "sft":
            raise ValueError("sft has no ratio, so anchor would have no effect: remove it")
        return self


_CLIPPING_POLICIES = ("ppo", "gspo", "cispo", "dppo")
_POLICIES_THAT_USE = {
    "clip_low": _CLIPPING_POLICIES,
    "clip_high": _CLIPPING_POLICIES,
    "dual_clip": ("ppo", "gspo"),
    "sapo_tau_positive": ("sapo",),
    "sapo_tau_negative": ("sapo",),
}


class DistillationConfig(Section):
    """The `distillation` section, which names a teacher model for on-policy distillation."""

    teacher: str | None = None
    """`distillation.teacher` names the teacher, either in any form that `model.path` takes or as
    the URL of a vLLM or SGLang server. The teacher must use the same tokens as the policy. A server
    needs `rollout.temperature: 1`. `null` turns distillation off.
    """
    coef: PositiveFloat = 1.0
    """`distillation.coef` is the weight of the teacher's signal. Each token's advantage is
    increased by this value times the teacher's logprob minus the policy's. It needs
    `distillation.teacher`.
    """

    @property
    def teacher_url(self) -> str | None:
        """Return the root URL of the teacher's server, or None if the teacher is not a server."""
        is_url = self.teacher is not None and self.teacher.startswith(("http://", "https://"))
        return server_root(self.teacher) if self.teacher and is_url else None

    @property
    def teacher_model(self) -> str | None:
        """Return the teacher's model name or folder, or None if there is no local teacher."""
        return None if self.teacher_url else self.teacher

    @model_validator(mode="after")
    def _refuse_no_teacher(self) -> Self:
        if not (self.teacher_url or self.teacher_model) and self.changed("teacher", "coef"):
            raise ValueError(
                "teacher must name a model or a server, or the section must be left out"
            )
        return self


class OffPolicyCorrection(Section):
    """The masks and weights that correct for differences between the sampler and the trainer.

    The sampler and the trainer give a token slightly different probabilities, because they use
    different kernels or because the sampler's weights are older. Every setting here acts on the
    importance ratio: the trainer's probability of a token at the start of the step, divided by the
    sampler's. Samples therefore need `rollout_logprobs`.

    This is the `off_policy_correction` section of a run's config, and an argument of `PolicyLoss`
    and `ShardedLoss`. There are four corrections, all off by default. They apply in this order,
    each to the tokens that the earlier ones kept:

    1. The outlier mask (`outlier_token_*`) masks a sample if any token's ratio is out of bounds.
    2. The token mask (`token_mask_*`) masks each token whose ratio is out of bounds.
    3. Truncated importance sampling (`tis_ratio_type`) weights the policy term by a capped ratio.
    4. The sequence mask (`sequence_mask_metric`) masks a sample by its tokens' combined ratio.

    Raises:
        ValueError: A mask's bounds exclude the ratio 1, a bound is given in two ways, or a setting
            belongs to a correction that is off.

    Example:
        >>> masks = OffPolicyCorrection(token_mask_eps_low=0.2, token_mask_eps_high=0.28)
        >>> masks.token_bounds
        (0.8, 1.28)
        >>> OffPolicyCorrection(tis_ratio_type="token", token_tis_ratio_clip_high=3).has_masks
        False
    """

    outlier_token_is_threshold_low: NonNegativeFloat | None = None
    """`off_policy_correction.outlier_token_is_threshold_low` masks a whole sample if the importance
    ratio (trainer over sampler) of any one of its tokens is below this value. It must be at most 1,
    and `null` means no lower bound.
    """
    outlier_token_is_threshold_high: PositiveFloat | None = None
    """`off_policy_correction.outlier_token_is_threshold_high` masks a whole sample if the
    importance ratio (trainer over sampler) of any one of its tokens is above this value. It must be
    at least 1, and `null` means no upper bound.
    """
    token_mask_eps_low: float | None = Field(default=None, ge=0, le=1)
    """`off_policy_correction.token_mask_eps_low` masks each token whose importance ratio (trainer
    over sampler) is below 1 minus this value. `null` leaves this bound unset. Set either this key
    or `off_policy_correction.token_mask_is_threshold_low`.
    """
    token_mask_eps_high: NonNegativeFloat | None = None
    """`off_policy_correction.token_mask_eps_high` masks each token whose importance ratio (trainer
    over sampler) is above 1 plus this value. `null` leaves this bound unset. Set either this key or
    `off_policy_correction.token_mask_is_threshold_high`.
    """
    token_mask_is_threshold_low: NonNegativeFloat | None = None
    """`off_policy_correction.token_mask_is_threshold_low` masks each token whose importance ratio
    (trainer over sampler) is below this value, which must be at most 1. `null` leaves this bound
    unset. Set either this key or `off_policy_correction.token_mask_eps_low`.
    """
    token_mask_is_threshold_high: PositiveFloat | None = None
    """`off_policy_correction.token_mask_is_threshold_high` masks each token whose importance ratio
    (trainer over sampler) is above this value, which must be at least 1. `null` leaves this bound
    unset. Set either this key or `off_policy_correction.token_mask_eps_high`.
    """
    tis_ratio_type: Literal["token", "sequence"] | None = None
    """`off_policy_correction.tis_ratio_type` turns on truncated importance sampling, which
    multiplies the policy term by a capped importance ratio (trainer over sampler). `token` uses
    each token's ratio, and `sequence` uses the product of a sample's ratios. If you leave the key
    out and set no mask, [stale rollouts](algorithms.md#stale-rollouts) from servers
    (`rollout.max_staleness` above 0) get `token`. An explicit `null` turns the weight off in that
    case too. The weight cannot be combined with `loss.anchor: rollout`.
    """
    token_tis_ratio_clip_high: PositiveFloat = 2.0
    """`off_policy_correction.token_tis_ratio_clip_high` is the largest importance weight that a
    token can get. It applies only with `off_policy_correction.tis_ratio_type: token`.
    """
    sequence_tis_ratio_clip_high: PositiveFloat = 5.0
    """`off_policy_correction.sequence_tis_ratio_clip_high` is the largest importance weight that a
    sample can get. It applies only with `off_policy_correction.tis_ratio_type: sequence`.
    """
    sequence_mask_metric: Literal["geometric", "product"] | None = None
    """`off_policy_correction.sequence_mask_metric` turns on a mask that removes whole samples by
    their tokens' combined importance ratio (trainer over sampler). `geometric` requires the
    geometric mean of the ratios to lie between `off_policy_correction.geo_mask_low` and
    `off_policy_correction.geo_mask_high`. `product` requires their product to lie between
    `off_policy_correction.product_mask_low` and `off_policy_correction.product_mask_high`. `null`
    turns the mask off.
    """
    geo_mask_low: NonNegativeFloat = 0.99
    """`off_policy_correction.geo_mask_low` masks a sample if the geometric mean of its tokens'
    importance ratios is below this value. It applies only with
    `off_policy_correction.sequence_mask_metric: geometric`.
    """
    geo_mask_high: PositiveFloat = 1.01
    """`off_policy_correction.geo_mask_high` masks a sample if the geometric mean of its tokens'
    importance ratios is above this value. It applies only with
    `off_policy_correction.sequence_mask_metric: geometric`.
    """
    product_mask_low: NonNegativeFloat = 0.5
    """`off_policy_correction.product_mask_low` masks a sample if the product of its tokens'
    importance ratios is below this value. It applies only with
    `off_policy_correction.sequence_mask_metric: product`.
    """
    product_mask_high: PositiveFloat = 2.0
    """`off_policy_correction.product_mask_high` masks a sample if the product of its tokens'
    importance ratios is above this value. It applies only with
    `off_policy_correction.sequence_mask_metric: product`.
    """

    @property
    def outlier_bounds(self) -> Bounds | None:
        """Return the outlier mask's range of importance ratios, or None if that mask is off.

        A sample is kept only if the ratio of every one of its tokens lies in this range.
        """
        return _bounds(self.outlier_token_is_threshold_low, self.outlier_token_is_threshold_high)

    @property
    def token_bounds(self) -> Bounds | None:
        """Return the range of importance ratios that the token mask keeps, or None if it is off."""
        low = self.token_mask_eps_low
        high = self.token_mask_eps_high
        return _bounds(
            self.token_mask_is_threshold_low if low is None else 1 - low,
            self.token_mask_is_threshold_high if high is None else 1 + high,
        )

    @property
    def sequence_bounds(self) -> Bounds | None:
        """Return the range in which the sequence mask keeps a sample, or None if it is off.

        The range applies to the geometric mean or the product of the sample's importance ratios, as
        `sequence_mask_metric` chooses.
        """
        if self.sequence_mask_metric == "geometric":
            return self.geo_mask_low, self.geo_mask_high
        if self.sequence_mask_metric == "product":
            return self.product_mask_low, self.product_mask_high
        return None

    @property
    def needs_whole_samples(self) -> bool:
        """Return whether a token's mask or weight depends on the other tokens of its sample.

        Those tokens may be on other ranks, so such a correction needs communication.
        """
        masks_samples = self.outlier_bounds or self.sequence_bounds
        return bool(masks_samples) or self.tis_ratio_type == "sequence"

    @property
    def has_masks(self) -> bool:
        """Return whether any correction that removes tokens from the loss is on."""
        return bool(self.outlier_bounds or self.token_bounds or self.sequence_bounds)

    @property
    def enabled(self) -> bool:
        """Return whether any mask or weight is on, so that samples need `rollout_logprobs`."""
        return self.has_masks or self.tis_ratio_type is not None

    @property
    def is_left_to_default(self) -> bool:
        """Return whether no correction is on and the user has not set `tis_ratio_type: null`."""
        return not self.enabled and "tis_ratio_type" not in self.model_fields_set

    @model_serializer(mode="wrap")
    def _save_null_only_if_given(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out a default `tis_ratio_type`, which would load again as an explicit null."""
        values = serialize(self)
        if "tis_ratio_type" not in self.model_fields_set:
            values.pop("tis_ratio_type", None)
        return values

    @model_validator(mode="after")
    def _refuse_a_bound_given_twice(self) -> Self:
        for side in ("low", "high"):
            given = self.changed(f"token_mask_eps_{side}", f"token_mask_is_threshold_{side}")
            if len(given) == 2:
                raise ValueError(f"{' and '.join(given)} set the same bound: give only one")
        return self

    @model_validator(mode="after")
    def _refuse_bounds_that_exclude_one(self) -> Self:
        masks = {
            "outlier": self.outlier_bounds,
            "token": self.token_bounds,
            "sequence": self.sequence_bounds,
        }
        for name, bounds in masks.items():
            if bounds and not bounds[0] <= 1 <= bounds[1]:
                raise ValueError(
                    f"the {name} mask keeps ratios in [{bounds[0]:g}, {bounds[1]:g}], "
                    "so it would remove every on-policy token, whose importance ratio is 1. "
                    "Choose bounds that include 1"
                )
        return self

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        for switch, choice, names in (
            ("tis_ratio_type", "token", ["token_tis_ratio_clip_high"]),
            ("tis_ratio_type", "sequence", ["sequence_tis_ratio_clip_high"]),
            ("sequence_mask_metric", "geometric", ["geo_mask_low", "geo_mask_high"]),
            ("sequence_mask_metric", "product", ["product_mask_low", "product_mask_high"]),
        ):
            if (given := self.changed(*names)) and getattr(self, switch) != choice:
                raise ValueError(f"{given[0]} has no effect without `{switch}: {choice}`")
        return self


def _bounds(low: float | None, high: float | None) -> Bounds | None:
    """Return a range whose missing ends are 0 and infinity, or None if both are missing."""
    if low is None and high is None:
        return None
    return low or 0.0, math.inf if high is None else high


def with_staleness_default(
    correction: OffPolicyCorrection, rollout: RolloutConfig, loss: LossConfig
) -> OffPolicyCorrection:
    """Turn on token-level truncated importance sampling if stale samples have no correction.

    With `rollout.max_staleness` above 0, servers sample from weights that are older than those at
    the start of the step. Nothing is turned on with `loss.anchor: rollout`, whose policy ratio
    already accounts for that, or with SFT, which has no ratio. A correction that the user has set
    is kept, and so is an explicit `tis_ratio_type: null`.

    Returns:
        The correction that the run should use, which is `correction` or a changed copy of it.
    """
    is_stale = rollout.max_staleness > 0 and rollout.source in ("vllm", "sglang")
    anchors_on_old = loss.policy != "sft" and not loss.anchors_on_rollout
    if is_stale and anchors_on_old and correction.is_left_to_default:
        return correction.model_copy(update={"tis_ratio_type": "token"})
    return correction


def anchor_conflict(loss: LossConfig, correction: OffPolicyCorrection) -> str | None:
    """Return an error message if the loss and the correction would both correct for the sampler.

    With `loss.anchor: rollout`, the policy ratio already includes the importance ratio between
    trainer and sampler, so an importance weight would apply it twice.

    Returns:
        The message, or None if the two sections can be used together.
    """
    if not (loss.anchors_on_rollout and correction.tis_ratio_type):
        return None
    return (
        "the policy ratio is already taken against the sampler (`loss.anchor: rollout`, which is "
        "dppo's default), so off_policy_correction.tis_ratio_type would count the gap twice. "
        "Remove tis_ratio_type or set `loss.anchor: old`. The off-policy masks work with either "
        "anchor"
    )
