"""The Nemotron-H family, in which each layer is only Mamba-2, attention, an MLP or experts.

Mamba-2 is implemented here because Megatron's needs the `mamba-ssm` package, and cannot run on a
prefix tree.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.config import ParallelConfig
from megatron_rl.model.families.common import Family
from megatron_rl.model.ops.convolution import convolve_tree
from megatron_rl.model.ops.recurrence import STATE_SPACE_SCAN, along_tree
from megatron_rl.model.ops.state_space import state_space_scan
from megatron_rl.model.protocols import CarriedTensors, MixerKit, RecurrentStep, TreeBatch
from megatron_rl.model.shapes import (
    Activation,
    Attention,
    Experts,
    Layer,
    Mlp,
    Rope,
    SigmoidRouting,
)
from megatron_rl.model.storage import Storage
from megatron_rl.model.weights import HF_EMBEDDING, RowRange, Weight, linear
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.fusion import fused

_UP_DOWN = "up_proj", "down_proj"
_PER_HEAD = "dt_bias", "A_log", "D"


@dataclass(frozen=True)
class Mamba:
    """The shape of a Mamba-2 mixer: a short causal convolution, and a state that decays.

    The heads form groups. A group shares its keys and queries, which Mamba calls B and C, and its
    outputs share one norm.
    """

    norm_key: ClassVar[str] = "input_layernorm.weight"
    recurrence: ClassVar[str] = STATE_SPACE_SCAN

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    taps: int
    """`taps` is the convolution's kernel size: it reads a position and `taps - 1` ancestors."""
    bias: bool
    convolution_bias: bool
    step_limits: tuple[float, float]
    """Each time step is clamped to `step_limits`."""

    @property
    def convolved_widths(self) -> tuple[int, int, int]:
        """Return the widths of one group's values, its key and its query."""
        return self.heads // self.groups * self.head_dim, self.state_dim, self.state_dim

    @property
    def projected_widths(self) -> tuple[int, ...]:
        """Return the widths of one group's output gates, its convolved parts and its time steps."""
        return self.convolved_widths[0], *self.convolved_widths, self.heads // self.groups

    def weights(self, hidden: int) -> Iterator[Weight]:
        """Yield the weights of the mixer, named relative to the layer.

        Rows are ordered by group, so that tensor and context parallelism can cut between groups.
        """
        projected = self.projected_widths
        convolved = self.convolved_widths
        weights = [self._by_group("linear_in.weight", "in_proj.weight", projected, hidden)]
        if self.bias:
            weights += [self._by_group("linear_in.bias", "in_proj.bias", projected)]
        weights += [self._by_group("convolution", "conv1d.weight", convolved, 1, self.taps)]
        if self.convolution_bias:
            weights += [self._by_group("convolution_bias", "conv1d.bias", convolved)]
        weights += [Weight.of(name, {name: self.heads}) for name in _PER_HEAD]
        values = self.heads * self.head_dim
        weights += [Weight.of("norm_weight", {"norm.weight": values})]
        weights += linear("linear_proj", {"out_proj": hidden}, values, self.bias)
        yield from (weight.nested_in("self_attention", "mixer") for weight in weights)

    def layout_problems(self, layout: ParallelConfig) -> Iterator[str]:
        """Yield a message if tensor and context parallelism together cannot split the groups."""
        if self.groups % (layout.tensor * layout.context):
            yield (
                f"tensor {layout.tensor} x context {layout.context} does not divide the "
                f"{self.groups} groups of Mamba-2, which both of them split"
            )

    def activation_elements_per_token(self, layout: ParallelConfig) -> float:
        """Return how many elements per token one rank saves for backward, with FLA's kernel."""
        widths = self.groups * (sum(self.projected_widths) + 2 * sum(self.convolved_widths))
        return (widths + self.heads * (2 * self.state_dim + 4 * self.head_dim)) / layout.tensor

    def multiply_adds(self) -> tuple[float, float]:
        """Return the multiply-adds that write and read the state, and 0 for each earlier key."""
        return 2 * self.heads * self.head_dim * self.state_dim, 0

    def build(self, kit: MixerKit) -> torch.nn.Module:
        """Return the torch module that computes this mixer on this rank during training."""
        return _Mamba(self, kit)

    def state_shapes(self) -> list[tuple[int, ...]]:
        """Return the shapes that sampling caches per sequence: the last inputs, and the state."""
        inputs = self.taps - 1, self.groups * sum(self.convolved_widths)
        return [inputs, (self.heads, self.state_dim, self.head_dim)]

    @staticmethod
    def hf_module(layer: Any) -> Any:
        """Return the Mamba-2 module within a layer of the Transformers model."""
        return layer.mixer

    def decode(self, module: Any, step: RecurrentStep, hidden: Tensor, *_: Any) -> Tensor:
        """Compute the mixer during sampling, with the parameters of Transformers' module."""
        widths = [self.groups * width for width in self.convolved_widths]
        gate, inputs, steps = module.in_proj(hidden).split([widths[0], sum(widths), self.heads], 1)
        sums = step.convolve(inputs, module.conv1d.weight[:, 0])
        parts = (gate, *_activated(sums, module.conv1d.bias).split(widths, dim=1), steps)
        output = self.mix(
            [part.unflatten(1, (self.groups, -1)) for part in parts],
            [*(getattr(module, name) for name in _PER_HEAD), module.norm.weight],
            module.norm.variance_epsilon,
            functools.partial(step.run, state_space_scan),
        )
        return module.out_proj(output.flatten(1))

    def mix(
        self, parts: list[Tensor], parameters: list[Tensor], eps: float, scan: Callable[..., Tensor]
    ) -> Tensor:
        """Compute the mixer from the convolution's output up to the output projection.

        Args:
            parts: [tokens, groups, width] for each of `projected_widths`, after the convolution.
            parameters: `dt_bias`, `A_log` and `D` of those groups' heads, and their norm's weight.
            eps: The norm's epsilon.
            scan: Runs `state_space_scan` on queries, keys, values and log decays.

        Returns:
            [tokens, groups, heads per group x head width].
        """
        gate, value, key, query, steps = parts
        step_bias, a_log, skip, norm_weight = parameters
        scaled, log_decay = _discretised(value, steps, step_bias, a_log, self.step_limits)
        output = scan(query, key, scaled, log_decay)
        return _gated_norm(output, value, gate, skip, norm_weight, eps)

    def _by_group(self, key: str, name: str, widths: tuple[int, ...], *columns: int) -> Weight:
        ranges = []
        first = 0
        for width in widths:
            ranges.append(RowRange(name, first, self.groups * width))
            first += self.groups * width
        return Weight(key, tuple(ranges), columns).interleaved(self.groups)


class _Mamba(torch.nn.Module):
    """Mamba-2 on one rank, for training on a prefix tree."""

    def __init__(self, shape: Mamba, kit: MixerKit) -> None:
        super().__init__()
        self._shape = shape
        self._kit = kit
        values = shape.heads * shape.head_dim
        channels = shape.groups * sum(shape.convolved_widths)
        outputs = shape.groups * sum(shape.projected_widths)
        self.linear_in = kit.column_parallel_linear(kit.hidden, outputs, shape.bias)
        self.convolution = kit.head_parallel_parameter(channels, 1, shape.taps)
        self.convolution_bias = (
            kit.head_parallel_parameter(channels) if shape.convolution_bias else None
        )
        for name in _PER_HEAD:
            self.register_parameter(name, kit.head_parallel_parameter(shape.heads))
        self.norm_weight = kit.head_parallel_parameter(values)
        self.linear_proj = kit.row_parallel_linear(values, shape.bias)

    def forward(
        self, hidden: Tensor, batch: TreeBatch, _carried: CarriedTensors
    ) -> tuple[Tensor, Tensor | None]:
        """Mix [sequence shard, 1, hidden], and return an output of that shape and any bias."""
        kit = self._kit
        projected, _ = self.linear_in(hidden)
        # A state runs along a whole path, so CP ranks trade their positions for groups:
        # [this CP rank's positions, groups, width] to [the tree, groups / CP, width].
        by_group = projected.view(len(projected), -1, sum(self._shape.projected_widths))
        output = kit.recomputable(self._mix, batch, kit.positions_to_heads(by_group))
        output = kit.heads_to_positions(output)
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def _mix(self, batch: TreeBatch, projected: Tensor) -> Tensor:
        shape = self._shape
        local = self._kit.context_rank_heads
        gate_width, *widths, step_width = shape.projected_widths
        gate, inputs, steps = projected.split([gate_width, sum(widths), step_width], dim=-1)
        history = batch.trunk_slot(self, "inputs")
        states = batch.trunk_slot(self, "states")
        taps = local(self.convolution).squeeze(1)
        sums = convolve_tree(inputs.flatten(1), taps, batch.segments, history)
        bias = None if self.convolution_bias is None else local(self.convolution_bias)
        activated = _activated(sums, bias).view_as(inputs)
        return shape.mix(
            [gate, *activated.split(widths, dim=-1), steps],
            [local(getattr(self, name)) for name in (*_PER_HEAD, "norm_weight")],
            self._kit.norm_epsilon,
            lambda *tensors: along_tree(state_space_scan, tensors, batch.segments, states),
        )


@fused(token_arguments=1)
def _activated(sums: Tensor, bias: Tensor | None) -> Tensor:
    return F.silu(sums if bias is None else sums + bias)


@fused(token_arguments=2)
def _discretised(
    value: Tensor, steps: Tensor, step_bias: Tensor, a_log: Tensor, limits: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Return each head's value times its time step, and its log decay in float32."""
    steps = F.softplus(steps.flatten(1).float() + step_bias).clamp(*limits)
    scaled = value.reshape(*steps.shape, -1) * steps[..., None]
    return scaled.to(value.dtype), -a_log.float().exp() * steps


@fused(token_arguments=3)
def _gated_norm(
    output: Tensor, value: Tensor, gate: Tensor, skip: Tensor, weight: Tensor, eps: float
) -> Tensor:
    """Add the skip connection to the scan's output, apply the gate, and normalise each group."""
    with_skip = torch.addcmul(output.float(), value.reshape(output.shape), skip[:, None])
    gated = with_skip.reshape(gate.shape) * F.silu(gate.float())
    normalised = gated * (gated.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    return (normalised * weight.view(gate.shape[1:])).to(output.dtype)


def _squared_relu(up: Tensor) -> Tensor:
    return up.relu().square()


def _mlp(width: int) -> Mlp:
    return Mlp(width, activation=Activation(_squared_relu, is_gated=False), names=_UP_DOWN)


def _layer(config: Any, number: int) -> Layer:
    if not {"mlp", "moe"} & set(config.layer_types):
        raise UserError("the model's layers_block_type has no MLP layer, which is not supported")
    mixer: Mamba | Attention | None = None
    mlp: Mlp | Experts | None = None
    match config.layer_types[number]:
        case "linear_attention":
            mixer = Mamba(
                heads=config.mamba_num_heads,
                head_dim=config.mamba_head_dim,
                groups=config.n_groups,
                state_dim=config.ssm_state_size,
                taps=config.conv_kernel,
                bias=config.use_bias,
                convolution_bias=config.use_conv_bias,
                step_limits=tuple(config.time_step_limit),
            )
        case "full_attention":
            no_rope = Rope((), 1.0, config.max_position_embeddings)
            mixer = Attention.of(config, rope=no_rope, name="mixer")
        case "mlp":
            mlp = _mlp(config.intermediate_size)
        case _:
            mlp = Experts(
                config.n_routed_experts,
                config.num_experts_per_tok,
                _mlp(config.moe_intermediate_size),
                config.norm_topk_prob,
                SigmoidRouting(config.n_group, config.topk_group, config.routed_scaling_factor),
                shared=_mlp(config.moe_shared_expert_intermediate_size),
                latent=config.moe_latent_size,
            )
    return Layer(mixer, mlp, mixer_norm_name="norm", mlp_norm_name="norm")


def _storage(_config: Any) -> Storage:
    return Storage(
        prefix="backbone.",
        untrained=r"mtp\.",
        mlp_name="mixer",
        live_mlp_name="mixer",
        expert_names=_UP_DOWN,
        peft_needs_stacks=True,
        refused_by_peft=("out_proj",),
        renamed={
            HF_EMBEDDING: "model.embeddings.weight",
            "model.norm.weight": "model.norm_f.weight",
        },
    )


def _shrink(config: Any, small: Mapping[str, Any]) -> dict[str, Any]:
    kinds = dict.fromkeys(config.layer_types)
    layers = max(small["num_hidden_layers"], len(kinds))
    block_types = list(itertools.islice(itertools.cycle(kinds), layers))
    return {"layers_block_type": block_types, "num_hidden_layers": layers}


FAMILIES = [
    Family(
        "Nemotron-H",
        ("nemotron_h",),
        _layer,
        _storage,
        required={
            "mlp_hidden_act": "relu2",
            "mamba_hidden_act": "silu",
            "mlp_bias": False,
            # Transformers ignores these fields, and assumes the values.
            "attention_bias": False,
            "n_shared_experts": 1,
            "residual_in_fp32": False,
            "sliding_window": None,
            "tie_word_embeddings": False,
            # Published configs have these, which nothing reads. The attention has no RoPE.
            **dict.fromkeys(("norm_eps", "rms_norm_eps", "time_step_rank"), ...),
            **dict.fromkeys(("partial_rotary_factor", "rope_theta", "rope_parameters"), ...),
        },
        shrink=_shrink,
        norm_epsilon_field="layer_norm_epsilon",
        servers_without_lora=("sglang", "vllm"),
    )
]
