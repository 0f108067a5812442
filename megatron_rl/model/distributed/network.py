"""A model spread over the ranks: its stages, its weights, and its passes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.distributed.gpt import TreeGPTModel
from megatron_rl.model.distributed.placement import Placement, placements
from megatron_rl.model.distributed.transformer_config import transformer_config
from megatron_rl.model.kernels import Kernels
from megatron_rl.model.lora.adapter import Adapted, Adapter, factor_weights
from megatron_rl.model.lora.layers import Factors
from megatron_rl.model.microbatch import MicroBatch
from megatron_rl.model.shapes import is_plain_swiglu
from megatron_rl.model.weights import Block, Named, Weight
from megatron_rl.parallel.control import Control
from megatron_rl.parallel.pipeline import KnownShapes
from megatron_rl.parallel.world import local_device, virtual_stages
from megatron_rl.runtime.fusion import fusing

Head = Callable[[TreeGPTModel, Tensor, MicroBatch], Any]
"""What the last stage makes of a micro-batch's hidden states."""


class Network:
    def __init__(self, config: Config, model: Architecture, kernels: Kernels) -> None:
        self.architecture = model
        self.kernels = kernels
        self.dtype = kernels.dtype
        self.config = transformer_config(config, model, kernels)
        virtual = virtual_stages(config.parallel)
        vp_stages: Sequence[int | None] = range(virtual) if virtual else [None]
        self.stages = [TreeGPTModel(self.config, model, kernels, stage) for stage in vp_stages]
        self.placements = list(placements(self.stages, model))
        self.trained = [weight for weight in model.weights if not weight.is_fixed]
        self.adapted: list[Adapted] = []
        self._factors: list[Factors] = []

    def adapt(self, adapter: Adapter) -> None:
        """Freeze all but a value head, and add this adapter."""
        model, base = self.architecture, dict[Weight, list[Placement]]()
        self.adapted = adapter.lora.table(model)
        head = [weight for weight in self.trained if weight.is_value_head]
        self.trained = factor_weights(self.adapted) + head
        for placed in self.placements:
            placed.parameter.requires_grad_(placed.weight in head)
            base.setdefault(placed.weight, []).append(placed)
        owners = {getattr(m, "weight", None): m for stage in self.stages for m in stage.modules()}
        # The experts of a layer are many matrices of the table, and one module on this rank.
        by_module: dict[Any, list[tuple[Adapted, list[Placement]]]] = {}
        for adapted in self.adapted:
            if own := base.get(adapted.base):
                by_module.setdefault(owners[own[0].parameter], []).append((adapted, own))
        for module, matrices in by_module.items():
            self._factors.append(factors := Factors(module, matrices))
            self.placements += (new := list(factors.placements()))
            adapter.read(placed.block() for placed in new)
            if not adapter.is_fresh:
                factors.start = factors.a.detach().clone(), factors.b.detach().clone()
        for layer in (layer for stage in self.stages for layer in stage.decoder.layers):
            shape = model.layers[layer.layer_number - 1].mlp
            if is_plain_swiglu(shape) and hasattr(layer.mlp.linear_fc2, "factors"):
                layer.mlp.linear_fc2.factors.follow_swiglu(layer.mlp.linear_fc1)

    @contextlib.contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        """With the adapter that the run began with, which for a fresh one is none."""
        for factors in self._factors:
            factors.is_at_start = True
        try:
            yield
        finally:
            for factors in self._factors:
                factors.is_at_start = False

    def gather(
        self, table: Sequence[Weight], blocks: Sequence[Block], dtype: torch.dtype, control: Control
    ) -> Named:
        """Bring the blocks of these weights to rank 0, one whole weight at a time.

        Every rank must exhaust the iterator. It yields only on rank 0.
        """
        order = {weight: number for number, weight in enumerate(table)}
        blocks = sorted((b for b in blocks if b.weight in order), key=lambda b: order[b.weight])
        catalogue = control.gather([(order[block.weight], block.region) for block in blocks])
        if control.rank != 0:
            # NCCL connects two ranks at their first message, and gives up after the store's
            # timeout, however long the group's is. Rank 0 may spend longer than that writing
            # earlier weights, so wait on the control group until it asks for this rank's.
            if blocks:
                control.receive(0)
            for block in blocks:
                dist.send(block.data.contiguous(), 0, control.weights_group)
            return
        holders: list[list[tuple[int, tuple[slice, ...]]]] = [[] for _ in table]
        for rank, listed in enumerate(catalogue):
            for number, region in listed:
                holders[number].append((rank, region))
        own = iter(blocks)
        sending_ranks = {0}
        for weight, pieces in zip(table, holders, strict=True):
            whole = Block.whole(weight, weight.dtype_in(dtype), local_device()).data
            assert sum(whole[region].numel() for _, region in pieces) == whole.numel(), weight.key
            for rank, region in pieces:
                if rank not in sending_ranks:
                    control.send("ready to receive", rank)
                    sending_ranks.add(rank)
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
        with fusing(self.kernels.fused):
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
