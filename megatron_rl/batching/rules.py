"""The constraints and costs that a model and a parallel layout put on packing micro-batches."""

import math
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Protocol

from megatron_rl.chat.image_processor import ImageProcessor
from megatron_rl.config import Config
from megatron_rl.data.pack import GPU_BLOCK
from megatron_rl.data.routes import RouteShape

# A recurrent layer keeps a whole state at each fork of a trunk, so their number is limited.
MAX_RECURRENT_FORKS = 16
# A host takes about 1.5 ms to launch the 55 kernels of a dense layer's forward and backward pass.
# An H100 does this many FLOPs in that time.
FLOPS_WHILE_A_LAYER_LAUNCHES = 1e12


class ModelSizes(Protocol):
    """The part of a model's `Architecture` that packing reads, declared here to avoid torch."""

    @property
    def hidden(self) -> int:
        """Return the model's hidden size."""

    @property
    def vocab(self) -> int:
        """Return the size of the model's vocabulary."""

    @property
    def layers(self) -> Sized:
        """Return the model's layers."""

    @property
    def route_shape(self) -> RouteShape:
        """Return the shape of the expert choices that the model makes for one token."""

    @property
    def is_recurrent(self) -> bool:
        """Return whether any layer keeps a recurrent state."""

    def multiply_adds(self) -> tuple[float, dict[int | None, float]]:
        """Return the multiply-adds per position, and per attended key for each window size."""


@dataclass(frozen=True)
class PackingRules:
    """The sizes that micro-batches may have, and the costs by which ranks are balanced."""

    token_budget: int
    """A micro-batch has at most this many positions, unless one sequence alone has more."""
    share_prefixes: bool = True
    """If this is true, a prefix that several sequences share is computed once."""
    ranks: int = 1
    """The work is divided among this many data-parallel ranks."""
    length_multiple: int = 1
    """A micro-batch is padded to a multiple of this length."""
    shortest: int = 1
    """A micro-batch is padded to at least this length."""
    count_multiple: int = 1
    """Each rank's number of micro-batches is a multiple of this."""
    attention_costs: Mapping[int | None, float] = field(default_factory=dict)
    """Attending to one key costs this much, where a token's pass through the layers costs 1.

    There is one entry for each size of sliding window. `None` stands for full attention.
    """
    target_cost: float = 0.0
    """The output layer costs this much per trainable token, where a token's layers cost 1."""
    flops_per_token: float = 0.0
    """One token's passes through the layers take this many FLOPs, which is one unit of cost."""
    routes: RouteShape | None = None
    """The shape of the expert choices is set only if the sampler's choices are replayed."""
    forward_only: "PackingRules | None" = None
    """These rules pack the zero-advantage samples. None means those need a backward pass too."""
    pairs: bool = False
    """If this is true, each group must be a preference pair, and is packed as DPO needs it."""
    image_processor: ImageProcessor | None = None
    """The image processor counts each image's tokens, if the model has a vision tower."""
    ranks_per_replica: int = 1
    """Each data-parallel rank consists of this many ranks of the job, which all encode images."""
    forward_share: float = 1 / 3
    """A forward pass is this share of a micro-batch's cost. It is 1 with no backward pass."""
    causal_attention_share: float = 1.0
    """Attention over one unbranched sequence costs this share of what it costs over a tree."""
    launch_cost: float = 0.0
    """Even a small micro-batch costs this much, because a GPU waits for its kernels' launches."""
    max_forks: int | None = None
    """Branches may leave a trunk at this many depths. None means at any number."""
    ranks_run_in_lockstep: bool = False
    """Under expert parallelism, data-parallel ranks exchange tokens in each of their passes."""

    @property
    def has_backward(self) -> bool:
        """Return whether the micro-batches get a backward pass."""
        return self.forward_share < 1

    def padded(self, positions: int) -> int:
        """Return the size to which a micro-batch with this many positions is padded."""
        multiple = self.length_multiple
        return math.ceil(max(positions, self.shortest) / multiple) * multiple


def packing_rules(
    config: Config,
    model: ModelSizes,
    world_size: int,
    gpu: bool,
    image_processor: ImageProcessor | None = None,
) -> PackingRules:
    """Derive the packing rules of a run.

    Args:
        config: The run's settings.
        model: The policy's architecture.
        world_size: The total number of ranks.
        gpu: Whether the run is on GPUs, where micro-batches are padded to FlexAttention's blocks.
        image_processor: The policy's image processor, if it has a vision tower.
    """
    layout = config.parallel
    interleaved = layout.virtual_pipeline > 1
    layer_multiply_adds, per_key = model.multiply_adds()
    forward_costs = {window: work / layer_multiply_adds for window, work in per_key.items()}
    # A multiply-add is 2 FLOPs in the forward pass and 4 in the backward pass. LoRA saves 2 of
    # those, because a frozen matrix needs no weight gradient.
    flops_per_multiply_add = 4 if config.model.lora else 6
    flops_per_token = flops_per_multiply_add * layer_multiply_adds
    # Tensor- and context-parallel ranks share a layer's FLOPs, but each launches all its kernels.
    launch_flops = FLOPS_WHILE_A_LAYER_LAUNCHES * len(model.layers) * layout.tensor * layout.context
    rules = PackingRules(
        token_budget=config.train.micro_batch_tokens,
        share_prefixes=config.train.share_prefixes,
        ranks=world_size // layout.ranks_per_replica,
        length_multiple=layout.context * math.lcm(layout.tensor, GPU_BLOCK if gpu else 1),
        # For a single block, FlexAttention would be compiled again.
        shortest=2 * GPU_BLOCK * layout.context if gpu else 1,
        count_multiple=layout.pipeline if interleaved else 1,
        attention_costs={
            window: cost * 6 / flops_per_multiply_add for window, cost in forward_costs.items()
        },
        flops_per_token=flops_per_token,
        target_cost=model.hidden * model.vocab / layer_multiply_adds,
        routes=model.route_shape if config.rollout.replay_routing else None,
        pairs=config.loss.compares_pairs,
        image_processor=image_processor,
        ranks_per_replica=layout.ranks_per_replica,
        forward_share=2 / flops_per_multiply_add,
        # A GPU's causal kernel makes 7 matrix products in both passes, and FlexAttention makes 9.
        causal_attention_share=7 / 9 if gpu and layout.context == 1 else 1,
        launch_cost=launch_flops / flops_per_token if gpu else 0,
        max_forks=MAX_RECURRENT_FORKS if model.is_recurrent else None,
        ranks_run_in_lockstep=layout.expert > 1,
    )
    if not config.zero_advantage_has_no_gradient:
        return rules
    forward = replace(
        rules,
        attention_costs=forward_costs,
        flops_per_token=2 * layer_multiply_adds,
        forward_share=1.0,
        causal_attention_share=1.0,
    )
    return replace(rules, forward_only=forward)
