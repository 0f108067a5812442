"""The settings that decide the gradient: advantages, the loss and off-policy correction."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from megatron_rl.config.section import Section

Bounds = tuple[float, float]
Estimator = Literal["grpo", "rloo", "maxrl", "reinforce++", "gae"]
KlEstimator = Literal["k1", "k2", "k3"]


class AdvantageConfig(Section):
    estimator: Estimator = "grpo"
    """How rewards become advantages. `gae` also trains a critic."""
    normalize_std: bool = True
    """`grpo`: divide by the group's standard deviation."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """`reinforce++`, `gae`: the discount from one trainable token to the next."""
    lambd: float = Field(default=1.0, ge=0, le=1)
    """`gae`: 0 trusts the critic wholly, 1 uses it only as a baseline."""

    @property
    def compares_within_group(self) -> bool:
        return self.estimator in ("grpo", "rloo", "maxrl")

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if self.changed("gamma") and self.compares_within_group:
            raise ValueError(f"{self.estimator} does not discount, so gamma would have no effect")
        if self.changed("lambd") and self.estimator != "gae":
            raise ValueError(f"lambd belongs to gae, and the estimator is {self.estimator}")
        return self


class LossConfig(Section):
    policy: Literal["ppo", "gspo", "cispo"] = "ppo"
    """The policy term."""
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """The ratio to the step's starting weights is clipped below at 1 - clip_low."""
    clip_high: NonNegativeFloat = 0.2
    """It is clipped above at 1 + clip_high."""
    dual_clip: float | None = Field(default=None, gt=1)
    """`ppo`, `gspo`: caps the loss of a negative advantage A at -dual_clip * A."""
    reduction: Literal["token_mean", "sequence_mean", "sequence_sum"] = "token_mean"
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

    @model_validator(mode="after")
    def _refuse_dual_clip_with_cispo(self) -> Self:
        if self.dual_clip is not None and self.policy == "cispo":
            raise ValueError("cispo already bounds its weight, so dual_clip does not apply to it")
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
    """Weights the policy term by rho, or by the sample's product of rho."""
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
        return _bounds(self.outlier_token_is_threshold_low, self.outlier_token_is_threshold_high)

    @property
    def token_bounds(self) -> Bounds | None:
        low, high = self.token_mask_eps_low, self.token_mask_eps_high
        return _bounds(
            self.token_mask_is_threshold_low if low is None else 1 - low,
            self.token_mask_is_threshold_high if high is None else 1 + high,
        )

    @property
    def sequence_bounds(self) -> Bounds | None:
        if self.sequence_mask_metric == "geometric":
            return self.geo_mask_low, self.geo_mask_high
        if self.sequence_mask_metric == "product":
            return self.product_mask_low, self.product_mask_high
        return None

    @property
    def needs_whole_samples(self) -> bool:
        masks_samples = self.outlier_bounds or self.sequence_bounds
        return bool(masks_samples) or self.tis_ratio_type == "sequence"

    @property
    def enabled(self) -> bool:
        return bool(self.needs_whole_samples or self.token_bounds or self.tis_ratio_type)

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
