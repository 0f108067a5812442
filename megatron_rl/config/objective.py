"""The config sections that decide the gradient: advantages, loss and teacher."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from megatron_rl.config.hooks import Hook, built_in_name_or_hook
from megatron_rl.config.rollouts import server_root
from megatron_rl.config.section import Section

Estimator = Literal["grpo", "rloo", "maxrl", "reinforce++", "gae", "given"]
PolicyName = Literal["ppo", "gspo", "cispo", "dppo", "sapo", "sft", "dpo"]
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
        policy: The policy term: `"ppo"`, `"gspo"`, `"cispo"`, `"dppo"`, `"sapo"`, `"sft"`, `"dpo"`,
            or your own function.
        anchor: Which logprobs the policy ratio is taken against: the trainer's at the start of the
            step (`"old"`), or the sampler's (`"rollout"`).
        clip_low: The ratio is clipped below at `1 - clip_low`.
        clip_high: The ratio is clipped above at `1 + clip_high`.
        dual_clip: Caps the loss of a token with a negative advantage A at `-dual_clip * A`.
        sapo_tau_positive: SAPO's gate temperature for positive advantages.
        sapo_tau_negative: SAPO's gate temperature for negative and zero advantages.
        dpo_beta: The factor on a preference pair's margin in DPO.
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
    `dpo` learns from [preference pairs](preferences.md). You can also name [your own
    function](own-algorithms.md), as `file.py:function`.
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
    dpo_beta: PositiveFloat = 0.1
    """`loss.dpo_beta` is the factor on a pair's margin in DPO's loss, which TRL calls `beta`. A
    higher value keeps the policy closer to the starting model. It applies only with
    `loss.policy: dpo`.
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
    run's starting weights. At 0 there is no KL term, and no reference model is loaded for it.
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
    def is_supervised(self) -> bool:
        """Return whether the loss learns from given examples, and reads no reward or advantage."""
        return self.policy in ("sft", "dpo")

    @property
    def compares_pairs(self) -> bool:
        """Return whether each group must be a preference pair: chosen first, and then rejected."""
        return self.policy == "dpo"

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
        if self.anchor and self.is_supervised:
            raise ValueError(f"{name} has no ratio, so anchor would have no effect: remove it")
        if self.compares_pairs and (given := self.changed(*_SETTINGS_OF_TOKEN_LOSSES)):
            raise ValueError(
                f"dpo is a mean over pairs with no other term, so {given[0]} does not apply to it: "
                "remove it. dpo_beta sets how close the policy stays to the reference model"
            )
        return self


_CLIPPING_POLICIES = ("ppo", "gspo", "cispo", "dppo")
_POLICIES_THAT_USE = {
    "clip_low": _CLIPPING_POLICIES,
    "clip_high": _CLIPPING_POLICIES,
    "dual_clip": ("ppo", "gspo"),
    "sapo_tau_positive": ("sapo",),
    "sapo_tau_negative": ("sapo",),
    "dpo_beta": ("dpo",),
}
_SETTINGS_OF_TOKEN_LOSSES = ("reduction", "denominator", "kl_coef", "kl_estimator", "entropy_coef")


class DistillationConfig(Section):
    """The `distillation` section, which names a teacher model for on-policy distillation."""

    teacher: str | None = None
    """`distillation.teacher` names the teacher, either in any form that `model.path` takes or as
    the URL of a vLLM or SGLang server. The teacher must use the same tokens as the policy. A server
    needs `rollout.temperature: 1`. `null` turns distillation off.
    """
    coef: PositiveFloat = 1.0
    """`distillation.coef` is the weight of the teacher's signal. Each token's advantage is
    increased by this value times the teacher's logprob minus the policy's. With
    `distillation.top_k`, it is instead the weight of the KL divergence in each token's loss. It
    needs `distillation.teacher`.
    """
    top_k: PositiveInt | None = None
    """`distillation.top_k` makes the policy [match the teacher's
    distribution](sft-and-distillation.md#top-k-distillation) at each position, on this many of the
    teacher's likeliest tokens and on the total of all others. With `null`, the teacher scores only
    the sampled token. A vLLM teacher needs a `--max-logprobs` of at least this value.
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
        if not (self.teacher_url or self.teacher_model) and self.changed(
            "teacher", "coef", "top_k"
        ):
            raise ValueError(
                "teacher must name a model or a server, or the section must be left out"
            )
        return self
