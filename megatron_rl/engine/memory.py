"""An estimate of the memory that the fullest rank needs.

It counts tensors as torch's layers keep them on a GPU, with evenly loaded experts. The CUDA
context, NCCL's buffers and the allocator's gaps come on top. `make rehearse` checks it.
"""

import itertools
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from megatron_rl.algorithms.policy_term import policy_term
from megatron_rl.config import Config, OptimizerConfig, ParallelConfig
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.kernels import may_use_transformer_engine
from megatron_rl.model.layout import layers_per_stage
from megatron_rl.model.lora.adapter import Adapted, Lora
from megatron_rl.model.shapes import Experts, Layer, is_plain_swiglu
from megatron_rl.model.weights import Weight

# For each position, the output layer has a tile of logits alive, its gradient, and the next tile.
TILE_NUMBERS = 3 * 8192
# Copies of its routed tokens that a MoE layer holds while it sends them back.
ROUTED_COPIES = 4


def estimate_memory(
    config: Config,
    model: Architecture,
    world_size: int,
    itemsize: int,
    tokens: int,
    teacher: Architecture | None = None,
    lora: Lora | None = None,
) -> dict[str, float]:
    """Bytes, for weights of `itemsize` bytes and micro-batches of `tokens` positions."""
    layout, adapted = config.parallel, lora.table(model) if lora else None
    stages = (
        _parameters(config, model, adapted, world_size, itemsize, stage)
        | {"activations": _activations(config, model, itemsize, tokens, stage)}
        | ({"teacher": _weights(layout, teacher, stage).whole * itemsize} if teacher else {})
        for stage in range(layout.pipeline)
    )
    return max(stages, key=lambda parts: sum(parts.values()))


def _layers_on(layout: ParallelConfig, model: Architecture, stage: int) -> list[int]:
    counts = layers_per_stage(len(model.layers), layout.pipeline * layout.virtual_pipeline)
    chunks = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [n for bounds in list(chunks)[stage :: layout.pipeline] for n in range(*bounds)]


class _Held(NamedTuple):
    """Counts of parameters on one rank."""

    whole: float
    experts: float
    without_head: float

    @classmethod
    def of(cls, sizes: Iterable[tuple[Weight, float]], layout: ParallelConfig) -> "_Held":
        dense = experts = 0.0
        for weight, size in sizes:
            dense += size * (not weight.is_expert)
            experts += size * weight.is_expert / layout.expert
        return cls(dense + experts, experts, dense + experts)


def _weights(layout: ParallelConfig, model: Architecture, stage: int) -> _Held:
    own = (w for number in _layers_on(layout, model, stage) for w in model.layer_weights[number])
    layers, experts, _ = _Held.of(((weight, weight.size / layout.tensor) for weight in own), layout)
    embedding = model.vocab * model.hidden / layout.tensor
    first, last = stage == 0, stage == layout.pipeline - 1
    tables = (first or last) if model.tied else first + last
    return _Held(layers + embedding * tables, experts, layers + embedding * first)


def _factors(
    layout: ParallelConfig, model: Architecture, adapted: list[Adapted], stage: int
) -> _Held:
    """TP leaves the factor on the hidden size's side whole."""
    own = {w for number in _layers_on(layout, model, stage) for w in model.layer_weights[number]}
    sizes = (
        (factor, factor.size / (1 if model.hidden in factor.shape else layout.tensor))
        for each in adapted
        if each.base in own
        for factor in (each.a, each.b)
    )
    return _Held.of(sizes, layout)


def _parameters(
    config: Config,
    model: Architecture,
    adapted: list[Adapted] | None,
    world_size: int,
    itemsize: int,
    stage: int,
) -> dict[str, float]:
    layout, has_critic = config.parallel, config.has_critic
    weights = _weights(layout, model, stage)
    policy, experts, critic = _factors(layout, model, adapted, stage) if adapted else weights
    sharers = world_size // (layout.tensor * layout.pipeline)

    def optimizer(held: float, settings: OptimizerConfig) -> float:
        if layout.distributed_optimizer:
            held = (held + experts * (layout.expert - 1)) / sharers
        return 0 if settings.offload else held * (8 if itemsize == 4 else 12)

    parts = {
        "weights and gradients": (policy + critic * has_critic) * (itemsize + 4),
        "optimizer": optimizer(policy, config.optimizer)
        + optimizer(critic, config.critic.optimizer) * has_critic,
    }
    if adapted:
        parts["frozen weights"] = (weights.whole + weights.without_head * has_critic) * itemsize
    elif config.loss.kl_coef or policy_term(config.loss).reads("ref_logprobs"):
        parts["reference model"] = policy * itemsize
    if config.rollout.source == "embedded" and stage == 0:
        parts["embedded engine's weights"] = model.parameter_count * itemsize
    return parts


def _activations(
    config: Config, model: Architecture, itemsize: int, tokens: int, stage: int
) -> float:
    """What is kept for backward, and the larger of a layer's and the output layer's scratch."""
    layout = config.parallel
    position_bytes = tokens / layout.context * itemsize
    between_layers = model.hidden / (layout.tensor if layout.sequence_parallel else 1)
    layers = [model.layers[number] for number in _layers_on(layout, model, stage)]
    whole = [
        between_layers * (6 if layer.output_norm_names else 4)
        + layer.mixer.kept_numbers(layout)
        + _mlp(layer, model, config)
        for layer in layers
    ]
    recomputes = layout.recompute == "full"
    kept = (between_layers if recomputes else fmean(whole)) * len(layers) * _passes(layout, stage)

    routed = _routed_numbers(model.experts, model, config) if model.experts else 0
    in_a_layer = max(ROUTED_COPIES * routed, _mlp(layers[-1], model, config))
    scratch = (max(whole) * recomputes + in_a_layer) * position_bytes
    if stage == layout.pipeline - 1:
        scratch = max(scratch, (4 * model.hidden + TILE_NUMBERS) * position_bytes)
    return (kept + model.hidden) * position_bytes + scratch


def _mlp(layer: Layer, model: Architecture, config: Config) -> float:
    """Numbers a position. Each expert that a token visits also keeps a whole copy of it."""
    layout = config.parallel
    if config.model.lora and is_plain_swiglu(layer.mlp):  # its output is made again
        return 2 * layer.mlp.width / layout.tensor
    routed = _routed_numbers(layer.mlp, model, config) if isinstance(layer.mlp, Experts) else 0
    return layer.mlp.kept_numbers(layout) + routed


def _routed_numbers(experts: Experts, model: Architecture, config: Config) -> float:
    """Return the size of the rows that a rank's experts get, for each of its CP rank's tokens."""
    layout = config.parallel
    # Megatron's dispatchers always slice the experts. A dry run cannot know whether the job's
    # nodes have Transformer Engine, which brings one of those, so it assumes that they do.
    may_slice = may_use_transformer_engine(config, model)
    may_slice |= config.model.megatron.get("moe_token_dispatcher_type", "alltoall") != "alltoall"
    stay_whole = not may_slice and experts.stay_whole(layout.expert, layout.tensor)
    return experts.per_token * model.hidden / (layout.tensor if stay_whole else 1)


def _passes(layout: ParallelConfig, stage: int) -> float:
    """Through a rank's layers, that still await their backward at the schedule's height."""
    ranks, chunks = layout.pipeline, layout.virtual_pipeline
    later = ranks - stage - 1
    return later + 1 if chunks == 1 else (2 * later + (chunks - 1) * ranks + 1) / chunks
