"""A model spread over the ranks: its stages, its weights, and its passes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.gpt import TreeGPTModel
from megatron_rl.model.layers import Kernels
from megatron_rl.model.microbatch import MicroBatch
from megatron_rl.model.transformer_config import transformer_config
from megatron_rl.model.weights import Block, weight_table
from megatron_rl.parallel.control import Control
from megatron_rl.parallel.pipeline import KnownShapes
from megatron_rl.parallel.world import local_device, virtual_stages

Head = Callable[[TreeGPTModel, Tensor, MicroBatch], Any]
"""What the last stage makes of a micro-batch's hidden states."""


class LocalBlock(NamedTuple):
    """Adjacent rows of one of this rank's parameters."""

    block: Block
    parameter: torch.nn.Parameter
    first: int
    """The block's first element within the parameter."""
    replica: tuple[int, int, int]
    """Which copy this is, over PP, TP and DP. One rank has (0, 0, 0)."""


class Network:
    def __init__(self, config: Config, model: Architecture, kernels: Kernels) -> None:
        self.architecture, self.dtype = model, kernels.dtype
        self.table = weight_table(model)
        self.config = transformer_config(config, model, kernels)
        virtual = virtual_stages(config.parallel)
        vp_stages: Sequence[int | None] = range(virtual) if virtual else [None]
        self.stages = [TreeGPTModel(self.config, model, kernels, stage) for stage in vp_stages]

    def local_blocks(self) -> list[LocalBlock]:
        """Where this rank's parameters lie in the whole weights, by Megatron's own account."""
        weights = {(weight.key, weight.index): weight for weight in self.table}
        found = []
        for parameter, shard in itertools.chain(*map(_shards, self.stages)):
            stacked = shard.prepend_axis_num
            weight = weights[shard.key, shard.global_offset[:stacked]]
            start = shard.global_offset[stacked:]
            data = shard.data.detach()[: max(weight.shape[0] - start[0], 0)]  # less padding rows
            if len(data):
                first = data.storage_offset() - parameter.storage_offset()
                found.append(
                    LocalBlock(Block(weight, start, data), parameter, first, shard.replica_id)
                )
        return found

    def blocks(self) -> list[Block]:
        return [local.block for local in self.local_blocks()]

    def gather_blocks(
        self, blocks: Sequence[Block], dtype: torch.dtype, control: Control
    ) -> Iterator[tuple[str, Tensor]]:
        """Bring blocks to rank 0, one whole weight at a time.

        Every rank must exhaust the iterator. It yields only on rank 0.
        """
        order = {weight: number for number, weight in enumerate(self.table)}
        blocks = sorted(blocks, key=lambda block: order[block.weight])
        catalogue = control.gather([(order[block.weight], block.region) for block in blocks])
        if control.rank != 0:
            for block in blocks:
                dist.send(block.data.contiguous(), 0, control.weights_group)
            return
        holders: list[list[tuple[int, tuple[slice, ...]]]] = [[] for _ in self.table]
        for rank, listed in enumerate(catalogue):
            for number, region in listed:
                holders[number].append((rank, region))
        own = iter(blocks)
        for weight, pieces in zip(self.table, holders, strict=True):
            whole = Block.whole(weight, dtype, local_device()).data
            assert sum(whole[region].numel() for _, region in pieces) == whole.numel(), weight.key
            for rank, region in pieces:
                piece = next(own).data if rank == 0 else whole.new_empty(whole[region].shape)
                if rank != 0:
                    dist.recv(piece, rank, control.weights_group)
                whole[region] = piece
            yield from weight.split(whole)

    @torch.no_grad()
    def predict(self, batches: Sequence[MicroBatch], head: Head) -> list[Any]:
        """A forward pass. The last stage gets one result for each micro-batch, the others none."""

        def as_loss(stage: TreeGPTModel, hidden: Tensor, batch: MicroBatch) -> Any:
            return hidden.new_zeros(()), 0, head(stage, hidden, batch)

        return self.run_schedule(self.stages, batches, as_loss, forward_only=True)

    def run_schedule(
        self, chunks: Sequence[Any], batches: Sequence[MicroBatch], head: Head, forward_only: bool
    ) -> list[Any]:
        """`head` returns a loss sum, a count, and something to collect."""
        if not batches:
            return []

        def forward_step(iterator: Iterator[MicroBatch], chunk: Any) -> tuple[Tensor, Any]:
            batch = next(iterator)
            stage = getattr(chunk, "module", chunk)
            return chunk(batch), lambda hidden: head(stage, hidden, batch)

        pipeline = {}
        if self.config.pipeline_model_parallel_size > 1:
            pipeline = {
                "p2p_communicator": KnownShapes(self.config, [batch.size for batch in batches]),
                "pg_collection": self.stages[0].pg_collection,
            }
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches) for _ in chunks],
            model=list(chunks),
            num_microbatches=len(batches),
            seq_length=batches[0].size,
            micro_batch_size=1,
            forward_only=forward_only,
            **pipeline,
        )


def _shards(stage: TreeGPTModel) -> Iterator[tuple[torch.nn.Parameter, ShardedTensor]]:
    parameters = {parameter.data_ptr(): parameter for parameter in stage.parameters()}
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    for entry in stage.sharded_state_dict(metadata={"dp_cp_group": group}).values():
        if isinstance(entry, ShardedTensor | ShardedTensorFactory):
            # A gated MLP's first matrix is a factory of two shards: the gate and the rest.
            for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
                yield parameters[entry.data.data_ptr()], shard
