"""The parts that families put their layers together from: each one's sizes, weights and costs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_rl.config import ParallelConfig
from megatron_rl.model.weights import Run, Weight, linear
from megatron_rl.runtime.errors import UserError

# The others depend on the sequence's length, which a shared prefix does not have.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")


class Rope(NamedTuple):
    """The rotation of queries and keys, which may leave the end of each head out."""

    frequencies: tuple[float, ...]
    factor: float
    """By which the rotated parts are scaled."""
    context: int
    """The longest sample."""

    @classmethod
    def of(cls, config: Any, head_dim: int, layer_type: str | None = None) -> Self:
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        kind, context = parameters.get("rope_type"), config.max_position_embeddings
        if kind not in ROPE_TYPES:
            raise UserError(
                f"the model's config has rope_type: {kind}, which is not supported; "
                f"these are: {', '.join(ROPE_TYPES)}"
            )
        if kind == "yarn":  # Qwen's instructions for it leave max_position_embeddings as it was
            original = parameters["original_max_position_embeddings"]
            context = max(context, int(original * (parameters.get("factor") or 1)))
        if kind == "default":
            width = int(head_dim * (parameters.get("partial_rotary_factor") or 1))
            exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
            frequencies, factor = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        return cls(tuple(frequencies.tolist()), factor, context)

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


class Mixer(Protocol):
    """The part of a layer in which positions see one another."""

    def weights(self, hidden: int) -> Iterator[Weight]:
        """Under their names within the layer, with the norm before it."""

    def problems(self, layout: ParallelConfig) -> Iterator[str]:
        """Why the layout cannot split it."""

    def kept_numbers(self, layout: ParallelConfig) -> float:
        """What one rank keeps for backward, for each of its CP rank's positions."""

    def work(self) -> tuple[float, float]:
        """Multiply-adds beside those of its matrices: for each position, and for each key seen."""


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention, which Megatron's own layer computes."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    rope: Rope
    scale: float
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated: bool = False
    """`q_proj` also gives each head a sigmoid gate on its output."""
    sinks: bool = False
    """Each head has one more logit in its softmax's denominator."""

    @classmethod
    def of(cls, config: Any, layer_type: str | None = None, **others: Any) -> Self:
        """From the fields that all configs have. `layer_type` picks one of several RoPEs."""
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        usual = {
            "heads": heads,
            "kv_heads": config.num_key_value_heads,
            "head_dim": head_dim,
            "value_dim": head_dim,
            "rope": Rope.of(config, head_dim, layer_type),
            "scale": head_dim**-0.5,
        }
        return cls(**usual | others)

    @property
    def whole_scale(self) -> float:
        """YaRN scales queries and keys alike, which is the same as scaling their product."""
        return self.scale * self.rope.factor**2

    def weights(self, hidden: int) -> Iterator[Weight]:
        key, queries = "self_attention.linear_qkv", self.heads * self.head_dim
        yield Weight.of(f"{key}.layer_norm_weight", {"input_layernorm.weight": hidden})
        yield Weight(f"{key}.weight", tuple(self._qkv_rows("weight")), (hidden,))
        if self.qkv_bias:
            yield Weight(f"{key}.bias", tuple(self._qkv_rows("bias")))
        for name in "qk" if self.qk_norm else "":
            parts = {f"self_attn.{name}_norm.weight": self.head_dim}
            yield Weight.of(f"self_attention.{name}_layernorm.weight", parts)
        if self.sinks:
            parts = {"self_attn.sinks": self.heads}
            yield Weight.of("self_attention.core_attention.softmax_offset", parts)
        output = {"self_attn.o_proj": hidden}
        yield from linear("self_attention.linear_proj", output, queries, self.output_bias)

    def problems(self, layout: ParallelConfig) -> Iterator[str]:
        tensor, rows = layout.tensor, sum(run.rows for run in self._qkv_rows("weight"))
        if self.heads % tensor:
            yield f"tensor {tensor} does not divide the {self.heads} attention heads"
        elif (self.kv_heads % tensor and tensor % self.kv_heads) or rows % tensor:
            yield f"tensor {tensor} cannot share out the {self.kv_heads} KV heads evenly"

    def kept_numbers(self, layout: ParallelConfig) -> float:
        """Queries, outputs, and every CP rank's keys and values. Norms keep the projection too."""
        queries = self.heads * self.head_dim / layout.tensor
        keys = max(self.kv_heads / layout.tensor, 1) * self.head_dim
        projection = (queries * (1 + self.gated) + 2 * keys) * self.qk_norm
        outputs = queries * (1 + 2 * self.gated + self.sinks)
        return projection + queries + 2 * keys * layout.context + outputs

    def work(self) -> tuple[float, float]:
        return 0, self.heads * (self.head_dim + self.value_dim)

    def _qkv_rows(self, kind: str) -> Iterator[Run]:
        """For each KV head: its queries, their gates, its key and its value."""
        size, sharers = self.head_dim, self.heads // self.kv_heads
        queries, keys, values = (f"self_attn.{name}_proj.{kind}" for name in "qkv")
        for group in range(self.kv_heads):
            if self.gated:  # in `q_proj`, a head's gate follows its query
                heads = range(group * sharers, (group + 1) * sharers)
                yield from (Run(queries, (2 * h + g) * size, size) for g in (0, 1) for h in heads)
            else:
                yield Run(queries, group * sharers * size, sharers * size)
            yield from (Run(name, group * size, size) for name in (keys, values))


class Activation(NamedTuple):
    """function(gate) x (up + offset), with the gate capped at `limit`, and up at both ends."""

    function: Callable[[Tensor], Tensor] = F.silu
    limit: float | None = None
    offset: float = 0.0


SWIGLU = Activation()


@dataclass(frozen=True)
class Mlp:
    """A gated MLP."""

    width: int
    bias: bool = False
    activation: Activation = SWIGLU
    names: tuple[str, str, str] = GATE_UP_DOWN

    def weights(self, hidden: int) -> Iterator[Weight]:
        gate, up, down = self.names
        yield from linear("linear_fc1", {gate: self.width, up: self.width}, hidden, self.bias)
        yield from linear("linear_fc2", {down: hidden}, self.width, self.bias)

    def problems(self, layout: ParallelConfig) -> Iterator[str]:
        if self.width % layout.tensor:
            yield f"tensor {layout.tensor} does not divide the MLP's width, {self.width}"

    def kept_numbers(self, layout: ParallelConfig) -> float:
        """The activation's input and its output."""
        return 3 * self.width / layout.tensor


class SigmoidRouting(NamedTuple):
    """Experts are chosen by their sigmoids plus a fixed bias, within the best groups."""

    groups: int
    groups_per_token: int
    scale: float


@dataclass(frozen=True)
class Experts:
    """A router, its experts, and perhaps an MLP that every token passes through."""

    count: int
    per_token: int
    expert: Mlp
    renormalize: bool
    sigmoid: SigmoidRouting | None = None
    shared: Mlp | None = None
    shared_name: str = "shared_experts"
    shared_gate_name: str | None = None
    """Of the matrix whose sigmoid scales the shared MLP's output, if there is one."""
    router_name: str = "gate"

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield from linear("router", {self.router_name: self.count}, hidden, self.expert.bias)
        if self.sigmoid:
            parts = {f"{self.router_name}.e_score_correction_bias": self.count}
            yield replace(Weight.of("router.expert_bias", parts), is_fixed=True)
        for weight in self.shared.weights(hidden) if self.shared else ():
            yield weight.within("shared_experts", self.shared_name)
        if self.shared_gate_name:
            parts = {f"{self.shared_gate_name}.weight": 1}
            yield Weight.of("shared_experts.gate_weight", parts, hidden)
        own = [replace(weight, is_expert=True) for weight in self.expert.weights(hidden)]
        for number in range(self.count):
            for weight in own:
                yield weight.within("experts.experts", f"experts.{number}", (number, self.count))

    def problems(self, layout: ParallelConfig) -> Iterator[str]:
        for mlp in filter(None, (self.expert, self.shared)):
            yield from mlp.problems(layout)
        if layout.tensor > 1 and not layout.sequence:
            yield f"Megatron's MoE layer needs parallel.sequence with tensor {layout.tensor}"

    def stay_whole(self, expert_ranks: int, tensor_ranks: int) -> bool:
        """Return whether TP ranks can take whole experts, instead of a slice of each.

        Each token's rows then go to one rank and not to all of a TP group, which saves their
        all-gather, their reduce-scatter and the memory of the copies.
        """
        return self.count % (expert_ranks * tensor_ranks) == 0

    def kept_numbers(self, layout: ParallelConfig) -> float:
        shared = self.shared.kept_numbers(layout) if self.shared else 0
        return self.per_token * self.expert.kept_numbers(layout) + shared


def is_plain_swiglu(mlp: Mlp | Experts) -> TypeGuard[Mlp]:
    """Dense, with SwiGLU and no bias: the MLP whose activation LoRA can compute again."""
    return isinstance(mlp, Mlp) and mlp.activation == SWIGLU and not mlp.bias


@dataclass(frozen=True)
class Layer:
    """A mixer and an MLP, each with a norm before it and a residual around it."""

    mixer: Mixer
    mlp: Mlp | Experts
    mlp_norm_name: str = "post_attention_layernorm"
    output_norm_names: tuple[str, str] | None = None
    """Of the norms on the mixer's and the MLP's outputs, if it has them."""

    def weights(self, hidden: int, mlp_name: str) -> Iterator[Weight]:
        yield from self.mixer.weights(hidden)
        is_dense = isinstance(self.mlp, Mlp)
        key = "mlp.linear_fc1.layer_norm_weight" if is_dense else "pre_mlp_layernorm.weight"
        yield Weight.of(key, {f"{self.mlp_norm_name}.weight": hidden})
        for weight in self.mlp.weights(hidden):
            yield weight.within("mlp", mlp_name)
        keys = "self_attn_bda.weight", "mlp_bda.weight"
        for key, name in zip(keys, self.output_norm_names or (), strict=False):
            yield Weight.of(key, {f"{name}.weight": hidden})
