"""The settings that decide the gradient: advantages, the loss and off-policy correction."""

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

from megatron_rl.config.hooks import Hook, or_own_function
from megatron_rl.config.rollouts import RolloutConfig, server_root
from megatron_rl.config.section import Section

Bounds = tuple[float, float]
Estimator = Literal["grpo", "rloo", "maxrl", "reinforce++", "gae", "given"]
Policy = Literal["ppo", "gspo", "cispo", "dppo", "sapo", "sft"]
KlEstimator = Literal["k1", "k2", "k3"]


class AdvantageConfig(Section):
    """How rewards become each token's advantage."""

    estimator: Annotated[Estimator | Hook, or_own_function(Estimator)] = "grpo"
    """How rewards become advantages, or your own function. `gae` also trains a critic."""
    normalize_std: bool | Literal["batch"] = True
    """`grpo`: divide by the group's standard deviation. `batch`: by the step's."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """`reinforce++`, `gae`: the discount from one trainable token to the next."""
    lambd: float = Field(default=1.0, ge=0, le=1)
    """`gae`: 0 trusts the critic wholly, 1 uses it only as a baseline."""

    @property
    def compares_within_group(self) -> bool:
        """Whether it is a built-in estimator whose baseline is the group's own rewards."""
        return self.estimator in ("grpo", "rloo", "maxrl")

    @property
    def discounts(self) -> bool:
        """Whether rewards are carried back from token to token, so each has its own advantage."""
        return self.estimator in ("reinforce++", "gae")

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        name = getattr(self.estimator, "name", self.estimator)
        if self.changed("gamma") and not self.discounts:
            raise ValueError(f"{name} does not discount, so gamma would have no effect")
        if self.normalize_std == "batch" and name != "grpo" and isinstance(self.estimator, str):
            raise ValueError(f"`normalize_std: batch` is for grpo or your own function, not {name}")
        if self.changed("lambd") and self.estimator != "gae":
            raise ValueError(f"lambd belongs to gae, and the estimator is {name}")
        return self


class LossConfig(Section):
    """Each token's loss, and how those add up to the update's."""

    policy: Annotated[Policy | Hook, or_own_function(Policy)] = "ppo"
    """The policy term, or your own function."""
    anchor: Literal["old", "rollout"] | None = None
    """The ratio is to the step's starting weights, or to the sampler, which is `dppo`'s default."""
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """The ratio is clipped below at 1 - clip_low. `dppo`: the most that a probability may fall."""
    clip_high: NonNegativeFloat = 0.2
    """It is clipped above at 1 + clip_high. `dppo`: the most that a probability may rise."""
    dual_clip: float | None = Field(default=None, gt=1)
    """`ppo`, `gspo`: caps the loss of a negative advantage A at -dual_clip * A."""
    sapo_tau_positive: PositiveFloat = 1.0
    """`sapo`: how sharply the gate closes, for a positive advantage."""
    sapo_tau_negative: PositiveFloat = 1.05
    """`sapo`: likewise, for the others."""
    reduction: Literal["token_mean", "sequence_mean", "sequence_sum", "prompt_mean"] = "token_mean"
    """How token losses become the update's loss."""
    denominator: Literal["kept", "trainable"] = "kept"
    """Count tokens after the off-policy masks (`kept`) or before them."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL to the starting model, which is loaded only if this is above 0."""
    kl_estimator: KlEstimator = "k3"
    """The per-token estimate of that KL."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    moe_aux_coef: NonNegativeFloat = 0.0
    """The weight of each MoE layer's load-balancing loss."""

    @property
    def anchors_on_rollout(self) -> bool:
        """Whether the ratio is to the sampler's logprobs, and not the step's starting weights."""
        return self.anchor == "rollout" or (self.anchor is None and self.policy == "dppo")

    @property
    def own_function(self) -> Hook | None:
        """The user's own loss, or None if `policy` names a built-in one."""
        return self.policy if isinstance(self.policy, Hook) else None

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if self.dual_clip is not None and self.policy == "cispo":
            raise ValueError("cispo already bounds its weight, so dual_clip does not apply to it")
        name = getattr(self.policy, "name", self.policy)
        for setting, readers in _READERS.items():
            if self.changed(setting) and name not in readers:
                raise ValueError(
                    f"{setting} belongs to {', '.join(readers)}, and the policy is {name}"
                    + ": give your function its options as `{name: {option: value}}`"
                    * bool(self.own_function)
                )
        if self.anchor and self.policy == "sft":
            raise ValueError("sft has no ratio, so anchor would have no effect")
        return self


_CLIPPING = ("ppo", "gspo", "cispo", "dppo")
_READERS = {
    "clip_low": _CLIPPING,
    "clip_high": _CLIPPING,
    "dual_clip": ("ppo", "gspo"),
    "sapo_tau_positive": ("sapo",),
    "sapo_tau_negative": ("sapo",),
}


class DistillationConfig(Section):
    """A teacher scores the policy's tokens, and the policy moves towards it."""

    teacher: str | None = None
    """A model as in `model.path`, or the URL of a vLLM or SGLang server. It needs our tokens."""
    coef: PositiveFloat = 1.0
    """Each token's advantage gains this times the teacher's logprob less the policy's."""

    @property
    def teacher_url(self) -> str | None:
        is_url = self.teacher is not None and self.teacher.startswith(("http://", "https://"))
        return server_root(self.teacher) if self.teacher and is_url else None

    @property
    def teacher_model(self) -> str | None:
        return None if self.teacher_url else self.teacher

    @model_validator(mode="after")
    def _refuse_no_teacher(self) -> Self:
        if not (self.teacher_url or self.teacher_model) and self.changed("teacher", "coef"):
            raise ValueError("teacher must name a model or a server")
        return self


class OffPolicyCorrection(Section):
    """Masks and weights on rho: the trainer's probability of a token over the sampler's."""

    outlier_token_is_threshold_low: NonNegativeFloat | None = None
    """One token with rho below this masks its whole sample."""
    outlier_token_is_threshold_high: PositiveFloat | None = None
    """One token with rho above this masks its whole sample."""
    token_mask_eps_low: float | None = Field(default=None, ge=0, le=1)
    """Masks the tokens with rho below 1 - this."""
    token_mask_eps_high: NonNegativeFloat | None = None
    """Masks the tokens with rho above 1 + this."""
    token_mask_is_threshold_low: NonNegativeFloat | None = None
    """The token mask's lower bound, given directly."""
    token_mask_is_threshold_high: PositiveFloat | None = None
    """The token mask's upper bound, given directly."""
    tis_ratio_type: Literal["token", "sequence"] | None = None
    """Weights the policy term by rho, or by the sample's product of rho.

    If the key is left out, [stale rollouts](algorithms.md#stale-rollouts) get `token`.
    """
    token_tis_ratio_clip_high: PositiveFloat = 2.0
    """The cap on a token's weight."""
    sequence_tis_ratio_clip_high: PositiveFloat = 5.0
    """The cap on a sample's weight."""
    sequence_mask_metric: Literal["geometric", "product"] | None = None
    """Masks a sample by its geometric mean of rho, or by its product."""
    geo_mask_low: NonNegativeFloat = 0.99
    """The geometric mask's lower bound."""
    geo_mask_high: PositiveFloat = 1.01
    """The geometric mask's upper bound."""
    product_mask_low: NonNegativeFloat = 0.5
    """The product mask's lower bound."""
    product_mask_high: PositiveFloat = 2.0
    """The product mask's upper bound."""

    @property
    def outlier_bounds(self) -> Bounds | None:
        """The range of rho that every token must lie in for its sample to be kept. None if off."""
        return _bounds(self.outlier_token_is_threshold_low, self.outlier_token_is_threshold_high)

    @property
    def token_bounds(self) -> Bounds | None:
        """The range of rho that the token mask keeps, from either spelling. None if off."""
        low, high = self.token_mask_eps_low, self.token_mask_eps_high
        return _bounds(
            self.token_mask_is_threshold_low if low is None else 1 - low,
            self.token_mask_is_threshold_high if high is None else 1 + high,
        )

    @property
    def sequence_bounds(self) -> Bounds | None:
        """The range of `sequence_mask_metric` in which a sample is kept. None if off."""
        if self.sequence_mask_metric == "geometric":
            return self.geo_mask_low, self.geo_mask_high
        if self.sequence_mask_metric == "product":
            return self.product_mask_low, self.product_mask_high
        return None

    @property
    def needs_whole_samples(self) -> bool:
        """Whether a token's fate depends on its sample's others, which other ranks may hold."""
        masks_samples = self.outlier_bounds or self.sequence_bounds
        return bool(masks_samples) or self.tis_ratio_type == "sequence"

    @property
    def has_masks(self) -> bool:
        """Whether any token can be masked, and not just weighted."""
        return bool(self.outlier_bounds or self.token_bounds or self.sequence_bounds)

    @property
    def enabled(self) -> bool:
        """Whether any mask or weight is on, so that samples need `rollout_logprobs`."""
        return self.has_masks or self.tis_ratio_type is not None

    @property
    def is_left_to_default(self) -> bool:
        """Whether no correction is on, and `tis_ratio_type: null` does not ask for that."""
        return not self.enabled and "tis_ratio_type" not in self.model_fields_set

    @model_serializer(mode="wrap")
    def _save_null_only_if_given(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out a default `tis_ratio_type`, which would load again as an explicit null."""
        values = serialize(self)
        if "tis_ratio_type" not in self.model_fields_set:
            values.pop("tis_ratio_type", None)
        return values

    @model_validator(mode="after")
    def _refuse_two_spellings(self) -> Self:
        for side in ("low", "high"):
            given = self.changed(f"token_mask_eps_{side}", f"token_mask_is_threshold_{side}")
            if len(given) == 2:
                raise ValueError(f"{' and '.join(given)} set the same bound: give one")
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
                    "so it would remove every on-policy token, whose ratio is 1"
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
    if low is None and high is None:
        return None
    return low or 0.0, math.inf if high is None else high


def with_staleness_default(
    correction: OffPolicyCorrection, rollout: RolloutConfig, loss: LossConfig
) -> OffPolicyCorrection:
    """Turn on token-level truncated importance sampling where stale samples have no correction.

    With `rollout.max_staleness`, servers sample from older weights than those of the anchor `old`.
    The anchor `rollout` already accounts for that gap, and SFT has no ratio. A correction that the
    config sets stands, and so does an explicit `tis_ratio_type: null`.
    """
    is_stale = rollout.max_staleness > 0 and rollout.source in ("vllm", "sglang")
    anchors_on_old = loss.policy != "sft" and not loss.anchors_on_rollout
    if is_stale and anchors_on_old and correction.is_left_to_default:
        return correction.model_copy(update={"tis_ratio_type": "token"})
    return correction


def anchor_conflict(loss: LossConfig, correction: OffPolicyCorrection) -> str | None:
    """Between the two sections."""
    if not (loss.anchors_on_rollout and correction.tis_ratio_type):
        return None
    return (
        "the ratio is already to the sampler (`loss.anchor: rollout`, which is dppo's default), so "
        "off_policy_correction.tis_ratio_type would count the gap twice. The masks are allowed"
    )
