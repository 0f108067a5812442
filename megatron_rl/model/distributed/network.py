"""A model spread over the ranks: its pipeline stages, its weights and its passes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.distributed.feature_exchange import FeatureExchange
from megatron_rl.model.distributed.gpt import TreeGPTModel
from megatron_rl.model.distributed.image_encoder import ImageEncoder, TrainedImageEncoder
from megatron_rl.model.distributed.transformer_config import transformer_config
from megatron_rl.model.kernels import Kernels
from megatron_rl.model.layout import stage_output_widths
from megatron_rl.model.lora.adapter import AdaptedMatrix, Adapter, factor_weights
from megatron_rl.model.lora.layers import LoraFactors
from megatron_rl.model.microbatch import MicroBatch
from megatron_rl.model.parameter_slices import ParameterSlice, parameter_slices
from megatron_rl.model.shapes import is_plain_swiglu
from megatron_rl.model.vision.encoder import FrozenTower
from megatron_rl.model.weights import Block, NamedTensors, Weight
from megatron_rl.parallel.control import Control
from megatron_rl.parallel.pipeline import KnownShapeCommunicator
from megatron_rl.parallel.world import local_device, virtual_stages
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.fusion import fusing

OutputHead = Callable[[TreeGPTModel, Tensor, MicroBatch], Any]
"""`OutputHead` is a function that the last pipeline stage applies to its hidden states."""


class Network:
    """This rank's part of one model, such as the policy, the critic or the reference model.

    Every rank must construct it. The parameters start as zeros. To load them, fill the block of
    each entry in `parameter_slices`. If the model has a vision tower, call `add_tower` first.
    """

    def __init__(self, config: Config, model: Architecture, kernels: Kernels) -> None:
        self.architecture = model
        self.kernels = kernels
        self.dtype = kernels.dtype
        self.config = transformer_config(config, model, kernels)
        virtual = virtual_stages(config.parallel)
        vp_stages: Sequence[int | None] = range(virtual) if virtual else [None]
        self._stage_widths = stage_output_widths(model, config.parallel, self.dtype.itemsize)
        self.stages = [
            TreeGPTModel(self.config, model, config.parallel, kernels, stage) for stage in vp_stages
        ]
        """`stages` holds this rank's pipeline stage, or several with a virtual pipeline."""
        self.parameter_slices = list(parameter_slices(self.stages, model))
        """`parameter_slices` locates this rank's parameters in the unsharded weights."""
        self.trained = [weight for weight in model.weights if not weight.is_fixed]
        """`trained` lists the weights that get a gradient, on any rank."""
        self.adapted: list[AdaptedMatrix] = []
        self._factors: list[LoraFactors] = []
        self._encoder: ImageEncoder | None = None

    @property
    def trained_encoder(self) -> TrainedImageEncoder | None:
        """Return the encoder with this rank's copy of the vision tower, if that is trained."""
        return self._encoder if isinstance(self._encoder, TrainedImageEncoder) else None

    def add_tower(self, frozen: FrozenTower, kept_patches: int, control: Control) -> None:
        """Let the model read images, through the frozen tower or through a trained one of its own.

        Args:
            frozen: The tower in the model's folder.
            kept_patches: The number of patches whose activations a trained tower may keep.
            control: The job's ranks.
        """
        model = self.architecture
        assert model.vision is not None
        levels = model.vision.levels
        reads_features = any(
            stage.pre_process or any(layer.layer_number < levels for layer in stage.decoder.layers)
            for stage in self.stages
        )
        like = torch.empty(0, levels, model.hidden, dtype=self.dtype, device=local_device())
        exchange = FeatureExchange(control, reads_features, like)
        if not model.trains_tower:
            self._encoder = ImageEncoder(frozen, exchange, control)
            return
        encoder = TrainedImageEncoder(
            model,
            self.dtype,
            kept_patches,
            self.config.sequence_parallel,
            frozen,
            exchange,
            control,
        )
        self.parameter_slices += encoder.parameter_slices()
        self._encoder = encoder

    def adapt(self, adapter: Adapter) -> None:
        """Freeze every weight except a value head, and add the adapter's trainable factors."""
        model = self.architecture
        self.adapted = adapter.lora.table(model)
        value_head = [weight for weight in self.trained if weight.is_value_head]
        self.trained = factor_weights(self.adapted) + value_head
        slices_by_weight: dict[Weight, list[ParameterSlice]] = {}
        for parameter_slice in self.parameter_slices:
            parameter_slice.parameter.requires_grad_(parameter_slice.weight in value_head)
            slices_by_weight.setdefault(parameter_slice.weight, []).append(parameter_slice)
        towers: list[Any] = [self.trained_encoder.tower] if self.trained_encoder else []
        module_by_parameter = {
            getattr(module, "weight", None): module
            for part in self.stages + towers
            for module in part.modules()
        }
        # A layer's experts are many matrices in the weight table, but one module on this rank.
        matrices_by_module: dict[Any, list[tuple[AdaptedMatrix, list[ParameterSlice]]]] = {}
        for adapted in self.adapted:
            if slices := slices_by_weight.get(adapted.base):
                module = module_by_parameter[slices[0].parameter]
                matrices_by_module.setdefault(module, []).append((adapted, slices))
        for module, matrices in matrices_by_module.items():
            factors = LoraFactors(module, matrices)
            self._factors.append(factors)
            factor_slices = list(factors.parameter_slices())
            self.parameter_slices += factor_slices
            adapter.read(factor_slice.block() for factor_slice in factor_slices)
            if not adapter.is_fresh:
                factors.initial = factors.a.detach().clone(), factors.b.detach().clone()
        for stage in self.stages:
            for layer in stage.decoder.layers:
                shape = model.layers[layer.layer_number - 1].mlp
                if is_plain_swiglu(shape) and hasattr(layer.mlp.linear_fc2, "factors"):
                    layer.mlp.linear_fc2.factors.recompute_swiglu_of(layer.mlp.linear_fc1)

    @contextlib.contextmanager
    def using_initial_adapter(self) -> Iterator[None]:
        """Compute with the LoRA adapter that the run began with, within this context.

        A fresh adapter began as zero, so the model is then the base model. This is how a LoRA run
        gets its reference model without a second copy of the weights.
        """
        for factors in self._factors:
            factors.uses_initial = True
        try:
            yield
        finally:
            for factors in self._factors:
                factors.uses_initial = False

    def gather(
        self, table: Sequence[Weight], blocks: Sequence[Block], dtype: torch.dtype, control: Control
    ) -> NamedTensors:
        """Assemble sharded weights on rank 0, one at a time, and yield their Hugging Face tensors.

        This is a collective. Every rank must exhaust the iterator, but it yields only on rank 0.

        Args:
            table: The weights to assemble, in order.
            blocks: This rank's pieces. Over all ranks, they must cover each weight exactly once.
            dtype: The dtype of the blocks and of the result. A weight may have its own.
            control: The job's channel for messages between ranks.
        """
        order = {weight: number for number, weight in enumerate(table)}
        blocks = [block for block in blocks if block.weight in order]
        blocks.sort(key=lambda block: order[block.weight])
        # Rank 0 learns which regions each rank will send, and in what order.
        regions_by_rank = control.gather([(order[block.weight], block.region) for block in blocks])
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
        for rank, regions in enumerate(regions_by_rank):
            for number, region in regions:
                holders[number].append((rank, region))
        local_blocks = iter(blocks)
        sending_ranks = {0}
        for weight, pieces in zip(table, holders, strict=True):
            tensor = Block.empty(weight, weight.dtype_in(dtype), local_device()).data
            assert sum(tensor[region].numel() for _, region in pieces) == tensor.numel(), weight.key
            for rank, region in pieces:
                if rank not in sending_ranks:
                    control.send("ready to receive", rank)
                    sending_ranks.add(rank)
                if rank == 0:
                    piece = next(local_blocks).data
                else:
                    piece = tensor.new_empty(tensor[region].shape)
                    dist.recv(piece, rank, control.weights_group)
                tensor[region] = piece
            yield from weight.split(tensor)

    @torch.no_grad()
    def predict(self, batches: Sequence[MicroBatch], head: OutputHead) -> list[Any]:
        """Run forward passes without gradients, and apply `head` to each micro-batch's output.

        Returns:
            The result of `head` for each micro-batch on the last pipeline stage, and an empty list
            on the other stages.
        """
        # A trunk has no targets, so `head` can be given a filler's output for it.
        originals = {batch.filler or batch: batch for batch in batches}

        def as_loss(stage: TreeGPTModel, hidden: Tensor, batch: MicroBatch) -> Any:
            return hidden.new_zeros(()), 0, head(stage, hidden, originals[batch])

        return self.run_schedule(self.stages, list(originals), as_loss, forward_only=True)

    def run_schedule(
        self,
        chunks: Sequence[Any],
        batches: Sequence[MicroBatch],
        head: OutputHead,
        forward_only: bool,
    ) -> list[Any]:
        """Run the micro-batches through Megatron's pipeline schedule. This is a collective.

        Args:
            chunks: This rank's pipeline stages, wrapped in DDP if there is a backward pass.
            batches: The micro-batches.
            head: The loss function. It returns a sum of losses, a count of tokens, and any value to
                collect.
            forward_only: Whether to skip the backward passes.

        Returns:
            The collected value for each micro-batch on the last pipeline stage, and an empty list
            on the other stages.
        """
        if not batches:
            return []
        if images := batches[0].update_images:
            if self._encoder is None:
                raise UserError(
                    "the samples have images, and a model of the run has no vision tower"
                )
            images.features = self._encoder.features(images)

        has_pipeline = self.config.pipeline_model_parallel_size > 1
        losses: list[Tensor] = []

        def forward_step(iterator: Iterator[MicroBatch], chunk: Any) -> tuple[Tensor, Any]:
            # Older versions of Megatron still hold the last loss, and so its spent autograd graph.
            # On a CPU, the graph's many small nodes would keep freed activations from being reused.
            if losses:
                losses.pop().detach_()
            batch = next(iterator)
            stage = getattr(chunk, "module", chunk)
            return chunk(batch), functools.partial(loss_of, stage, batch)

        def loss_of(stage: TreeGPTModel, batch: MicroBatch, hidden: Tensor) -> Any:
            outputs = head(stage, hidden, batch)
            if not has_pipeline:  # In a pipeline, the backward pass may come after further passes.
                losses.append(outputs[0])
            return outputs

        pipeline = {}
        if has_pipeline:
            pipeline = {
                "p2p_communicator": KnownShapeCommunicator(
                    self.config, [batch.size for batch in batches], self._stage_widths
                ),
                "pg_collection": self.stages[0].pg_collection,
            }
        with fusing(self.kernels.fused):
            results = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(batches) for _ in chunks],
                model=list(chunks),
                num_microbatches=len(batches),
                seq_length=batches[0].size,
                micro_batch_size=1,
                forward_only=forward_only,
                **pipeline,
            )
        if images:
            images.features = None
        return results
