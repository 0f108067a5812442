"""What a layout and a model ask of the packing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from megatron_rl.config import Config
from megatron_rl.data.pack import GPU_BLOCK
from megatron_rl.data.routes import RouteShape

if TYPE_CHECKING:
    from megatron_rl.model.architecture import Architecture


@dataclass(frozen=True)
class PackingRules:
    """The sizes that micro-batches may have, and the costs by which ranks are balanced."""

    token_budget: int
    share_prefixes: bool = True
    ranks: int = 1
    length_multiple: int = 1
    shortest: int = 1
    count_multiple: int = 1
    """Each rank's number of micro-batches is a multiple of this."""
    attention_costs: Mapping[int | None, float] = field(default_factory=dict)
    """The work of attending to one key, where a token's pass through the layers is 1.

    There is one entry for each size of sliding window. `None` stands for full attention.
    """
    target_cost: float = 0.0
    """The work of the output layer for one target, likewise."""
    flops_per_token: float = 0.0
    """What that unit of work is, forward and backward."""
    routes: RouteShape | None = None
    """If they are replayed."""
    forward_only: "PackingRules | None" = None
    """The rules for samples whose advantages are all 0, if those need no backward pass."""


def packing_rules(
    config: Config, model: "Architecture", world_size: int, gpu: bool
) -> PackingRules:
    """Those of a run on `world_size` ranks."""
    layout = config.parallel
    interleaved = layout.virtual_pipeline > 1
    layers, per_key = model.work()
    forward_costs = {window: work / layers for window, work in per_key.items()}
    # Under LoRA, a matrix needs no gradient of its own.
    passes = 4 if config.model.lora else 6
    rules = PackingRules(
        token_budget=config.train.micro_batch_tokens,
        share_prefixes=config.train.share_prefixes,
        ranks=world_size // layout.ranks_per_replica,
        length_multiple=layout.context * math.lcm(layout.tensor, GPU_BLOCK if gpu else 1),
        # For a single block, FlexAttention would be compiled again.
        shortest=2 * GPU_BLOCK * layout.context if gpu else 1,
        count_multiple=layout.pipeline if interleaved else 1,
        attention_costs={window: cost * 6 / passes for window, cost in forward_costs.items()},
        flops_per_token=passes * layers,
        target_cost=model.hidden * model.vocab / layers,
        routes=model.route_shape if config.rollout.replay_routing else None,
    )
    if not config.zero_advantage_has_no_gradient:
        return rules
    forward = replace(rules, attention_costs=forward_costs, flops_per_token=2 * layers)
    return replace(rules, forward_only=forward)
