"""An estimate of the memory that the fullest rank needs.

It counts tensors as torch's layers keep them on a GPU, with evenly loaded experts. The CUDA
context, NCCL's buffers and the allocator's gaps come on top. `make rehearse` checks it.
"""

import math
from typing import NamedTuple

from megatron_rl.algorithms.policy_term import policy_term
from megatron_rl.config import Config, OptimizerConfig
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.layout import layers_per_stage
from megatron_rl.model.weights import parameter_count, weight_table

# The output layer has a tile of 2**26 logits alive, in about three float32 copies.
TILE_BYTES = 12 * 2**26
# Copies of its routed tokens that a MoE layer holds while it sends them back.
ROUTED_COPIES = 4


def estimate_memory(
    config: Config,
    model: Architecture,
    world_size: int,
    itemsize: int,
    tokens: int,
    teacher: Architecture | None = None,
) -> dict[str, float]:
    """Bytes, for weights of `itemsize` bytes and micro-batches of `tokens` positions."""
    stages = (
        _parameters(config, model, world_size, itemsize, stage)
        | {"activations": _activations(config, model, itemsize, tokens, stage)}
        | ({"teacher": _weights(config, teacher, stage).whole * itemsize} if teacher else {})
        for stage in range(config.parallel.pipeline)
    )
    return max(stages, key=lambda parts: sum(parts.values()))


def _layers_on(config: Config, model: Architecture, stage: int) -> int:
    layout = config.parallel
    chunks = layers_per_stage(model.layers, layout.pipeline * layout.virtual_pipeline)
    return sum(chunks[stage :: layout.pipeline])


class _Held(NamedTuple):
    """Counts of parameters on one rank."""

    whole: float
    experts: float
    without_head: float


def _weights(config: Config, model: Architecture, stage: int) -> _Held:
    layout, share = config.parallel, _layers_on(config, model, stage) / model.layers
    dense = experts = 0.0
    for weight in weight_table(model):
        size = math.prod(weight.shape) / layout.tensor
        if len(weight.index) == 2:
            experts += size * share / layout.expert
        elif weight.index:
            dense += size * share
    embedding = model.vocab * model.hidden / layout.tensor
    first, last = stage == 0, stage == layout.pipeline - 1
    tables = (first or last) if model.tied else first + last
    return _Held(dense + experts + embedding * tables, experts, dense + experts + embedding * first)


def _parameters(
    config: Config, model: Architecture, world_size: int, itemsize: int, stage: int
) -> dict[str, float]:
    layout, (policy, experts, critic) = config.parallel, _weights(config, model, stage)
    sharers = world_size // (layout.tensor * layout.pipeline)

    def optimizer(held: float, settings: OptimizerConfig) -> float:
        if layout.distributed_optimizer:
            held = (held + experts * (layout.expert - 1)) / sharers
        return 0 if settings.offload else held * (8 if itemsize == 4 else 12)

    parts = {
        "weights and gradients": (policy + critic * config.has_critic) * (itemsize + 4),
        "optimizer": optimizer(policy, config.optimizer)
        + optimizer(critic, config.critic.optimizer) * config.has_critic,
    }
    if config.loss.kl_coef or policy_term(config.loss).reads("ref_logprobs"):
        parts["reference model"] = policy * itemsize
    if config.rollout.source == "embedded" and stage == 0:
        parts["embedded engine's weights"] = parameter_count(model) * itemsize
    return parts


def _activations(
    config: Config, model: Architecture, itemsize: int, tokens: int, stage: int
) -> float:
    """What is kept for backward, and the larger of a layer's and the output layer's scratch."""
    layout = config.parallel
    position_bytes = tokens / layout.context * itemsize
    between_layers = model.hidden / (layout.tensor if layout.sequence_parallel else 1)
    layer = 4 * between_layers + _attention(config, model) + _mlp(config, model)
    recomputes = layout.recompute == "full"
    kept = (between_layers if recomputes else layer) * _layers_in_flight(config, model, stage)

    routed = model.experts_per_token * model.hidden * bool(model.experts)
    in_a_layer = layer * recomputes + max(ROUTED_COPIES * routed, _mlp(config, model))
    scratch = in_a_layer * position_bytes
    if stage == layout.pipeline - 1:
        weight_gradient = model.vocab * model.hidden / layout.tensor * itemsize
        scratch = max(scratch, 4 * model.hidden * position_bytes + weight_gradient + TILE_BYTES)
    return (kept + model.hidden) * position_bytes + scratch


def _attention(config: Config, model: Architecture) -> float:
    """Numbers a position: queries, outputs, every CP rank's keys and values, and the angles."""
    layout = config.parallel
    queries = model.heads * model.head_dim / layout.tensor
    keys = max(model.kv_heads / layout.tensor, 1) * model.head_dim
    before_norms = (2 * queries + 2 * keys) * model.qk_norm
    return 2 * queries + 2 * keys * layout.context + before_norms + 2 * model.head_dim


def _mlp(config: Config, model: Architecture) -> float:
    """Numbers a position. Each expert that a token visits also keeps a whole copy of it."""
    inner = 3 * model.ffn / config.parallel.tensor
    return model.experts_per_token * (inner + model.hidden * bool(model.experts))


def _layers_in_flight(config: Config, model: Architecture, stage: int) -> float:
    """Layers that have run forward and not yet backward, at the height of Megatron's schedule."""
    ranks, chunks = config.parallel.pipeline, config.parallel.virtual_pipeline
    later = ranks - stage - 1
    passes = later + 1 if chunks == 1 else 2 * later + (chunks - 1) * ranks + 1
    return passes * _layers_on(config, model, stage) / chunks
