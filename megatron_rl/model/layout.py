"""Whether a layout fits a model and a job."""

import itertools
from collections.abc import Iterator

from megatron_rl.config import Config, ParallelConfig
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.weights import parameter_count
from megatron_rl.runtime.errors import UserError


def check_fit(config: Config, model: Architecture, world_size: int) -> None:
    check_layout(config.parallel, model, world_size)
    if config.loss.moe_aux_coef and not model.experts:
        raise UserError(f"loss.moe_aux_coef balances experts, and {config.model.path} has none")
    if config.rollout.replay_routing and not model.experts:
        raise UserError(f"rollout.replay_routing needs experts, and {config.model.path} has none")
    if config.rollout.replay_routing and config.model.megatron.get("moe_router_fusion"):
        raise UserError("model.megatron.moe_router_fusion cannot follow rollout.replay_routing")


def describe(config: Config, model: Architecture, world_size: int) -> str:
    layout = config.parallel
    sizes = {
        "DP": world_size // layout.ranks_per_replica,
        "TP (with SP)" if layout.sequence_parallel else "TP": layout.tensor,
        "PP": layout.pipeline,
        "VPP": layout.virtual_pipeline,
        "CP": layout.context,
        "EP": layout.expert,
    }
    ranks = ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "one rank"
    return f"{config.model.path} ({parameter_count(model):,} parameters) on {ranks}"


def check_layout(layout: ParallelConfig, model: Architecture, world_size: int) -> None:
    if problems := list(_problems(layout, model, world_size)):
        better = _nearest_layout(layout, model, world_size)
        names = ("tensor", "pipeline", "virtual_pipeline", "context", "expert", "sequence")
        changes = [
            f"parallel.{name}={str(getattr(better, name)).lower()}"
            for name in names
            if getattr(better, name) != getattr(layout, name)
        ]
        raise UserError(
            f"impossible layout: {'; '.join(problems)}. "
            f"With a world size of {world_size}, this would work: {' '.join(changes)}"
        )


def _problems(layout: ParallelConfig, model: Architecture, world_size: int) -> Iterator[str]:
    tensor, stages = layout.tensor, layout.pipeline * layout.virtual_pipeline
    if world_size % layout.ranks_per_replica:
        yield (
            f"tensor {tensor} x pipeline {layout.pipeline} x context {layout.context} = "
            f"{layout.ranks_per_replica} does not divide the world size, {world_size}"
        )
    elif (sharers := world_size // (tensor * layout.pipeline)) % layout.expert:
        yield f"expert {layout.expert} does not divide the {sharers} data x context ranks"
    qkv_rows = (model.heads + 2 * model.kv_heads) * model.head_dim
    if model.heads % tensor:
        yield f"tensor {tensor} does not divide the {model.heads} attention heads"
    elif (model.kv_heads % tensor and tensor % model.kv_heads) or qkv_rows % tensor:
        yield f"tensor {tensor} cannot share out the {model.kv_heads} KV heads evenly"
    if model.ffn % tensor:
        yield f"tensor {tensor} does not divide the MLP's width, {model.ffn}"
    if stages > model.layers:
        yield f"{stages} pipeline stages are more than the {model.layers} layers"
    if max(model.experts, 1) % layout.expert:
        yield f"expert {layout.expert} does not divide the model's {model.experts} experts"
    if model.experts and tensor > 1 and not layout.sequence:
        yield f"Megatron's MoE layer needs parallel.sequence with tensor {tensor}"


def _nearest_layout(layout: ParallelConfig, model: Architecture, world_size: int) -> ParallelConfig:
    """The working layout, no larger in any dimension, that keeps the most parallelism."""
    names = ("tensor", "pipeline", "context", "expert")
    choices = [
        [n for n in range(1, min(getattr(layout, name), world_size) + 1) if world_size % n == 0]
        for name in names
    ]
    candidates = []
    for sizes in itertools.product(*choices):
        update: dict[str, int] = dict(zip(names, sizes, strict=True))
        most_virtual = model.layers // update["pipeline"] if update["pipeline"] > 1 else 1
        update["virtual_pipeline"] = max(min(layout.virtual_pipeline, most_virtual), 1)
        update["sequence"] = layout.sequence or model.experts > 0
        candidates.append(layout.model_copy(update=update))
    working = (c for c in candidates if not any(_problems(c, model, world_size)))
    return max(working, key=lambda c: (c.ranks_per_replica * c.expert, c.tensor))


def layers_per_stage(layers: int, stages: int) -> list[int]:
    """As even as can be. The last stage also has the output layer, so it never gets an extra."""
    return [layers // stages + (stage < layers % stages) for stage in range(stages)]
