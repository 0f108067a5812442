"""Estimate the device memory that the fullest rank needs for training.

The estimate counts the tensors that the torch layers keep on a GPU, and assumes evenly loaded
experts. The CUDA context, NCCL's buffers and allocator fragmentation come on top. `make rehearse`
checks the estimate against a traced step.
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
from megatron_rl.model.lora.adapter import AdaptedMatrix, Lora
from megatron_rl.model.shapes import Experts, Layer, is_plain_swiglu
from megatron_rl.model.weights import Weight

# The output layer works on 8,192 vocabulary entries at a time. At its peak it holds three such
# tiles for each position: the logits, their gradient, and the next logits.
LOGIT_ELEMENTS_PER_TOKEN = 3 * 8192
# An MoE layer holds this many copies of its routed tokens while it sends them back.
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
    """Estimate the peak training memory of a rank on the pipeline stage that needs the most.

    Args:
        config: The run's settings.
        model: The policy's architecture.
        world_size: The number of training ranks.
        itemsize: The bytes in one weight or activation: 2 for bfloat16, and 4 for float32.
        tokens: The number of positions in a micro-batch.
        teacher: The architecture of a distillation teacher that the ranks also hold.
        lora: The shape of the LoRA adapter, if one is trained.

    Returns:
        The bytes for each use of memory, under labels such as "optimizer" and "activations".
    """
    layout = config.parallel
    adapted = lora.table(model) if lora else None
    stages = []
    for stage in range(layout.pipeline):
        parts = _parameter_bytes(config, model, adapted, world_size, itemsize, stage)
        parts["activations"] = _activation_bytes(config, model, itemsize, tokens, stage)
        if teacher:
            parts["teacher"] = _weight_counts(layout, teacher, stage).total * itemsize
        stages.append(parts)
    return max(stages, key=lambda parts: sum(parts.values()))


def _stage_layers(layout: ParallelConfig, model: Architecture, stage: int) -> list[int]:
    """Return the numbers of the layers on one pipeline rank, over all of its virtual stages."""
    counts = layers_per_stage(len(model.layers), layout.pipeline * layout.virtual_pipeline)
    chunks = list(itertools.pairwise(itertools.accumulate(counts, initial=0)))
    return [number for bounds in chunks[stage :: layout.pipeline] for number in range(*bounds)]


def _stage_weights(layout: ParallelConfig, model: Architecture, stage: int) -> list[Weight]:
    numbers = _stage_layers(layout, model, stage)
    return [weight for number in numbers for weight in model.layer_weights[number]]


class _ParameterCounts(NamedTuple):
    """The numbers of parameters that one rank holds."""

    total: float
    experts: float
    """`experts` is the part of `total` that belongs to routed experts."""
    without_head: float
    """`without_head` is `total` without the output layer, as in a critic."""

    @classmethod
    def of(
        cls, sizes: Iterable[tuple[Weight, float]], layout: ParallelConfig
    ) -> "_ParameterCounts":
        """Sum the given sizes of layer weights, dividing experts by the expert-parallel size."""
        dense = 0.0
        experts = 0.0
        for weight, size in sizes:
            if weight.is_expert:
                experts += size / layout.expert
            else:
                dense += size
        return cls(dense + experts, experts, dense + experts)


def _weight_counts(layout: ParallelConfig, model: Architecture, stage: int) -> _ParameterCounts:
    """Count the model's parameters on one rank of a pipeline stage."""
    weights = _stage_weights(layout, model, stage)
    sizes = ((weight, weight.size / layout.tensor) for weight in weights)
    layers, experts, _ = _ParameterCounts.of(sizes, layout)
    embedding = model.vocab * model.hidden / layout.tensor
    is_first = stage == 0
    is_last = stage == layout.pipeline - 1
    # The first stage has the embedding, and the last the output layer. If tied, one matrix is both.
    vocab_matrices = (is_first or is_last) if model.tied else is_first + is_last
    return _ParameterCounts(
        layers + embedding * vocab_matrices, experts, layers + embedding * is_first
    )


def _lora_counts(
    layout: ParallelConfig, model: Architecture, adapted: list[AdaptedMatrix], stage: int
) -> _ParameterCounts:
    """Count the LoRA parameters on one rank of a pipeline stage."""
    weights = set(_stage_weights(layout, model, stage))
    # Tensor parallelism does not split the factor that has the hidden size as a dimension.
    sizes = (
        (factor, factor.size / (1 if model.hidden in factor.shape else layout.tensor))
        for matrix in adapted
        if matrix.base in weights
        for factor in (matrix.a, matrix.b)
    )
    return _ParameterCounts.of(sizes, layout)


def _parameter_bytes(
    config: Config,
    model: Architecture,
    adapted: list[AdaptedMatrix] | None,
    world_size: int,
    itemsize: int,
    stage: int,
) -> dict[str, float]:
    """Return the bytes of weights, gradients and optimizer state on one rank, by label."""
    layout = config.parallel
    has_critic = config.has_critic
    weights = _weight_counts(layout, model, stage)
    policy, experts, critic = _lora_counts(layout, model, adapted, stage) if adapted else weights
    replicas = world_size // (layout.tensor * layout.pipeline)

    def optimizer(held: float, settings: OptimizerConfig) -> float:
        if layout.distributed_optimizer:
            # An expert's state is sharded over fewer ranks: only those that hold that expert.
            held = (held + experts * (layout.expert - 1)) / replicas
        # Adam keeps two float32 moments, and also master weights unless the model is float32.
        return 0 if settings.offload else held * (8 if itemsize == 4 else 12)

    parts = {
        # Gradients are accumulated in float32.
        "weights and gradients": (policy + critic * has_critic) * (itemsize + 4),
        "optimizer": optimizer(policy, config.optimizer)
        + optimizer(critic, config.critic.optimizer) * has_critic,
    }
    if adapted:
        parts["frozen weights"] = (weights.total + weights.without_head * has_critic) * itemsize
    elif config.loss.kl_coef or policy_term(config.loss).reads("ref_logprobs"):
        parts["reference model"] = policy * itemsize
    if config.rollout.source == "embedded" and stage == 0:
        parts["embedded engine's weights"] = model.parameter_count * itemsize
    return parts


def _activation_bytes(
    config: Config, model: Architecture, itemsize: int, tokens: int, stage: int
) -> float:
    """Return the peak bytes of activations on one rank of a pipeline stage.

    They are the tensors saved for the backward pass, plus the temporaries of one layer or of the
    output layer, whichever are larger.
    """
    layout = config.parallel
    position_bytes = tokens / layout.context * itemsize
    between_layers = model.hidden / (layout.tensor if layout.sequence_parallel else 1)
    layers = [model.layers[number] for number in _stage_layers(layout, model, stage)]
    per_layer = [
        between_layers * (6 if layer.output_norm_names else 4)
        + layer.mixer.activation_elements_per_token(layout)
        + _mlp_elements(layer, model, config)
        for layer in layers
    ]
    recomputes = layout.recompute == "full"
    saved = (
        (between_layers if recomputes else fmean(per_layer))
        * len(layers)
        * _micro_batches_in_flight(layout, stage)
    )

    routed = _routed_elements(model.experts, model, config) if model.experts else 0
    layer_temporaries = max(ROUTED_COPIES * routed, _mlp_elements(layers[-1], model, config))
    scratch = (max(per_layer) * recomputes + layer_temporaries) * position_bytes
    if stage == layout.pipeline - 1:
        scratch = max(scratch, (4 * model.hidden + LOGIT_ELEMENTS_PER_TOKEN) * position_bytes)
    return (saved + model.hidden) * position_bytes + scratch


def _mlp_elements(layer: Layer, model: Architecture, config: Config) -> float:
    """Return how many elements a layer's MLP saves per token, with the experts' input rows."""
    layout = config.parallel
    if config.model.lora and is_plain_swiglu(layer.mlp):  # LoRA recomputes SwiGLU's output
        return 2 * layer.mlp.width / layout.tensor
    routed = _routed_elements(layer.mlp, model, config) if isinstance(layer.mlp, Experts) else 0
    return layer.mlp.activation_elements_per_token(layout) + routed


def _routed_elements(experts: Experts, model: Architecture, config: Config) -> float:
    """Return how many elements a rank's experts receive, per token of its context shard."""
    layout = config.parallel
    # Megatron's dispatchers always slice the experts. A dry run cannot know whether the job's
    # nodes have Transformer Engine, which brings one of those, so it assumes that they do.
    may_slice = may_use_transformer_engine(config, model)
    may_slice |= config.model.megatron.get("moe_token_dispatcher_type", "alltoall") != "alltoall"
    is_unsliced = not may_slice and experts.can_stay_unsliced(layout.expert, layout.tensor)
    return experts.per_token * model.hidden / (layout.tensor if is_unsliced else 1)


def _micro_batches_in_flight(layout: ParallelConfig, stage: int) -> float:
    """Return the most micro-batches whose activations a pipeline rank holds at one time.

    With a virtual pipeline, a micro-batch that has passed only some of the rank's stages counts as
    a fraction.
    """
    ranks = layout.pipeline
    chunks = layout.virtual_pipeline
    later_ranks = ranks - stage - 1
    return later_ranks + 1 if chunks == 1 else (2 * later_ranks + (chunks - 1) * ranks + 1) / chunks
