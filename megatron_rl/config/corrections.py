"""The `off_policy_correction` section, for samples from another policy than the trainer's."""

import math
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from megatron_rl.config.objective import LossConfig
from megatron_rl.config.rollouts import RolloutConfig, ServerConfig
from megatron_rl.config.section import Section

Bounds = tuple[float, float]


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
    (`rollout.max_staleness` above 0) and rollouts from FP8 servers get `token`. An explicit `null`
    turns the weight off in those cases too. The weight cannot be combined with
    `loss.anchor: rollout`.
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


def with_default_correction(
    correction: OffPolicyCorrection, rollout: RolloutConfig, server: ServerConfig, loss: LossConfig
) -> OffPolicyCorrection:
    """Turn on token-level truncated importance sampling if off-policy samples have no correction.

    With `rollout.max_staleness` above 0, servers sample from weights that are older than those at
    the start of the step. With `server.quantization`, they sample from rounded weights. Nothing is
    turned on with `loss.anchor: rollout`, whose policy ratio already accounts for that, or with
    SFT, which has no ratio. A correction that the user has set is kept, and so is an explicit
    `tis_ratio_type: null`.

    Returns:
        The correction that the run should use, which is `correction` or a changed copy of it.
    """
    differs = rollout.max_staleness > 0 or server.quantization is not None
    is_off_policy = differs and rollout.source in ("vllm", "sglang")
    anchors_on_old = not loss.is_supervised and not loss.anchors_on_rollout
    if is_off_policy and anchors_on_old and correction.is_left_to_default:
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
