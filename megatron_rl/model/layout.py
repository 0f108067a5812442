"""Whether a layout fits a model and a job."""

import itertools
from collections.abc import Iterator

from megatron_rl.config import Config, ParallelConfig
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.runtime.errors import UserError


def check_fit(config: Config, model: Architecture, world_size: int) -> None:
    """Refuse a layout, or a setting for experts, that this model cannot follow."""
    check_layout(config.parallel, model, world_size)
    if config.loss.moe_aux_coef and not model.experts:
        raise UserError(f"loss.moe_aux_coef balances experts, and {config.model.path} has none")
    if config.rollout.replay_routing and not model.experts:
        raise UserError(f"rollout.replay_routing needs experts, and {config.model.path} has none")
    if config.rollout.replay_routing and config.model.megatron.get("moe_router_fusion"):
        raise UserError("model.megatron.moe_router_fusion cannot follow rollout.replay_routing")


def describe(config: Config, model: Architecture, world_size: int, lora: Lora | None) -> str:
    """The line that a run starts with: the model, its size, and how the ranks split it."""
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
    adapter = f", and {lora.parameter_count(model):,} in the adapter" if lora else ""
    return f"{config.model.path} ({model.parameter_count:,} parameters{adapter}) on {ranks}"


def check_layout(layout: ParallelConfig, model: Architecture, world_size: int) -> None:
    """Refuse one that cannot split the model or the ranks, and name the nearest that can."""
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
    parts = {part: None for layer in model.layers for part in (layer.mixer, layer.mlp)}
    yield from dict.fromkeys(problem for part in parts for problem in part.problems(layout))
    if stages > len(model.layers):
        yield f"{stages} pipeline stages are more than the {len(model.layers)} layers"
    experts = model.experts.count if model.experts else 0
    if max(experts, 1) % layout.expert:
        yield f"expert {layout.expert} does not divide the model's {experts} experts"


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
        most_virtual = len(model.layers) // update["pipeline"] if update["pipeline"] > 1 else 1
        update["virtual_pipeline"] = max(min(layout.virtual_pipeline, most_virtual), 1)
        update["sequence"] = layout.sequence or model.experts is not None
        candidates.append(layout.model_copy(update=update))
    working = (c for c in candidates if not any(_problems(c, model, world_size)))
    return max(working, key=lambda c: (c.ranks_per_replica * c.expert, c.tensor))


def layers_per_stage(layers: int, stages: int) -> list[int]:
    """As even as can be. The last stage also has the output layer, so it never gets an extra."""
    return [layers // stages + (stage < layers % stages) for stage in range(stages)]
