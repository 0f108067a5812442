"""Estimate the device memory that the fullest rank needs for training.

The estimate counts the tensors that the torch layers keep on a GPU, and assumes evenly loaded
experts. The CUDA context, NCCL's buffers and allocator fragmentation come on top. `make rehearse`
checks the estimate against a traced step.
"""

from typing import NamedTuple

from megatron_rl.algorithms.policy_term import policy_term
from megatron_rl.batching.rules import packing_rules
from megatron_rl.batching.trunks import branch_budget
from megatron_rl.config import Config, OptimizerConfig, ParallelConfig
from megatron_rl.engine.image_memory import ImageLoad, ImageMemory
from megatron_rl.engine.stages import CountedModel, RankParameters, Stage
from megatron_rl.engine.trunk_memory import trunk_bytes
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.kernels import may_use_transformer_engine
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.model.ops.indexed_attention import QUERIES_PER_CHUNK
from megatron_rl.model.ops.key_choice import (
    CHOICE_BYTES,
    MAX_QUERIES_PER_CHOICE,
    choice_bytes_per_query,
)
from megatron_rl.model.shapes import Attention, Experts, Layer, is_plain_swiglu

# Tensors may fill this share of a GPU. The rest is for the CUDA context, NCCL's buffers, the
# buffers of a weight sync or an export, and fragmentation.
USABLE_SHARE = 0.85
# The output layer works on 8,192 vocabulary entries at a time. At its peak it holds three such
# tiles for each position: the logits, their gradient, and the next logits.
LOGIT_ELEMENTS_PER_TOKEN = 3 * 8192
# For each position and each of a teacher's top tokens, the output layer and the loss hold about
# this many bytes of ids, logits and gradients, and this many more for each tensor-parallel rank.
TOP_TOKEN_BYTES = 64
TOP_TOKEN_BYTES_PER_RANK = 16
# An MoE layer holds this many copies of its routed tokens while it sends them back.
ROUTED_COPIES = 4


class TrainedModel(NamedTuple):
    """One rank's part of the policy or of the critic, with the settings of its optimizer."""

    parameters: RankParameters
    optimizer: OptimizerConfig


class MemoryEstimator:
    """Estimates the training memory of one run, in as many layouts as the caller asks for.

    Args:
        config: The run's settings. Its layout and its offloading are not read.
        model: The policy's architecture.
        itemsize: The bytes in one weight or activation: 2 for bfloat16, and 4 for float32.
        teacher: The architecture of a distillation teacher that the ranks also hold.
        lora: The shape of the LoRA adapter, if one is trained.
        images: The run's images, if its data has shown them. Otherwise they may be assumed.
    """

    def __init__(
        self,
        config: Config,
        model: Architecture,
        itemsize: int,
        teacher: Architecture | None = None,
        lora: Lora | None = None,
        images: ImageLoad | None = None,
    ) -> None:
        images = images or ImageLoad.assumed(config, model)
        self._images = ImageMemory(model, images, itemsize) if images else None
        self.policy = CountedModel(model, lora)
        self.teacher = CountedModel(teacher) if teacher else None
        self.itemsize = itemsize
        # Adam keeps two float32 moments, and also master weights unless the model is float32.
        self.optimizer_itemsize = 8 if itemsize == 4 else 12
        self.needs_reference = config.loss.kl_coef > 0 or policy_term(config.loss).reads(
            "ref_logprobs"
        )
        self._hidden = model.hidden
        self._vocab = model.vocab
        # Megatron's dispatchers always slice the experts. A dry run cannot know whether the job's
        # nodes have Transformer Engine, which brings one of those, so it assumes that they do.
        dispatcher = config.model.megatron.get("moe_token_dispatcher_type", "alltoall")
        self._always_slices = may_use_transformer_engine(config, model) or dispatcher != "alltoall"

    def estimate(
        self, config: Config, world_size: int, tokens: int, prefix: int
    ) -> dict[str, float]:
        """Estimate the peak memory of a rank on the pipeline stage that needs the most.

        Args:
            config: The run's settings, with the layout and the offloading to estimate.
            world_size: The number of training ranks.
            tokens: The number of tokens in the largest micro-batch, before padding.
            prefix: The most tokens that samples can share, which may be kept as a trunk.

        Returns:
            The bytes for each use of memory, under labels such as "optimizer" and "activations".
        """
        rules = packing_rules(config, self.policy.architecture, world_size, gpu=True)
        return self._fullest(config, world_size, rules.padded(tokens), prefix)

    def between_steps(self, config: Config, world_size: int) -> float:
        """Return the most bytes that a rank keeps while it holds no activations."""
        return sum(self._fullest(config, world_size, positions=0, prefix=0).values())

    def trained_models(self, config: Config, stage: Stage) -> list[TrainedModel]:
        """Return a rank's part of the policy, and of the critic if the run has one."""
        optimizers = {False: config.optimizer}
        if config.has_critic:
            optimizers[True] = config.critic.optimizer
        experts = self.policy.architecture.experts
        if experts and not self.slices_experts(experts, config.parallel):
            stage = stage._replace(adapter=stage.adapter.with_whole_experts())
        return [
            TrainedModel(stage.trained(config.parallel, is_critic, self.policy.has_lora), optimizer)
            for is_critic, optimizer in optimizers.items()
        ]

    def slices_experts(self, experts: Experts, layout: ParallelConfig) -> bool:
        """Return whether each tensor-parallel rank holds a slice of every expert of its group."""
        return self._always_slices or not experts.can_stay_unsliced(layout.expert, layout.tensor)

    def saved_elements(self, layer: Layer, layout: ParallelConfig) -> float:
        """Return how many elements a layer saves for backward, per token of the context shard."""
        mixer = layer.mixer.activation_elements_per_token(layout) if layer.mixer else 0
        residual = layer.residual_elements(self._hidden) / _sequence_shards(layout)
        return residual + mixer + self._mlp_elements(layer, layout)

    def output_elements(self, layer: Layer, layout: ParallelConfig) -> float:
        """Return a rank's elements of a layer's output, per token of the context shard."""
        return layer.output_width(self._hidden, layout, self.itemsize) / _sequence_shards(layout)

    def _fullest(
        self, config: Config, world_size: int, positions: int, prefix: int
    ) -> dict[str, float]:
        layout = config.parallel
        stages = self.policy.stages(layout)
        teacher_stages = self.teacher.stages(layout) if self.teacher else [None] * len(stages)
        estimates = []
        previous = None
        for number, held in enumerate(zip(stages, teacher_stages, strict=True)):
            if held == previous:  # The stage before has the same layers, and more activations.
                continue
            previous = held
            stage, teacher_stage = held
            parts = self._parameter_bytes(config, world_size, stage)
            in_flight = _micro_batches_in_flight(layout, number)
            elements = self._activations(layout, stage, positions / layout.context, in_flight)
            parts["activations"] = elements * self.itemsize if positions else 0
            if kept := trunk_bytes(config, stage, prefix, in_flight, self.itemsize):
                # A trunk and its branches are smaller than a full micro-batch, which makes room.
                budget = branch_budget(prefix, config.train.micro_batch_tokens)
                tokens = max(prefix, budget, positions - prefix) / layout.context
                room = elements - self._activations(layout, stage, tokens, in_flight)
                if kept > room * self.itemsize:
                    parts["kept prefixes"] = kept - room * self.itemsize
            if images := self._images:
                if frozen_bytes := images.frozen_tower():
                    parts["frozen vision tower"] = frozen_bytes
                if positions:
                    parts["image features"] = images.features(config, world_size) * stage.is_first
                    tower = images.activations(config, world_size, parts["activations"])
                    parts["vision tower's activations"] = tower
            if teacher_stage:
                parts["teacher"] = teacher_stage.weights(layout).total * self.itemsize
            if config.distillation.top_k and stage.is_last and positions:
                parts["teacher's top tokens"] = self._top_token_bytes(config, world_size, positions)
            estimates.append(parts)
        return max(estimates, key=lambda parts: sum(parts.values()))

    def _top_token_bytes(self, config: Config, world_size: int, positions: int) -> float:
        """Return what top-k distillation adds on a rank of the last pipeline stage.

        The rank keeps an id and a logprob of each top token for its share of a whole step, in
        which every response is taken to be as long as it may be.
        """
        layout = config.parallel
        rollout = config.rollout
        k = min(config.distillation.top_k or 0, self._vocab)
        step_tokens = rollout.groups_per_step * rollout.group_size * config.longest_response
        kept = 8 * step_tokens / (world_size // layout.ranks_per_replica)
        scratch = (TOP_TOKEN_BYTES + TOP_TOKEN_BYTES_PER_RANK * layout.tensor) * positions
        return k * (kept + scratch) / layout.context

    def _parameter_bytes(self, config: Config, world_size: int, stage: Stage) -> dict[str, float]:
        """Return the bytes of weights, gradients and optimizer state on one rank, by label."""
        layout = config.parallel
        itemsize = self.itemsize
        trained = self.trained_models(config, stage)
        optimized = sum(
            parameters.optimized(layout, world_size)
            for parameters, optimizer in trained
            if not optimizer.offload
        )
        parts = {
            # Gradients are accumulated in float32.
            "weights and gradients": sum(model.parameters.total for model in trained)
            * (itemsize + 4),
            "optimizer": optimized * self.optimizer_itemsize,
        }
        if self.policy.has_lora:
            critic = stage.weights(layout, is_critic=True).total * config.has_critic
            parts["frozen weights"] = (stage.weights(layout).total + critic) * itemsize
        elif self.needs_reference:
            parts["reference model"] = stage.weights(layout).total * itemsize
        if config.rollout.source == "embedded" and stage.is_first:
            parts["embedded engine's weights"] = self.policy.parameter_count * itemsize
        return parts

    def _activations(
        self, layout: ParallelConfig, stage: Stage, tokens: float, in_flight: float
    ) -> float:
        """Return the peak elements of activations on a rank whose context shard has `tokens`.

        They are the tensors saved for the backward pass, plus the temporaries of one layer or of
        the output layer, whichever are larger.
        """
        recomputes = layout.recompute == "full"
        # Each virtual stage keeps the output that it has sent on, until its gradient comes back.
        widest = max(self.output_elements(kind.shape, layout) for kind, _ in stage.layers)
        saved = (layout.virtual_pipeline - stage.is_last) * widest
        scratch = (4 * self._hidden + LOGIT_ELEMENTS_PER_TOKEN) * tokens * stage.is_last
        for kind, count in stage.layers:
            layer = kind.shape
            elements = self.saved_elements(layer, layout)
            saved += count * (self.output_elements(layer, layout) if recomputes else elements)
            routed = self._routed_elements(layer, layout) * tokens
            # The gradient of the experts' gate and up matrices is built whole, and then added.
            gradient = 0 if self.policy.has_lora else kind.weights.on_rank(layout).experts * 2 / 3
            temporaries = max(
                ROUTED_COPIES * routed,
                routed + gradient,
                self._mlp_elements(layer, layout) * tokens,
                self._indexed_attention_elements(layer, layout, tokens),
            )
            scratch = max(scratch, elements * tokens * recomputes + temporaries)
        return (saved * in_flight + self._hidden) * tokens + scratch

    def _indexed_attention_elements(
        self, layer: Layer, layout: ParallelConfig, tokens: float
    ) -> float:
        """Return the temporaries of an indexer or of its attention, whichever are larger."""
        attention = layer.mixer
        if not isinstance(attention, Attention) or (indexer := attention.indexer) is None:
            return 0
        keys = tokens * layout.context
        per_query = choice_bytes_per_query(indexer.heads, int(keys) // indexer.block_size)
        queries = min(tokens / _sequence_shards(layout), MAX_QUERIES_PER_CHOICE)
        score_bytes = min(queries * per_query, CHOICE_BYTES["cuda"])
        # The backward pass sums the gradients of the keys and values in float32.
        kv_width = attention.key_and_value_elements(layout.tensor)
        mask_bytes = 4 * min(QUERIES_PER_CHUNK["cuda"], tokens)
        backward_bytes = keys * (mask_bytes + kv_width * (4 + 2 * self.itemsize))
        return max(score_bytes, backward_bytes) / self.itemsize

    def _mlp_elements(self, layer: Layer, layout: ParallelConfig) -> float:
        """Return how many elements a layer's MLP saves per token, with the experts' input rows."""
        if layer.mlp is None:
            return 0
        if self.policy.has_lora and is_plain_swiglu(layer.mlp):  # LoRA recomputes SwiGLU's output
            return 2 * layer.mlp.width / layout.tensor
        routed = self._routed_elements(layer, layout)
        return layer.mlp.activation_elements_per_token(layout) + routed

    def _routed_elements(self, layer: Layer, layout: ParallelConfig) -> float:
        """Return how many elements a rank's experts receive, per token of its context shard."""
        if not isinstance(experts := layer.mlp, Experts):
            return 0
        receivers = 1 if self.slices_experts(experts, layout) else layout.tensor
        return experts.per_token * (experts.latent or self._hidden) / receivers


def _sequence_shards(layout: ParallelConfig) -> int:
    return layout.tensor if layout.sequence_parallel else 1


def gpu_itemsize(config: Config) -> int:
    """Return the bytes in one weight or activation when the config runs on GPUs."""
    return 4 if config.model.dtype == "float32" else 2


def _micro_batches_in_flight(layout: ParallelConfig, stage: int) -> float:
    """Return the most micro-batches whose activations a pipeline rank holds at one time.

    With a virtual pipeline, a micro-batch that has passed only some of the rank's stages counts as
    a fraction.
    """
    ranks = layout.pipeline
    chunks = layout.virtual_pipeline
    later_ranks = ranks - stage - 1
    return later_ranks + 1 if chunks == 1 else (2 * later_ranks + (chunks - 1) * ranks + 1) / chunks
