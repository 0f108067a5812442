"""The Qwen3.5 families, dense and MoE, which mix gated DeltaNet layers with attention layers.

DeltaNet is implemented here because Megatron's needs Transformer Engine, and cannot run on a prefix
tree.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.config import ParallelConfig
from megatron_rl.model.families.common import PROJECTIONS, Family
from megatron_rl.model.ops.delta_inputs import Widths, activate, split_and_convolve
from megatron_rl.model.ops.delta_rule import delta_rule
from megatron_rl.model.ops.recurrence import CHUNK, DELTA_RULE, along_tree
from megatron_rl.model.ops.rms_norm import rms_norm
from megatron_rl.model.protocols import CarriedTensors, MixerKit, RecurrentStep, TreeBatch
from megatron_rl.model.shapes import Attention, Experts, Layer, Mixer, Mlp
from megatron_rl.model.storage import Storage
from megatron_rl.model.vision.towers import QwenTower
from megatron_rl.model.weights import RowRange, Weight, linear
from megatron_rl.runtime.fusion import fused


@dataclass(frozen=True)
class DeltaNet:
    """The shape of a gated DeltaNet mixer, a form of linear attention.

    A short causal convolution is followed by a recurrent state of fixed size, which each position
    updates by the gated delta rule and then reads.
    """

    norm_key: ClassVar[str] = "input_layernorm.weight"
    recurrence: ClassVar[str] = DELTA_RULE

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """`taps` is the convolution's kernel size: it reads a position and `taps - 1` ancestors."""
    output_gate: Callable[[Tensor], Tensor] = F.silu
    """`output_gate` is the activation of the gate that multiplies the normalised output."""

    @classmethod
    def of(cls, config: Any) -> Self:
        """Read the mixer's shape from a config that has Qwen3.5's fields."""
        return cls(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        )

    @property
    def qkv(self) -> tuple[int, int, int]:
        """Return the widths of one key head's query, its key, and all values that belong to it."""
        return self.key_dim, self.key_dim, self.value_dim * self.value_heads // self.key_heads

    def weights(self, hidden: int) -> Iterator[Weight]:
        """Yield the weights of the mixer, named relative to the layer.

        Rows are grouped by key head, so that tensor and context parallelism can cut between key
        heads.
        """
        heads = self.value_heads
        values = self.value_heads * self.value_dim
        widths = {"z": values, "b": heads, "a": heads}
        gates = [RowRange(f"in_proj_{name}.weight", 0, rows) for name, rows in widths.items()]
        by_key_head = [
            Weight("linear_in.weight", (*self._qkv_rows("in_proj_qkv.weight"), *gates), (hidden,)),
            Weight("convolution", tuple(self._qkv_rows("conv1d.weight")), (1, self.taps)),
        ]
        weights = [weight.interleaved(self.key_heads) for weight in by_key_head]
        weights += [Weight.of(name, {name: heads}) for name in ("A_log", "dt_bias")]
        weights += [Weight.of("norm_weight", {"norm.weight": self.value_dim})]
        weights += linear("linear_proj", {"out_proj": hidden}, values)
        yield from (weight.nested_in("self_attention", "linear_attn") for weight in weights)

    def layout_problems(self, layout: ParallelConfig) -> Iterator[str]:
        """Yield a message if tensor and context parallelism together cannot split the key heads."""
        if self.key_heads % (layout.tensor * layout.context):
            yield (
                f"tensor {layout.tensor} x context {layout.context} does not divide the "
                f"{self.key_heads} key heads of DeltaNet, which both of them split"
            )

    def activation_elements_per_token(self, layout: ParallelConfig) -> float:
        """Return how many elements per token one rank saves for backward, with FLA's kernel."""
        qkv = self.key_heads * sum(self.qkv)
        values = self.value_heads * self.value_dim
        return (2 * qkv + 3 * values + self.value_heads * CHUNK) / layout.tensor

    def multiply_adds(self) -> tuple[float, float]:
        """Return the delta rule's multiply-adds for each position, and 0 for each earlier key.

        Each position reads the state with its key, writes to it, and reads it with its query.
        """
        return 3 * self.value_heads * self.key_dim * self.value_dim, 0

    def build(self, kit: MixerKit) -> torch.nn.Module:
        """Return the torch module that computes this mixer on this rank during training."""
        return _DeltaNet(self, kit)

    def state_shapes(self) -> list[tuple[int, ...]]:
        """Return the shapes that sampling caches per sequence: the last inputs, and the state."""
        inputs = self.taps - 1, self.key_heads * sum(self.qkv)
        return [inputs, (self.value_heads, self.key_dim, self.value_dim)]

    @staticmethod
    def hf_module(layer: Any) -> Any:
        """Return the DeltaNet module within a decoder layer of the Transformers model."""
        return layer.linear_attn

    def decode(self, module: Any, step: RecurrentStep, hidden: Tensor, *_: Any) -> Tensor:
        """Compute the mixer during sampling, with the parameters of Transformers' module."""
        sums = step.convolve(module.in_proj_qkv(hidden), module.conv1d.weight[:, 0])
        parts = sums.split([self.key_heads * width for width in self.qkv], dim=-1)
        query, key, value = activate(*(part.unflatten(1, (self.key_heads, -1)) for part in parts))
        state_gates = torch.cat([module.in_proj_b(hidden), module.in_proj_a(hidden)], dim=-1)
        gates = _gates(state_gates[:, None], module.A_log, module.dt_bias)
        value = value.reshape(len(hidden), -1, self.value_dim)
        output = step.run(delta_rule, query, key, value, *gates)
        gate = module.in_proj_z(hidden).view(-1, self.value_dim)
        return module.out_proj(module.norm(output.reshape_as(gate), gate).view(len(hidden), -1))

    def _qkv_rows(self, name: str) -> Iterator[RowRange]:
        first = 0
        for width in self.qkv:
            yield RowRange(name, first, self.key_heads * width)
            first += self.key_heads * width


class _DeltaNet(torch.nn.Module):
    """The gated DeltaNet on one rank, for training on a prefix tree."""

    def __init__(self, shape: DeltaNet, kit: MixerKit) -> None:
        super().__init__()
        self._shape = shape
        self._kit = kit
        group_size = shape.value_heads // shape.key_heads
        self._widths = Widths(*shape.qkv, group_size * shape.value_dim, 2 * group_size)
        self.linear_in = kit.column_parallel_linear(kit.hidden, shape.key_heads * sum(self._widths))
        self.convolution = kit.head_parallel_parameter(
            shape.key_heads * sum(shape.qkv), 1, shape.taps
        )
        self.A_log = kit.head_parallel_parameter(shape.value_heads)
        self.dt_bias = kit.head_parallel_parameter(shape.value_heads)
        self.norm_weight = kit.head_shared_parameter(shape.value_dim)
        self.linear_proj = kit.row_parallel_linear(shape.value_heads * shape.value_dim, bias=False)

    def forward(
        self, hidden: Tensor, batch: TreeBatch, _carried: CarriedTensors
    ) -> tuple[Tensor, Tensor | None]:
        """Mix [sequence shard, 1, hidden], and return an output of that shape and no bias."""
        kit = self._kit
        projected, _ = self.linear_in(hidden)
        # A state runs along a whole path, so CP ranks trade their positions for heads:
        # [this CP rank's positions, key heads, width] to [the tree, key heads / CP, width].
        projected = kit.positions_to_heads(projected.view(len(projected), -1, sum(self._widths)))
        output = kit.heads_to_positions(kit.recomputable(self._mix, batch, projected))
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def _mix(self, batch: TreeBatch, projected: Tensor) -> Tensor:
        kit = self._kit
        taps = kit.context_rank_heads(self.convolution)
        history = batch.trunk_slot(self, "inputs")
        parts = split_and_convolve(projected, taps, batch.segments, self._widths, history)
        query, key, value, gate, state_gates = parts
        value = value.reshape(len(value), -1, self._shape.value_dim)
        gates = _gates(
            state_gates, kit.context_rank_heads(self.A_log), kit.context_rank_heads(self.dt_bias)
        )
        states = batch.trunk_slot(self, "states")
        output = along_tree(delta_rule, (query, key, value, *gates), batch.segments, states)
        return _gated_norm(
            output, gate, self.norm_weight, kit.norm_epsilon, self._shape.output_gate
        )


@fused(token_arguments=2)
def _gated_norm(
    output: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: Callable[[Tensor], Tensor]
) -> Tensor:
    """Normalise `output`, [positions, value heads, width], and multiply it by the activated gate.

    `gate` has as many elements as `output`, but is grouped by key head.
    """
    return rms_norm(output, weight, eps, False) * activation(gate).reshape(output.shape)


@fused(token_arguments=1, is_narrow=True)
def _gates(state_gates: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, ...]:
    """Return the log decay of the state, and the strength with which each position writes.

    `state_gates` is [positions, key heads, strengths and then decays]. Both results are [positions,
    value heads] in float32, and are stacked so that one kernel writes them.
    """
    strength, decay = (part.flatten(1).float() for part in state_gates.chunk(2, dim=-1))
    log_decay = -a_log.float().exp() * F.softplus(decay + dt_bias)
    return torch.stack([log_decay, strength.sigmoid()]).unbind()


def gated_attention(config: Any) -> Attention:
    """Read the shape of Qwen3.5's attention, whose heads have output gates."""
    bias = config.attention_bias
    attention = Attention.of(config, qkv_bias=bias, output_bias=bias, qk_norm=True, gated=True)
    return replace(attention, rope=attention.rope.on_grids(config, (11, 11, 10)))


def experts_with_gated_shared(config: Any, renormalize: bool) -> Experts:
    """Read the shape of Qwen3.5's experts, whose shared expert has a gate."""
    return Experts(
        config.num_experts,
        config.num_experts_per_tok,
        Mlp(config.moe_intermediate_size),
        renormalize,
        shared=Mlp(config.shared_expert_intermediate_size),
        shared_name="shared_expert",
        shared_gate_name="shared_expert_gate",
    )


def _mixer(config: Any, number: int) -> Mixer:
    is_attention = config.layer_types[number] == "full_attention"
    return gated_attention(config) if is_attention else DeltaNet.of(config)


def _dense_layer(config: Any, number: int) -> Layer:
    return Layer(_mixer(config, number), Mlp(config.intermediate_size))


def _moe_layer(config: Any, number: int) -> Layer:
    return Layer(_mixer(config, number), experts_with_gated_shared(config, renormalize=True))


def _storage(config: Any) -> Storage:
    text_only = Storage(untrained=r"(model\.)?visual\.|mtp\.", stacks_experts=True)
    if config.model_type.endswith("_text"):
        return text_only
    # AutoModelForCausalLM loads such a folder without its vision tower.
    prefix = "model.language_model."
    return replace(text_only, prefix=prefix, live_prefixes=(prefix, "model."))


QWEN3_5 = Family(
    "Qwen3.5",
    ("qwen3_5", "qwen3_5_text"),
    _dense_layer,
    _storage,
    required={
        "attn_output_gate": True,
        "mlp_only_layers": [],
        "partial_rotary_factor": ...,
        **dict.fromkeys(("full_attention_interval", "mamba_ssm_dtype"), ...),
        **dict.fromkeys(("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"), ...),
    },
    layer_types=("full_attention", "linear_attention"),
    centred_norms=True,
    fp8_matrices=rf"{PROJECTIONS}|\.linear_attn\.(in_proj_qkv|in_proj_z|out_proj)\.weight$",
    tower=QwenTower,
)
_MOE_TYPES = ("qwen3_5_moe", "qwen3_5_moe_text")
FAMILIES = [
    QWEN3_5,
    replace(QWEN3_5, title="Qwen3.5 MoE", model_types=_MOE_TYPES, layer=_moe_layer),
]
