"""Where a rank's parameters lie in the whole weights, by Megatron's own account."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from megatron_rl.model.architecture import Architecture
from megatron_rl.model.weights import Block, Weight


class Placement(NamedTuple):
    """Adjacent rows of one of this rank's parameters."""

    weight: Weight
    start: tuple[int, ...]
    shape: Sequence[int]
    parameter: torch.nn.Parameter
    first: int
    """Their first element within the parameter."""
    replica: tuple[int, int, int]
    """Which copy this is, over PP, TP and DP. One rank has (0, 0, 0)."""

    def block(self) -> Block:
        """A view, made anew since DDP moves a parameter into its buffer."""
        flat = self.parameter.detach().view(-1)[self.first :][: math.prod(self.shape)]
        return Block(self.weight, self.start, flat.view(*self.shape))


def placements(stages: Sequence[Any], model: Architecture) -> Iterator[Placement]:
    """Each piece of a weight that these pipeline stages hold, less the vocabulary's padding."""
    weights = {(weight.key, weight.index): weight for weight in model.weights}
    for stage in stages:
        for parameter, shard in parameter_shards(stage, model.stacks_layers):
            stacked = shard.prepend_axis_num
            weight = weights[shard.key, shard.global_offset[:stacked]]
            start = shard.global_offset[stacked:]
            data = shard.data[: max(weight.shape[0] - start[0], 0)]  # less padding rows
            if len(data):
                first = data.storage_offset() - parameter.storage_offset()
                yield Placement(weight, start, data.shape, parameter, first, shard.replica_id)


def parameter_shards(
    stage: Any, stacks_layers: bool = True
) -> Iterator[tuple[torch.nn.Parameter, ShardedTensor]]:
    """Yield each shard of the stage's `sharded_state_dict`, with the parameter that holds it."""
    # By storage, since each expert's shard is a view of one stacked parameter.
    parameters = {_address(parameter): parameter for parameter in stage.parameters()}
    metadata = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "non_homogeneous_layers": not stacks_layers,
    }
    for entry in stage.sharded_state_dict(metadata=metadata).values():
        if isinstance(entry, ShardedTensor | ShardedTensorFactory):
            # A gated MLP's first matrix is a factory of two shards: the gate and the rest.
            for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
                yield parameters[_address(entry.data)], shard


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
