"""The settings of the model, its layout, its optimizer and its checkpoints."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from megatron_rl.config.section import Seconds, Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class LoraConfig(Section):
    """Train an adapter, and leave the model frozen. `lora: {}` takes the defaults."""

    rank: PositiveInt = 16
    """Of each matrix's update, `(alpha / rank) B A`."""
    alpha: PositiveFloat = 32
    """Scales that update."""
    targets: str | Annotated[list[str], Field(min_length=1)] = "all-linear"
    """As in PEFT: the ends of modules' names, or a pattern. `all-linear` leaves routers out."""
    path: str | None = None
    """A PEFT adapter to start from, which sets the others."""

    @field_validator("targets")
    @classmethod
    def _a_string_is_a_pattern(cls, targets: str | list[str]) -> str | list[str]:
        try:
            re.compile(targets if isinstance(targets, str) else "")
        except re.error as error:
            raise ValueError(f"a string is a regular expression, and this has {error}") from error
        return targets

    @model_validator(mode="after")
    def _an_adapter_has_its_own_shape(self) -> Self:
        if self.path and (given := self.changed("rank", "alpha", "targets")):
            raise ValueError(f"the adapter in `path` sets `{given[0]}`: leave that out")
        return self


class ModelConfig(Section):
    """The policy's starting weights, and which of them are trained."""

    path: str
    """A Hugging Face name or folder, or a folder written by `convert --to megatron`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU and float32 on a CPU. Master weights are always float32."""
    kernels: Literal["auto", "transformer_engine", "torch"] = "auto"
    """Whose layers and Adam to use. `auto` takes Transformer Engine's where they can be used."""
    lora: LoraConfig | None = None
    """null trains all the weights, and `{}` trains an adapter with the defaults below."""
    megatron: dict[str, Any] = Field(default_factory=dict)
    """Further fields of Megatron's `TransformerConfig`, of those that cannot change the result."""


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
    """After the warm-up. `linear` and `cosine` reach `min_lr` at the end of the run."""
    min_lr: NonNegativeFloat = 0.0
    """Where the schedule ends."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises linearly."""
    offload: bool = False
    """Keep Adam's state and the master weights in the host's memory between updates."""

    @model_validator(mode="after")
    def _the_rate_falls_to_its_floor(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr, {self.min_lr:g}, is above lr, {self.lr:g}")
        if self.min_lr and self.schedule == "constant":
            raise ValueError("min_lr ends a `linear` or `cosine` schedule, and this is `constant`")
        return self


class CriticConfig(Section):
    """The value model of `advantage.estimator: gae`. It starts from `model.path`."""

    optimizer: OptimizerConfig = OptimizerConfig()
    """Its own optimizer, with the same keys as the policy's."""
    value_clip: PositiveFloat | None = 0.2
    """How far a value may move within a step before its loss is clipped."""
    warmup_steps: NonNegativeInt = 0
    """Steps at the start in which only the critic learns."""


class TrainConfig(Section):
    """How long the run lasts, and how a step is cut into updates and micro-batches."""

    steps: PositiveInt | None = None
    """null: one pass over the data. More steps than that start another pass."""
    minibatches: PositiveInt = 1
    """Updates a step."""
    micro_batch_tokens: PositiveInt = 4096
    """The token budget of a micro-batch. It may grow to the length of its longest sample."""
    share_prefixes: bool = True
    """Compute each distinct prefix once."""
    preflight: Literal["auto"] | bool = "auto"
    """Check a small model's gradient [first](preflight.md). `auto` is true only on a GPU."""
    max_minutes: PositiveFloat | None = None
    """Save and stop when another step would run past this much time since the start."""
    stall_timeout: Seconds = 600.0
    """Seconds that a rank or the loader may give no sign of life, or a step may stand still."""
    profile_steps: list[PositiveInt] = Field(default_factory=list)
    """Steps of which each rank writes a torch profiler trace, in `profiles/`."""


class CheckpointConfig(Section):
    """What is saved during the run: checkpoints to resume from, and models to use."""

    every: NonNegativeInt = 50
    """Steps between checkpoints. The last step and a stop also write one. 0 writes none."""
    every_minutes: PositiveFloat | None = 30.0
    """Also write a checkpoint between two steps if, after one more step, this many minutes would
    have passed since the last one. null turns this off, and so does `checkpoint.every: 0`."""
    keep: PositiveInt = 2
    """How many of the newest to keep."""
    hf_every: NonNegativeInt = 0
    """Steps between exports to `hf_steps/step_N/`, which are never pruned. 0 writes none."""


class ReportConfig(Section):
    """What is kept in `traces/` for `megatron-rl report`."""

    every: NonNegativeInt = 10
    """Steps between traces. The first and the last step also get one. 0 keeps none."""
    groups: PositiveInt = 2
    """Groups in a trace."""
