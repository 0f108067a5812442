"""Estimate the time of a training step on H100s from the model's shape, to rank parallel layouts.

Kernels are priced by `roofline.py`, as in the rehearsal, which checks this estimate against the
kernels that a step really launches. Communication is assumed to overlap with nothing, experts to be
evenly loaded, and all samples to have the same length. No cluster has checked any of it.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from megatron_rl.config import Config, ParallelConfig
from megatron_rl.engine import roofline
from megatron_rl.engine.memory import MemoryEstimator
from megatron_rl.engine.roofline import H100, Kernel
from megatron_rl.engine.stages import LayerKind, Stage
from megatron_rl.engine.uniform_packing import MicroBatches, SampleLengths, replica_micro_batches
from megatron_rl.model.families.deepseek_v3 import LatentAttention
from megatron_rl.model.ops.attention import FLASH_WIDTHS
from megatron_rl.model.protocols import Recurrent
from megatron_rl.model.shapes import Attention, Experts, Layer

# The constants below summarize the rehearsal's traces of a layer's forward and backward pass.
# The kernels between the matrix products move this many elements for each that the layer saves.
TRAFFIC_PER_SAVED_ELEMENT = 4
# Those kernels take this many launches in a dense layer, and more with experts or a recurrence.
LAUNCHES = 14
EXPERT_LAUNCHES = 25
RECURRENT_LAUNCHES = 35
# LoRA's thin products are bound by memory or by launching, and add this much of each.
LORA_TRAFFIC_PER_SAVED_ELEMENT = 4
LORA_LAUNCHES = 50
# Context parallelism reorders what a mixer exchanges, with this many strided copies and launches.
CONTEXT_COPIES = 6
CONTEXT_LAUNCHES = 13
# Each micro-batch writes an expert's gradient, reads it, and adds it to the float32 buffer.
EXPERT_GRADIENT_BYTES = 2 + 2 + 8
# An indexer writes each head's float32 score, applies the ReLU in place, and reads it again.
BYTES_PER_INDEX_SCORE = 16
# The output layer writes and reads each logit this many times in all.
TRAFFIC_PER_LOGIT = 9
# An update clears and scales the float32 gradients, and then Adam reads and writes its state.
GRADIENT_BYTES = 12
ADAM_BYTES = 44


class _Seconds(NamedTuple):
    """A rank's time for one micro-batch, in one layer or in several."""

    forward: float = 0.0
    backward: float = 0.0
    forward_sending: float = 0.0
    backward_sending: float = 0.0

    def plus(self, other: "_Seconds", times: float = 1) -> "_Seconds":
        """Return these seconds with `other` added `times` times."""
        return _Seconds(*(mine + times * added for mine, added in zip(self, other, strict=True)))


class SpeedEstimator:
    """Estimates the step time of one run, in as many layouts as the caller asks for.

    Args:
        memory: The run's memory estimator, which knows the sizes of its models and activations.
        lengths: The lengths that every sample is taken to have.
        gpus_per_node: The number of consecutive ranks that NVLink connects.
    """

    def __init__(self, memory: MemoryEstimator, lengths: SampleLengths, gpus_per_node: int) -> None:
        self._memory = memory
        self._lengths = lengths
        self._gpus_per_node = gpus_per_node
        self._model = memory.policy.architecture
        self._itemsize = memory.itemsize
        is_half = memory.itemsize == 2
        self._product_rate = roofline.BFLOAT16_FLOPS if is_half else roofline.FLOAT32_FLOPS
        self._attention_rate = roofline.ATTENTION_FLOPS if is_half else roofline.FLOAT32_FLOPS
        # A teacher's forward pass counts as this many of the policy's.
        self._teacher_passes = 0.0
        if memory.teacher:
            teacher_work, _ = memory.teacher.architecture.multiply_adds()
            self._teacher_passes = teacher_work / self._model.multiply_adds()[0]

    def estimate(self, config: Config, world_size: int) -> dict[str, float]:
        """Estimate the seconds that `world_size` ranks take to train on one step's samples.

        Returns:
            The seconds for "compute", "recomputation", "communication", "pipeline bubble" and
            "optimizer", which add up to the step. The first three are for the slowest stage.
        """
        layout = config.parallel
        updates = config.train.minibatches
        batches = replica_micro_batches(config, self._model, self._lengths, world_size)
        stages = list(dict.fromkeys(self._memory.policy.stages(layout)))
        by_stage: list[dict[str, float]] = [defaultdict(float) for _ in stages]
        longest_micro_batch = 0.0
        for batch in batches:
            by_kind = {kind: self._layer(kind, layout, batch) for kind in self._memory.policy.kinds}
            for stage, totals in zip(stages, by_stage, strict=True):
                passes = self._passes(config, world_size, stage, by_kind, batch)
                for name, seconds in passes.items():
                    totals[name] += seconds * batch.number
                longest_micro_batch = max(longest_micro_batch, sum(passes.values()))

        parts = dict(max(by_stage, key=lambda totals: sum(totals.values())))
        # While the pipeline fills and drains, a rank waits for one virtual stage of each other.
        waits = (layout.pipeline - 1) / layout.virtual_pipeline
        parts["pipeline bubble"] = waits * longest_micro_batch
        parts["communication"] += max(self._sync(config, world_size, stage) for stage in stages)
        parts["optimizer"] = max(self._update(config, world_size, stage) for stage in stages)
        return {name: seconds * updates for name, seconds in parts.items()}

    def _passes(
        self,
        config: Config,
        world_size: int,
        stage: Stage,
        by_kind: dict[LayerKind, _Seconds],
        batch: MicroBatches,
    ) -> dict[str, float]:
        """Return a stage's seconds for all passes of all models over one micro-batch."""
        layout = config.parallel
        layers = _Seconds()
        for kind, count in stage.layers:
            layers = layers.plus(by_kind[kind], count)
        whole = layers.plus(self._between_stages(layout, world_size, batch))
        if stage.is_last and not batch.are_trunks:
            whole = whole.plus(self._output_layer(layout, batch))

        trained = 1 + config.has_critic
        # The critic's values, the reference, the teacher, and the old logprobs of all updates but
        # the first each take one more forward pass.
        forward = trained + config.has_critic + self._memory.needs_reference + self._teacher_passes
        if not config.loss.compares_pairs:
            forward += 1 - 1 / config.train.minibatches
        if batch.are_trunks:  # A first pass keeps the keys and values for the responses.
            forward += trained
        recomputed = trained * (layout.recompute == "full")
        return {
            "compute": forward * whole.forward + trained * whole.backward,
            "recomputation": recomputed * (layers.forward + layers.forward_sending),
            "communication": forward * whole.forward_sending + trained * whole.backward_sending,
        }

    def _layer(self, kind: LayerKind, layout: ParallelConfig, batch: MicroBatches) -> _Seconds:
        """Return a rank's time for one micro-batch in one layer."""
        layer = kind.shape
        tokens = batch.positions / layout.context
        experts = layer.mlp if isinstance(layer.mlp, Experts) else None
        routed_share = experts.per_token / experts.count if experts else 0
        dense = kind.weights.by_tensor + kind.weights.replicated
        active = dense + routed_share * kind.weights.by_tensor_and_expert
        held = kind.weights.on_rank(layout)
        read = held.total - kind.weights.looked_up / layout.tensor
        products = self._products(tokens * active / layout.tensor, read, launches=4)

        launches = LAUNCHES + EXPERT_LAUNCHES * bool(experts)
        launches += RECURRENT_LAUNCHES * isinstance(layer.mixer, Recurrent)
        traffic = TRAFFIC_PER_SAVED_ELEMENT
        if self._memory.policy.has_lora:
            launches += LORA_LAUNCHES
            traffic += LORA_TRAFFIC_PER_SAVED_ELEMENT
        elements = traffic * tokens * self._memory.saved_elements(layer, layout)
        # The launch-bound kernels are not the same ones as the memory-bound, so their times add up.
        others = elements * self._itemsize / H100.bytes_per_second
        others += launches * roofline.LAUNCH_SECONDS
        if layout.context > 1:
            copied = 2 * CONTEXT_COPIES * self._context_bytes(layer, layout, batch)
            others += copied / roofline.STRIDED_BYTES_PER_SECOND
            others += CONTEXT_LAUNCHES * roofline.LAUNCH_SECONDS

        if self._memory.policy.has_lora:  # A frozen matrix needs no gradient.
            backward = products
        else:
            backward = 2 * products + EXPERT_GRADIENT_BYTES * held.experts / H100.bytes_per_second
        seconds = _Seconds(products + others / 3, backward + others * 2 / 3)
        if isinstance(layer.mixer, Attention):
            seconds = seconds.plus(self._attention(layer.mixer, layout, batch))
        return seconds.plus(self._layer_sending(layer, layout, batch))

    def _products(self, multiply_adds: float, weights: float, launches: int) -> float:
        """Return the seconds for matrix products that read this many weights."""
        traffic = weights * self._itemsize
        kernel = Kernel("products", "", traffic, 2 * multiply_adds, self._product_rate, launches)
        return kernel.seconds(H100)

    def _attention(self, shape: Attention, layout: ParallelConfig, batch: MicroBatches) -> _Seconds:
        def pairs(length: int) -> float:
            seen = min(length, shape.window or length)
            return seen * (length - seen / 2)

        in_prompt = pairs(self._lengths.prompt)
        in_response = pairs(self._lengths.total) - in_prompt
        keys = batch.prompts * in_prompt + batch.responses * in_response
        flops = 2 * keys * shape.multiply_adds()[1] / (layout.tensor * layout.context)
        forward = flops / self._attention_rate
        if (indexer := shape.indexer) and not indexer.chooses_all(self._lengths.total):
            # The kernel visits nearly all blocks of keys, and the backward pass attends once more.
            scores = keys / indexer.block_size * indexer.heads / (layout.tensor * layout.context)
            choosing = BYTES_PER_INDEX_SCORE * scores / H100.bytes_per_second
            return _Seconds(forward + choosing * (not indexer.is_shared), forward * 9 / 2)
        # For the forward pass's two products, the causal kernel's backward pass makes five, and
        # FlexAttention's makes seven.
        is_plain = not (shape.window or shape.sinks) and shape.head_dim == shape.value_dim
        fits_kernel = shape.head_dim in FLASH_WIDTHS and self._itemsize == 2
        is_one_sequence = batch.prompts == 1 and batch.responses <= 1
        is_causal = is_plain and fits_kernel and is_one_sequence and layout.context == 1
        return _Seconds(forward, forward * (5 if is_causal else 7) / 2)

    def _output_layer(self, layout: ParallelConfig, batch: MicroBatches) -> _Seconds:
        targets = batch.responses * self._lengths.response / layout.context
        vocab = self._model.vocab / layout.tensor
        weights = vocab * self._model.hidden
        product = self._products(targets * weights, weights, launches=math.ceil(vocab / 8192))
        others = TRAFFIC_PER_LOGIT * targets * vocab * self._itemsize / H100.bytes_per_second
        # The backward pass computes the logits again.
        backward_products = 2 if self._memory.policy.has_lora else 3
        return _Seconds(product + others / 3, backward_products * product + others * 2 / 3)

    def _layer_sending(self, layer: Layer, layout: ParallelConfig, batch: MicroBatches) -> _Seconds:
        """Return the time of a layer's collectives for one micro-batch."""
        tokens = batch.positions / layout.context
        tensor = layout.tensor
        states = tokens * self._model.hidden * self._itemsize
        experts = layer.mlp if isinstance(layer.mlp, Experts) else None
        # The mixer and a dense MLP each gather their input and reduce-scatter their output. The
        # backward pass does the reverse, and gathers the input again.
        blocks = len(layer.parts) - bool(experts and not experts.shared)
        gather = blocks * self._ring(states, tensor, stride=1)
        exchange = self._all_to_all if isinstance(layer.mixer, Recurrent) else self._ring
        both_ways = exchange(self._context_bytes(layer, layout, batch), layout.context, tensor)
        if experts:
            row_bytes = (experts.latent or self._model.hidden) * self._itemsize
            rows = experts.per_token * tokens * row_bytes / tensor
            if self._memory.slices_experts(experts, layout):
                both_ways += 2 * self._all_to_all(rows, layout.expert, stride=tensor)
                both_ways += 2 * self._ring(rows * tensor, tensor, stride=1)
            else:
                both_ways += 2 * self._all_to_all(rows, layout.expert * tensor, stride=1)
        return _Seconds(0, 0, 2 * gather + both_ways, 3 * gather + both_ways)

    def _context_bytes(self, layer: Layer, layout: ParallelConfig, batch: MicroBatches) -> float:
        """Return the size of what a mixer exchanges with context-parallel ranks in one pass."""
        mixer = layer.mixer
        if isinstance(mixer, Recurrent):  # It trades positions for heads, and back.
            (_, channels), (heads, _, value_width) = mixer.state_shapes()
            tokens = batch.positions / layout.context
            return tokens * (channels + heads * value_width) / layout.tensor * self._itemsize
        if not isinstance(mixer, Attention):
            return 0
        # Attention gathers the keys and values of all positions, including those of a trunk.
        positions = batch.positions + (0 if batch.prompts else self._lengths.prompt)
        kv_heads = mixer.heads if isinstance(mixer, LatentAttention) else mixer.kv_heads
        width = math.ceil(kv_heads / layout.tensor) * (mixer.head_dim + mixer.value_dim)
        return positions * width * self._itemsize

    def _between_stages(
        self, layout: ParallelConfig, world_size: int, batch: MicroBatches
    ) -> _Seconds:
        """Return the time in which a rank passes a micro-batch on from all its virtual stages."""
        if layout.pipeline == 1:
            return _Seconds()
        kinds = self._memory.policy.kinds
        width = max(self._memory.output_elements(kind.shape, layout) for kind in kinds)
        size = batch.positions / layout.context * width * self._itemsize
        is_one_node = world_size <= self._gpus_per_node
        rate = (
            roofline.NVLINK_BYTES_PER_SECOND if is_one_node else roofline.NETWORK_BYTES_PER_SECOND
        )
        seconds = layout.virtual_pipeline * (size / rate + roofline.LAUNCH_SECONDS)
        return _Seconds(0, 0, seconds, seconds)

    def _sync(self, config: Config, world_size: int, stage: Stage) -> float:
        """Return the seconds in which data-parallel ranks sum gradients and share new weights."""
        layout = config.parallel
        replicas = world_size // (layout.tensor * layout.pipeline)
        # Float32 gradients are reduce-scattered. Then the weights are gathered, or the gradients.
        itemsize = 4 + (self._itemsize if layout.distributed_optimizer else 4)
        seconds = 0.0
        for (total, experts), _ in self._memory.trained_models(config, stage):
            seconds += self._ring((total - experts) * itemsize, replicas, layout.tensor)
            stride = layout.tensor * layout.expert
            seconds += self._ring(experts * itemsize, replicas // layout.expert, stride)
        return seconds

    def _update(self, config: Config, world_size: int, stage: Stage) -> float:
        """Return the seconds of one optimizer update, with the copies of an offloaded state."""
        seconds = 0.0
        for parameters, optimizer in self._memory.trained_models(config, stage):
            optimized = parameters.optimized(config.parallel, world_size)
            traffic = GRADIENT_BYTES * parameters.total + ADAM_BYTES * optimized
            seconds += traffic / H100.bytes_per_second
            if optimizer.offload:  # The state goes to the GPU and back, one after the other.
                state = optimized * self._memory.optimizer_itemsize
                seconds += 2 * state / roofline.HOST_BYTES_PER_SECOND
        return seconds

    def _ring(self, size: float, ranks: int, stride: int) -> float:
        """Return the seconds to all-gather or reduce-scatter `size` bytes in all.

        The group has `ranks` members, whose numbers are `stride` apart.
        """
        if ranks == 1 or not size:
            return 0.0
        rate = roofline.NVLINK_BYTES_PER_SECOND
        if (in_node := self._members_in_node(ranks, stride)) < ranks:
            # NCCL runs a ring through the network adapter of each member.
            rate = min(rate, in_node * roofline.NETWORK_BYTES_PER_SECOND)
        return size * (ranks - 1) / ranks / rate + roofline.LAUNCH_SECONDS

    def _all_to_all(self, size: float, ranks: int, stride: int) -> float:
        """Return the seconds in which each rank spreads `size` bytes evenly over its group."""
        if ranks == 1:
            return 0.0
        in_node = self._members_in_node(ranks, stride)
        within = (in_node - 1) / roofline.NVLINK_BYTES_PER_SECOND
        between = (ranks - in_node) / roofline.NETWORK_BYTES_PER_SECOND
        return size / ranks * max(within, between) + roofline.LAUNCH_SECONDS

    def _members_in_node(self, ranks: int, stride: int) -> int:
        return min(max(self._gpus_per_node // stride, 1), ranks)
