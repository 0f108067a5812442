"""A run's whole config, and the combinations that are refused."""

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
"""As the context of a validation: what training alone needs may be missing."""


class Config(Section):
    """A run's settings. Unknown keys, and settings that conflict, are refused by name."""

    output_dir: Annotated[Path, AfterValidator(Path.expanduser)]
    """The run's folder. If it holds a checkpoint, the run resumes."""
    seed: NonNegativeInt = 0
    """Decides the order of the prompts and what is sampled."""
    model: ModelConfig
    parallel: ParallelConfig = ParallelConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    server: ServerConfig = ServerConfig()
    rewards: list[Reward] = Field(default_factory=list)
    """Built-in names, `module:function` or `file.py:function`, with optional weights."""
    eval: EvalConfig = EvalConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    loss: LossConfig = LossConfig()
    off_policy_correction: OffPolicyCorrection = Field(
        default=OffPolicyCorrection(), validate_default=True
    )
    distillation: DistillationConfig = DistillationConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    critic: CriticConfig = CriticConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    report: ReportConfig = ReportConfig()
    trackers: list[Hook] = Field(default_factory=list)
    """`tensorboard` and `wandb`. The latter's options go to `wandb.init`."""

    @property
    def has_critic(self) -> bool:
        """Whether a value model is trained beside the policy."""
        return self.advantage.estimator == "gae"

    @property
    def needs_rewards(self) -> bool:
        """Whether nothing else could say what to learn."""
        ignores_them = self.loss.policy == "sft" or self.advantage.estimator == "given"
        return not (ignores_them or self.distillation.teacher)

    @property
    def learns_from_advantages_alone(self) -> bool:
        """Whether the policy term is 0 wherever the estimator's advantages are."""
        return not (
            self.loss.policy == "sft" or self.loss.own_function or self.distillation.teacher
        )

    @property
    def zero_advantage_has_no_gradient(self) -> bool:
        """Whether every term of the loss is a multiple of the token's advantage."""
        other_terms = self.loss.kl_coef, self.loss.entropy_coef, self.loss.moe_aux_coef
        return self.learns_from_advantages_alone and not any(other_terms)

    @property
    def uses_servers(self) -> bool:
        """Whether vLLM or SGLang samples."""
        return self.rollout.source in ("vllm", "sglang")

    @property
    def starts_servers(self) -> bool:
        """Whether the run starts them itself, for want of `rollout.urls`."""
        return self.uses_servers and not self.rollout.urls

    @field_validator("off_policy_correction")
    @classmethod
    def _correct_stale_rollouts(
        cls, correction: OffPolicyCorrection, info: ValidationInfo
    ) -> OffPolicyCorrection:
        if not {"rollout", "loss"} <= info.data.keys():  # their own errors are reported
            return correction
        return with_staleness_default(correction, info.data["rollout"], info.data["loss"])

    @model_validator(mode="after")
    def _refuse_conflicts(self, info: ValidationInfo) -> Self:
        from_file = self.rollout.source == "file"
        conflicts = [
            *(self._file_conflicts() if from_file else self._engine_conflicts()),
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

    def _engine_conflicts(self) -> Iterator[str]:
        if self.rollout.path is not None:
            yield "rollout.path is read only with `rollout.source: file`"
            return
        if not (self.rewards or self.rollout.has_turns or self.distillation.teacher):
            yield (
                "`rewards` must name at least one reward function"
                + ". For sft on your own examples, set `rollout: {source: file, path: ...}`"
                * (self.loss.policy == "sft")
            )
        if self.rollout.shuffle:
            yield "rollout.shuffle is for `rollout.source: file`; prompts have data.shuffle"
        if self.rollout.environment and self.rollout.agent:
            yield "rollout.environment and rollout.agent would both play the episodes: set one"

    def _online_conflicts(self) -> Iterator[str]:
        if self.data.path is None:
            yield "data.path must name the prompts to sample from"
        if self.rollout.max_staleness and self.rollout.source == "embedded":
            yield "rollout.max_staleness needs servers: the embedded engine cannot overlap"
        comparers = [
            hook.name for hook in self.rollout.filters if hook.name == "drop_zero_advantage"
        ]
        # Beside a teacher, a reward with a weight of 0 is only watched.
        is_rewarded = self.distillation.teacher and any(each.weight for each in self.rewards)
        if self.advantage.compares_within_group and (self.needs_rewards or is_rewarded):
            comparers.append(str(self.advantage.estimator))
        if self.rollout.group_size == 1 and comparers:
            yield f"{comparers[0]} compares a prompt's responses, and rollout.group_size is 1"
        if self.advantage.estimator == "given" and not self.rollout.has_own_filters:
            yield "`advantage.estimator: given` needs a rollout file, or a filter that sets them"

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
        # A teacher's server has the same limits on requests.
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
        if self.rollout.source != "file" and self.rollout.path is None:
            yield from self._online_conflicts()
        yield from self._objective_conflicts()
        train = self.train
        if train.minibatches > self.rollout.groups_per_step:
            yield (
                f"train.minibatches is {train.minibatches}, but an update takes whole groups "
                f"and rollout.groups_per_step is {self.rollout.groups_per_step}"
            )
        if train.max_minutes and not self.checkpoint.every:
            yield "train.max_minutes would lose the run's work, since checkpoint.every is 0"
