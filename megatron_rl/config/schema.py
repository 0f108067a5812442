"""Every key of a run's config, and the combinations that are refused."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_serializer,
    model_validator,
)

from megatron_rl.config.objective import AdvantageConfig, LossConfig, OffPolicyCorrection
from megatron_rl.config.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class Hook(Section):
    """A function by name: `name`, or `{name: {option: value}}`."""

    name: str
    options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_yaml(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"name": value}
        if not isinstance(value, dict) or not (len(value) == 1 or "name" in value):
            raise ValueError("write `name`, or `{name: {option: value}}`")
        if "name" in value:
            return value
        ((name, options),) = value.items()
        return {"name": name, **cls._fields_from(options or {})}

    @classmethod
    def _fields_from(cls, options: Any) -> dict[str, Any]:
        return {"options": options}

    @model_serializer
    def _to_yaml(self) -> Any:
        options = {**self.options, **{key: getattr(self, key) for key in self._own_keys()}}
        return {self.name: options} if options else self.name

    def _own_keys(self) -> list[str]:
        return []


class Reward(Hook):
    """A hook whose option `weight` scales its score."""

    weight: float = 1.0

    @classmethod
    def _fields_from(cls, options: Any) -> dict[str, Any]:
        if not isinstance(options, dict):
            raise ValueError("write a reward's weight as `{name: {weight: 0.5}}`")
        others = {key: value for key, value in options.items() if key != "weight"}
        return {"weight": options.get("weight", 1.0), "options": others}

    def _own_keys(self) -> list[str]:
        return self.changed("weight")


class ModelConfig(Section):
    path: str
    """A Hugging Face name or folder, or a folder written by `convert --to megatron`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU and float32 on a CPU. Master weights are always float32."""


class ParallelConfig(Section):
    """The data-parallel size is what remains of the world size."""

    tensor: PositiveInt = 1
    """Ranks that split each layer's weights."""
    sequence: bool = True
    """Also split the activations between layers. Takes effect when `tensor` is above 1."""
    pipeline: PositiveInt = 1
    """Ranks that split the layers. It need not divide their number."""
    virtual_pipeline: PositiveInt = 1
    """Stages on each pipeline rank."""
    context: PositiveInt = 1
    """Ranks that split each micro-batch's tokens."""
    expert: PositiveInt = 1
    """Ranks that split the experts, taken from the data- and context-parallel ones."""
    distributed_optimizer: bool = True
    """Split master weights and Adam's state over the data-parallel ranks."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Recompute attention (`selective`) or whole layers (`full`) in backward."""

    @property
    def sequence_parallel(self) -> bool:
        return self.sequence and self.tensor > 1

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.pipeline * self.context

    @model_validator(mode="after")
    def _virtual_stages_need_a_pipeline(self) -> Self:
        if self.virtual_pipeline > 1 and self.pipeline == 1:
            raise ValueError("virtual_pipeline interleaves pipeline ranks, and pipeline is 1")
        return self


class DataConfig(Section):
    """Prompts, for every rollout source but `file`."""

    path: str | None = None
    """JSONL, JSON, Parquet, CSV, a `save_to_disk` folder or a Hugging Face dataset."""
    eval_path: str | None = None
    """Held-out prompts, in the same forms."""
    prompt_key: str = "prompt"
    """The column with a string or chat messages. The others reach the reward functions."""
    shuffle: bool = True
    """Take the prompts in a new random order on each pass."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are left out. At most, and by default, the context less max_new_tokens."""


def _refuse_greedy(temperature: float) -> float:
    if temperature <= 0:
        raise ValueError("must be above 0, since greedy decoding has no probabilities to train on")
    return temperature


class RolloutConfig(Section):
    source: Literal["embedded", "file"] = "embedded"
    """Sample on the loader rank, or read finished rollouts."""
    path: str | None = None
    """`file`: a rollout file, folder or glob, read in order."""
    groups_per_step: PositiveInt = 8
    """Prompts a step, counted before filters."""
    group_size: PositiveInt = 8
    """Responses sampled for each prompt."""
    max_new_tokens: PositiveInt = 256
    """The longest response."""
    temperature: Annotated[float, AfterValidator(_refuse_greedy)] = 1.0
    """Divides the logits, in sampling and in training alike."""
    filters: list[Hook] = Field(default_factory=list)
    """Built-in names, `module:function` or `file.py:function`, run in order."""
    refill_rounds: NonNegativeInt = 0
    """How many times a step may replace dropped groups with new ones."""
    max_empty_steps: PositiveInt = 10
    """This many steps in a row with nothing to train on fail the run."""
    save: bool = False
    """Write each step's rollouts, before filters, to `rollouts/`."""


class EvalConfig(Section):
    every: NonNegativeInt = 0
    """Steps between evaluations. 0: only before the first step and after the last."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""


class OptimizerConfig(Section):
    """AdamW. Norms and biases are not decayed."""

    lr: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decay of Adam's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    clip_grad: NonNegativeFloat = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up. `linear` and `cosine` reach 0 at the end of the run."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises linearly."""


class CriticConfig(Section):
    """The value model of `advantage.estimator: gae`. It starts from `model.path`."""

    optimizer: OptimizerConfig = OptimizerConfig()
    """Its own optimizer, with the same keys as the policy's."""
    value_clip: PositiveFloat | None = 0.2
    """How far a value may move within a step before its loss is clipped."""
    warmup_steps: NonNegativeInt = 0
    """Steps at the start in which only the critic learns."""


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """null: one pass over the data. More steps than that start another pass."""
    minibatches: PositiveInt = 1
    """Updates a step."""
    micro_batch_tokens: PositiveInt = 4096
    """The token budget of a micro-batch. A longer sample gets one to itself."""
    share_prefixes: bool = True
    """Compute each distinct prefix once."""
    max_minutes: PositiveFloat | None = None
    """Save and stop when another step would run past this much time since the start."""


class CheckpointConfig(Section):
    every: NonNegativeInt = 50
    """Steps between checkpoints. The last step and a stop also write one. 0 writes none."""
    keep: PositiveInt = 2
    """How many of the newest to keep."""


class Config(Section):
    output_dir: Annotated[Path, AfterValidator(Path.expanduser)]
    """The run's folder. If it holds a checkpoint, the run resumes."""
    seed: NonNegativeInt = 0
    """Decides the order of the prompts and what is sampled."""
    model: ModelConfig
    parallel: ParallelConfig = ParallelConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    rewards: list[Reward] = Field(default_factory=list)
    """Built-in names, `module:function` or `file.py:function`, with optional weights."""
    eval: EvalConfig = EvalConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    loss: LossConfig = LossConfig()
    off_policy_correction: OffPolicyCorrection = OffPolicyCorrection()
    optimizer: OptimizerConfig = OptimizerConfig()
    critic: CriticConfig = CriticConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    @property
    def has_critic(self) -> bool:
        return self.advantage.estimator == "gae"

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        from_file = self.rollout.source == "file"
        of_source = self._file_conflicts() if from_file else self._engine_conflicts()
        if conflicts := [*of_source, *self._training_conflicts()]:
            raise ValueError("; ".join(conflicts))
        return self

    def _file_conflicts(self) -> Iterator[str]:
        if self.rollout.path is None:
            yield "`rollout.source: file` needs rollout.path"
        if self.rewards:
            yield "a rollout file carries its own rewards, so `rewards` would never run"
        if given := self.data.changed("path", "eval_path"):
            yield f"`rollout.source: file` samples nothing, so data.{given[0]} would not be read"

    def _engine_conflicts(self) -> Iterator[str]:
        if self.rollout.path is not None:
            yield "rollout.path is read only with `rollout.source: file`"
            return
        if self.data.path is None:
            yield "data.path must name the prompts to sample from"
        if not self.rewards:
            yield "`rewards` must name at least one reward function"
        comparers = [
            hook.name for hook in self.rollout.filters if hook.name == "drop_zero_advantage"
        ]
        if self.advantage.compares_within_group:
            comparers.append(self.advantage.estimator)
        if self.rollout.group_size == 1 and comparers:
            yield f"{comparers[0]} compares a prompt's responses, and rollout.group_size is 1"

    def _training_conflicts(self) -> Iterator[str]:
        train = self.train
        if train.minibatches > self.rollout.groups_per_step:
            yield (
                f"train.minibatches is {train.minibatches}, but an update takes whole groups "
                f"and rollout.groups_per_step is {self.rollout.groups_per_step}"
            )
        if self.critic != CriticConfig() and not self.has_critic:
            yield "`critic` is used only with `advantage.estimator: gae`"
        if self.eval.every and self.data.eval_path is None:
            yield "eval.every needs data.eval_path"
        if train.max_minutes and not self.checkpoint.every:
            yield "train.max_minutes would lose the run's work, since checkpoint.every is 0"
