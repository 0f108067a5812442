"""An estimate of the memory that the fullest rank needs."""

import math

from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.layout import layers_per_stage
from megatron_rl.model.weights import parameter_count, weight_table


def estimate_memory(
    config: Config, model: Architecture, world_size: int, itemsize: int
) -> dict[str, float]:
    """Bytes on the first pipeline stage, for weights of `itemsize` bytes.

    It assumes evenly loaded experts and full micro-batches, and leaves out the runtime's own.
    """
    layout = config.parallel
    stages = layers_per_stage(model.layers, layout.pipeline * layout.virtual_pipeline)
    layers = sum(stages[:: layout.pipeline])
    dense = experts = 0.0
    for weight in weight_table(model):
        size = math.prod(weight.shape) / layout.tensor
        if len(weight.index) == 2:
            experts += size * layers / model.layers / layout.expert
        elif weight.index:
            dense += size * layers / model.layers
        elif layout.pipeline == 1 or weight.key.startswith("embedding"):
            dense += size
    sharers = world_size // (layout.tensor * layout.pipeline)
    optimized = (
        (dense + experts * layout.expert) / sharers
        if layout.distributed_optimizer
        else dense + experts
    )
    trained = 1 + config.has_critic
    parts = {
        "weights and gradients": trained * (dense + experts) * (itemsize + 4),
        "optimizer": trained * optimized * (8 if itemsize == 4 else 12),
        "activations": _activations(config, model, layers) * itemsize,
    }
    if config.loss.kl_coef:
        parts["reference model"] = (dense + experts) * itemsize
    if config.rollout.source == "embedded":
        parts["embedded engine's weights (rank 0)"] = parameter_count(model) * itemsize
    return parts


def _activations(config: Config, model: Architecture, layers: int) -> float:
    """The numbers that are kept for backward."""
    layout = config.parallel
    between_layers = model.hidden / (layout.tensor if layout.sequence_parallel else 1)
    attention = 2 * model.head_dim * (model.heads + model.kv_heads * layout.context)
    mlp = model.experts_per_token * (
        3 * model.ffn + 2 * model.hidden * layout.tensor * bool(model.experts)
    )
    layer = 4 * between_layers + (attention + mlp) / layout.tensor
    in_flight = layers * layout.pipeline
    per_token = (
        between_layers * in_flight + layer if layout.recompute == "full" else layer * in_flight
    )
    return per_token * config.train.micro_batch_tokens / layout.context
