"""The top-level `Config`, and the checks that involve more than one of its sections."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from megatron_rl.config.hooks import Hook, Reward
from megatron_rl.config.objective import (
    AdvantageConfig,
    DistillationConfig,
    LossConfig,
    OffPolicyCorrection,
    anchor_conflict,
    with_staleness_default,
)
from megatron_rl.config.prompts import DataConfig, EvalConfig
from megatron_rl.config.rollouts import RolloutConfig, ServerConfig
from megatron_rl.config.section import Section
from megatron_rl.config.training import (
    CheckpointConfig,
    CriticConfig,
    ModelConfig,
    OptimizerConfig,
    ParallelConfig,
    ReportConfig,
    TrainConfig,
)

ONLY_EVALUATING = "only evaluating"
"""Pass this as the validation context to accept a config that lacks what only training needs."""


class Config(Section):
    """All the settings of a run, validated and immutable.

    A `Config` has the same structure as the YAML file, with one attribute for each section. Build
    one from keyword arguments, where a section may be a dict, or read one with `load_config`. Then
    pass it to `megatron_rl.train`. `docs/configuration.md` describes every key.

    Raises:
        ValueError: A key is unknown, a value is out of range, or two settings conflict. The message
            names the keys.

    Example:
        >>> config = Config(
        ...     output_dir="runs/gsm8k",
        ...     model={"path": "Qwen/Qwen3-0.6B"},
        ...     data={"path": "prompts.jsonl"},
        ...     rewards=["math"],
        ...     rollout={"group_size": 16},
        ... )
        >>> config.rollout.group_size, config.optimizer.lr
        (16, 1e-06)
    """

    output_dir: Annotated[Path, AfterValidator(Path.expanduser)]
    """`output_dir` is the folder for everything that the run writes: metrics, checkpoints and the
    exported model. If it already holds a checkpoint, the run resumes from it.
    """
    seed: NonNegativeInt = 0
    """`seed` is the random seed that decides the order of the prompts and what the model samples.
    """
    model: ModelConfig
    """`model` names the weights from which the policy starts, and says which of them are trained
    and in what precision.
    """
    parallel: ParallelConfig = ParallelConfig()
    """`parallel` says how the model and its batches are split over ranks. The data-parallel size is
    not set directly: it is the number of ranks divided by the product of `parallel.tensor`,
    `parallel.pipeline` and `parallel.context`.
    """
    data: DataConfig = DataConfig()
    """`data` names the prompts for training and evaluation, and says how they are rendered. With
    `rollout.source: file` there are no prompts to sample from, and only `data.chat_template_kwargs`
    applies.
    """
    rollout: RolloutConfig = RolloutConfig()
    """`rollout` says where each training step's episodes come from, and which of them are trained
    on. An episode is one attempt at a prompt, with one response or several turns. A group holds the
    episodes of one prompt.
    """
    server: ServerConfig = ServerConfig()
    """`server` says how the run talks to inference servers when `rollout.source` is `vllm` or
    `sglang`. If `rollout.urls` is empty, it also says how the run starts those servers.
    """
    rewards: list[Reward] = Field(default_factory=list)
    """`rewards` lists the reward functions, whose weighted scores are added up. Each is a [built-in
    name](grading.md) such as `math`, a `module:function` or a `file.py:function`. Write `{name:
    {option: value}}` to pass options. The option `weight` multiplies its score, and is 1 by
    default. A function is normally called once with all the responses of a step. With the option
    `per_group: true`, each group is instead scored as soon as its episodes end, in a pool of
    processes. All other options are passed to the function.
    """
    eval: EvalConfig = EvalConfig()
    """`eval` says when and how the held-out prompts of `data.eval_path` are sampled and scored."""
    advantage: AdvantageConfig = AdvantageConfig()
    """`advantage` says how rewards become [an advantage for each response
    token](algorithms.md#advantages).
    """
    loss: LossConfig = LossConfig()
    """`loss` chooses the terms of each token's loss, and how those are averaged into the loss of an
    optimizer update.
    """
    off_policy_correction: OffPolicyCorrection = Field(
        default=OffPolicyCorrection(), validate_default=True
    )
    """`off_policy_correction` masks or weights tokens on which the sampler and the trainer
    disagree, because of different kernels or stale weights. Its keys act on the importance ratio,
    which is the trainer's probability of a token at the start of the step divided by the sampler's.
    """
    distillation: DistillationConfig = DistillationConfig()
    """`distillation` sets up [on-policy distillation](sft-and-distillation.md), in which a teacher
    model scores the tokens that the policy sampled, and the policy moves towards the teacher.
    """
    optimizer: OptimizerConfig = OptimizerConfig()
    """`optimizer` configures the policy's AdamW optimizer and its learning rate schedule."""
    critic: CriticConfig = CriticConfig()
    """`critic` configures the value model that `advantage.estimator: gae` trains beside the policy.
    The value model starts from the weights of `model.path`.
    """
    train: TrainConfig = TrainConfig()
    """`train` sets how long the run lasts, and how each step is divided into optimizer updates and
    micro-batches.
    """
    checkpoint: CheckpointConfig = CheckpointConfig()
    """`checkpoint` says when the run writes [checkpoints](checkpoints.md) to resume from, and when
    it exports the model along the way.
    """
    report: ReportConfig = ReportConfig()
    """`report` says which example episodes are recorded in `traces/` in `output_dir`, for the page
    that `megatron-rl report` builds.
    """
    trackers: list[Hook] = Field(default_factory=list)
    """`trackers` lists the experiment trackers that receive the run's metrics: `tensorboard`,
    `wandb`, or both. Options given as `{wandb: {project: name}}` are passed to `wandb.init`.
    """

    @property
    def has_critic(self) -> bool:
        """Return whether the run trains a value model beside the policy."""
        return self.advantage.estimator == "gae"

    @property
    def needs_rewards(self) -> bool:
        """Return whether samples must have rewards.

        They need none for SFT, with given advantages, or with a teacher.
        """
        ignores_rewards = self.loss.policy == "sft" or self.advantage.estimator == "given"
        return not (ignores_rewards or self.distillation.teacher)

    @property
    def learns_from_advantages_alone(self) -> bool:
        """Return whether the policy term is 0 for every token to which the estimator gives 0.

        That does not hold for SFT, for a user's loss, or with a teacher, who adds to the
        advantages.
        """
        return not (
            self.loss.policy == "sft" or self.loss.user_function or self.distillation.teacher
        )

    @property
    def zero_advantage_has_no_gradient(self) -> bool:
        """Return whether a sample with all-zero advantages adds nothing to the gradient."""
        other_terms = self.loss.kl_coef, self.loss.entropy_coef, self.loss.moe_aux_coef
        return self.learns_from_advantages_alone and not any(other_terms)

    @property
    def uses_servers(self) -> bool:
        """Return whether rollouts are sampled on vLLM or SGLang servers."""
        return self.rollout.source in ("vllm", "sglang")

    @property
    def starts_servers(self) -> bool:
        """Return whether the run starts its own inference servers, as `rollout.urls` is empty."""
        return self.uses_servers and not self.rollout.urls

    @field_validator("off_policy_correction")
    @classmethod
    def _correct_stale_rollouts(
        cls, correction: OffPolicyCorrection, info: ValidationInfo
    ) -> OffPolicyCorrection:
        if not {"rollout", "loss"} <= info.data.keys():  # One is invalid, and pydantic says so.
            return correction
        return with_staleness_default(correction, info.data["rollout"], info.data["loss"])

    @model_validator(mode="after")
    def _refuse_conflicts(self, info: ValidationInfo) -> Self:
        from_file = self.rollout.source == "file"
        conflicts = [
            *(self._file_conflicts() if from_file else self._sampling_conflicts()),
            *self._server_conflicts(),
            *self._unused_settings(),
        ]
        if info.context != ONLY_EVALUATING:
            conflicts += self._training_conflicts()
        elif self.data.eval_path is None:
            conflicts.append("data.eval_path must name the prompts to evaluate on")
        if conflicts:
            raise ValueError("; ".join(conflicts))
        return self

    def _file_conflicts(self) -> Iterator[str]:
        """Yield an error for each setting that does not fit `rollout.source: file`."""
        if self.rollout.path is None:
            yield "`rollout.source: file` needs rollout.path"
        if self.rewards:
            yield "a rollout file carries its own rewards, so `rewards` would never run"
        for name in self.rollout.changed("environment", "agent"):
            yield f"`rollout.source: file` samples nothing, so rollout.{name} would never run"
        if self.rollout.stop:
            yield "`rollout.source: file` samples nothing, so rollout.stop would never end anything"
        if given := self.data.changed(
            "path", "eval_path", "prompt_key", "system_prompt", "max_prompt_tokens"
        ):
            yield f"`rollout.source: file` samples nothing, so data.{given[0]} would not be read"

    def _sampling_conflicts(self) -> Iterator[str]:
        """Yield the errors of a config that samples its rollouts, to train or to evaluate."""
        if self.rollout.path is not None:
            yield "rollout.path is read only with `rollout.source: file`"
            return
        if not (self.rewards or self.rollout.has_turns or self.distillation.teacher):
            message = "`rewards` must name at least one reward function"
            if self.loss.policy == "sft":
                message += (
                    ". For sft on your own examples, set `rollout: {source: file, path: ...}`"
                )
            yield message
        if self.rollout.shuffle:
            yield "rollout.shuffle is for `rollout.source: file`; prompts have data.shuffle"
        if self.rollout.environment and self.rollout.agent:
            yield "rollout.environment and rollout.agent would both play the episodes: set one"

    def _online_training_conflicts(self) -> Iterator[str]:
        if self.data.path is None:
            yield "data.path must name the prompts to sample from"
        if self.rollout.max_staleness and self.rollout.source == "embedded":
            yield (
                "rollout.max_staleness needs servers, since the embedded engine cannot sample "
                "while the trainer trains: set rollout.source to vllm or sglang"
            )
        need_several_episodes = [
            hook.name for hook in self.rollout.filters if hook.name == "drop_zero_advantage"
        ]
        # With a teacher, a reward whose weight is 0 is only logged, and needs no baseline.
        is_rewarded = self.distillation.teacher and any(reward.weight for reward in self.rewards)
        if self.advantage.compares_within_group and (self.needs_rewards or is_rewarded):
            need_several_episodes.append(str(self.advantage.estimator))
        if self.rollout.group_size == 1 and need_several_episodes:
            yield (
                f"{need_several_episodes[0]} compares a prompt's responses, and rollout.group_size "
                "is 1: set it to 2 or more"
            )
        if self.advantage.estimator == "given" and not self.rollout.has_user_filters:
            yield (
                "`advantage.estimator: given` needs a rollout file that holds advantages, "
                "or a filter that sets them"
            )

    def _objective_conflicts(self) -> Iterator[str]:
        if conflict := anchor_conflict(self.loss, self.off_policy_correction):
            yield conflict
        if self.loss.policy == "sft":
            for name in self.changed("advantage", "distillation"):
                yield f"sft reads no advantages, so `{name}` would have no effect"
        if self.distillation.teacher_url and self.rollout.temperature != 1:
            yield (
                "a server scores given tokens only at a temperature of 1: set rollout.temperature "
                "to 1, or give distillation.teacher as a model"
            )

    def _server_conflicts(self) -> Iterator[str]:
        urls = self.rollout.urls
        if urls and (given := self.server.changed("command", "devices", "tensor_parallel")):
            yield f"server.{given[0]} is for servers that the run starts, and rollout.urls is set"
        if devices := self.server.devices:
            if len(set(devices)) < len(devices):
                yield "server.devices names a device twice"
            if len(devices) % self.server.tensor_parallel:
                yield f"server.tensor_parallel does not divide the {len(devices)} server.devices"
        # The limits on requests also apply to a teacher's server, so they are then in use.
        limits = ("concurrency", "timeout", "retries") if self.distillation.teacher_url else ()
        unused = set(self.server.changed(*ServerConfig.model_fields)).difference(limits)
        if not self.uses_servers and (urls or unused):
            yield "rollout.urls and `server` are used only with `rollout.source: vllm` or `sglang`"
        if len(set(urls)) < len(urls):
            yield "rollout.urls names a server twice"
        if self.distillation.teacher_url in urls:
            yield "distillation.teacher is among rollout.urls, whose weights the run replaces"

    def _unused_settings(self) -> Iterator[str]:
        if self.critic != CriticConfig() and not self.has_critic:
            yield "`critic` is used only with `advantage.estimator: gae`"
        given = self.eval.changed(*EvalConfig.model_fields)
        if given and self.data.eval_path is None:
            yield f"eval.{given[0]} needs data.eval_path"
        if self.rollout.changed("max_turns") and self.rollout.environment is None:
            yield "rollout.max_turns needs rollout.environment"
        if self.rollout.changed("agent_host") and self.rollout.agent is None:
            yield "rollout.agent_host needs rollout.agent"

    def _training_conflicts(self) -> Iterator[str]:
        """Yield the errors that matter only for training, which `megatron-rl eval` ignores."""
        if self.rollout.source != "file" and self.rollout.path is None:
            yield from self._online_training_conflicts()
        yield from self._objective_conflicts()
        train = self.train
        if train.minibatches > self.rollout.groups_per_step:
            yield (
                f"train.minibatches is {train.minibatches}, but an update takes whole groups "
                f"and rollout.groups_per_step is {self.rollout.groups_per_step}: "
                "lower train.minibatches"
            )
        if train.max_minutes and not self.checkpoint.every:
            yield (
                "train.max_minutes would lose the run's work, since checkpoint.every is 0: "
                "set checkpoint.every above 0"
            )
