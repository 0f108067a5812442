"""The top-level keys and sections of a config, and the facts that follow from several of them."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    ValidationInfo,
    field_validator,
)

from megatron_rl.config.corrections import (
    OffPolicyCorrection,
    with_default_correction,
)
from megatron_rl.config.hooks import Hook, Reward
from megatron_rl.config.objective import (
    AdvantageConfig,
    DistillationConfig,
    LossConfig,
)
from megatron_rl.config.prompts import DataConfig, EvalConfig
from megatron_rl.config.rollouts import RolloutConfig, ServerConfig
from megatron_rl.config.section import Section
from megatron_rl.config.tasks import ONLY_TASK, Tasks
from megatron_rl.config.training import (
    CheckpointConfig,
    CriticConfig,
    ModelConfig,
    OptimizerConfig,
    ParallelConfig,
    ReportConfig,
    TrainConfig,
)


class TopLevel(Section):
    """The settings of a `Config`, without its checks for settings that conflict."""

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
    applies, with `data.eval_path` for SFT and DPO.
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
    name](grading.md) such as `math`, a [`judge` or `reward_model`](judges.md), a `module:function`
    or a `file.py:function`. Write `{name: {option: value}}` to pass options. The option `weight`
    multiplies its score, and is 1 by default. A function is normally called once with all the
    responses of a step. With the option `per_group: true`, each group is instead scored as soon as
    its episodes end, in a pool of processes. All other options are passed to the function.
    """
    tasks: Tasks = Field(default_factory=dict)
    """`tasks` names several data sets to [train on as a mix](tasks.md), each with its own weight,
    rewards and kind of episode. What a task leaves out comes from the top level. Without any, the
    top level is the only task.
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
    def task_configs(self) -> dict[str, Self]:
        """Return, for each task's name, the config that a run of that task alone would have."""
        sections = self.data, self.rewards, self.rollout
        configs = {
            name: self.model_copy(update=task.overrides(*sections) | {"tasks": {}})
            for name, task in self.tasks.items()
        }
        return configs or {ONLY_TASK: self}

    @property
    def task_weights(self) -> dict[str, float]:
        """Return the weight of each task that is trained on, by the task's name."""
        if not self.tasks:
            return {ONLY_TASK: 1.0}
        return {name: task.weight for name, task in self.tasks.items() if task.weight}

    @property
    def judge_key_variables(self) -> set[str]:
        """Return the environment variables from which any task's judges read their API keys."""
        judges = [reward.judge for task in self.task_configs.values() for reward in task.rewards]
        return {judge.api_key_env for judge in judges if judge and judge.api_key_env}

    @property
    def has_turns(self) -> bool:
        """Return whether the episodes of any task can have several turns."""
        return any(task.rollout.has_turns for task in self.task_configs.values())

    @property
    def may_train_on_turns(self) -> bool:
        """Return whether a sample may be a later turn of an episode, as any in a file may be."""
        return self.has_turns or self.rollout.source == "file"

    @property
    def longest_response(self) -> int:
        """Return the highest `rollout.max_new_tokens` of any task."""
        return max(task.rollout.max_new_tokens for task in self.task_configs.values())

    @property
    def has_held_out_data(self) -> bool:
        """Return whether any task has prompts, examples or pairs to evaluate on."""
        return any(task.data.eval_sets for task in self.task_configs.values())

    @property
    def evaluates_by_loss(self) -> bool:
        """Return whether an evaluation measures the loss on given rows, and samples nothing.

        That holds for SFT and DPO, unless the config has a way to reward sampled responses.
        """
        has_rewards = bool(self.rewards or self.rollout.may_reward or self.tasks)
        return self.loss.is_supervised and not has_rewards

    @property
    def has_held_out_loss(self) -> bool:
        """Return whether `data.eval_path` names examples or pairs on which to measure the loss."""
        return self.has_held_out_data and self.evaluates_by_loss

    @property
    def expects_images(self) -> bool:
        """Return whether a setting shows that the run has images. Its data may have some anyway."""
        return self.model.vision == "trained" or bool(self.data.image_processor)

    @property
    def has_critic(self) -> bool:
        """Return whether the run trains a value model beside the policy."""
        return self.advantage.estimator == "gae"

    @property
    def ignores_rewards(self) -> bool:
        """Return whether the loss makes no use of rewards: SFT, DPO or given advantages."""
        return self.loss.is_supervised or self.advantage.estimator == "given"

    @property
    def needs_rewards(self) -> bool:
        """Return whether samples must have rewards. With a teacher, they are optional."""
        return not (self.ignores_rewards or self.distillation.teacher)

    @property
    def learns_from_advantages_alone(self) -> bool:
        """Return whether the policy term is 0 for every token to which the estimator gives 0.

        That does not hold for SFT or DPO, for a user's loss, or with a teacher, who adds to the
        advantages.
        """
        return not (self.loss.is_supervised or self.loss.user_function or self.distillation.teacher)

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
    def _correct_off_policy_rollouts(
        cls, correction: OffPolicyCorrection, info: ValidationInfo
    ) -> OffPolicyCorrection:
        if not {"rollout", "server", "loss"} <= info.data.keys():
            return correction  # One of them is invalid, and pydantic says so.
        return with_default_correction(
            correction, info.data["rollout"], info.data["server"], info.data["loss"]
        )
