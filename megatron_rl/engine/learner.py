"""The models of a run, and the passes that one step makes through them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.objective import LossSum, Objective, PolicyTokens
from megatron_rl.batching.step_plan import Columns, RankValues, ReplicaBatch
from megatron_rl.batching.trace import Traced
from megatron_rl.checkpoint.source import Weights
from megatron_rl.config import Config, OptimizerConfig
from megatron_rl.engine.optimizer import learning_rate
from megatron_rl.engine.teacher import LocalTeacher
from megatron_rl.engine.trainable import Gradient, Trainable
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.distributed.gpt import TargetScores, TreeGPTModel
from megatron_rl.model.distributed.network import Head, Network
from megatron_rl.model.kernels import Kernels
from megatron_rl.model.layers.balancing import LoadBalancing
from megatron_rl.model.layers.replay import replay_routes, routing_freely
from megatron_rl.model.lora.adapter import Adapter
from megatron_rl.model.microbatch import MicroBatch
from megatron_rl.model.weights import Block
from megatron_rl.parallel.control import Control
from megatron_rl.parallel.sharding import count_by_prompt

# What a step reports when no pass was made.
IDLE_METRICS: dict[str, float] = {
    **dict.fromkeys(("loss", "grad_norm", "lr", "token_mask_ratio", "entropy", "clip_ratio"), 0.0),
    **dict.fromkeys(("trainable_tokens", "kept_tokens"), 0),
    **dict.fromkeys(("skipped_updates", "missing_rollout_logprobs"), 0),
}


class Trained(NamedTuple):
    """What a step's updates of the policy report."""

    metrics: dict[str, float] = IDLE_METRICS
    ratio_histogram: list[int] | None = None


@dataclass
class LocalUpdate:
    """An `Update`, on the device."""

    batches: list[MicroBatch]
    with_backward: int
    count_per_token: float
    groups: int
    has_old_logprobs: bool = False


def to_device(batch: ReplicaBatch, end_ids: Sequence[int] = ()) -> list[LocalUpdate]:
    """Spell out each pack, and put this rank's part of it on its device."""
    on_device = partial(MicroBatch, end_ids=end_ids)
    return [
        LocalUpdate(list(map(on_device, packs)), with_backward, count_per_token, groups)
        for packs, with_backward, count_per_token, groups in batch
    ]


class Learner:
    """The policy, and the reference, the teacher and the critic if the config needs them."""

    def __init__(
        self,
        config: Config,
        objective: Objective,
        model: Architecture,
        kernels: Kernels,
        weights: Weights,
        control: Control,
        teacher: LocalTeacher | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        self._config, self._objective, self._control = config, objective, control

        def load(architecture: Architecture) -> Network:
            network = _filled(Network(config, architecture, kernels), weights, control)
            if adapter:
                network.adapt(adapter)
            return network

        self.policy = Trainable(load(model), config.optimizer, config.parallel, control)
        if config.rollout.replay_routing:
            replay_routes(self.policy.network.stages, model.route_shape.dense_layers)
        self._frozen: dict[str, Network] = {}
        """By the column that their logprobs go to."""
        if objective.needs_reference:
            self._frozen["ref_logprobs"] = self.policy.network if adapter else load(model)
        if teacher is not None:
            network = Network(
                teacher.config, teacher.model, Kernels.choose(teacher.config, teacher.model)
            )
            own = control.on_all_ranks(
                lambda: teacher.source.weights(teacher.model, control.rank, control.size)
            )
            self._frozen["teacher_logprobs"] = _filled(network, own, control)
        self.critic = None
        if config.has_critic:
            self.critic = Trainable(
                load(model.as_critic()), config.critic.optimizer, config.parallel, control
            )
        self._balancing = (
            LoadBalancing(self.policy.network.stages) if config.loss.moe_aux_coef else None
        )

    def values(self, updates: Sequence[LocalUpdate]) -> RankValues:
        """The critic's values at the start of the step."""
        assert self.critic is not None
        return self._report(self.critic.network, updates, TreeGPTModel.values)

    def logprobs(self, updates: Sequence[LocalUpdate], temperature: float) -> RankValues:
        def head(stage: TreeGPTModel, hidden: Tensor, batch: MicroBatch) -> Tensor:
            return stage.scores(hidden, batch, temperature).as_sampled

        return self._report(self.policy.network, updates, head)

    def add_columns(self, updates: Sequence[LocalUpdate], columns: Columns) -> None:
        batches = (batch for update in updates for batch in update.batches)
        for batch, own in zip(batches, columns, strict=True):
            batch.add_columns(own)

    def train_critic(self, updates: Sequence[LocalUpdate], steps: int) -> dict[str, float]:
        assert self.critic is not None
        metrics, _ = self._train(
            self.critic, updates, self._value_gradient, self._config.critic.optimizer, steps
        )
        names = ("loss", "grad_norm", "lr", "clip_ratio", "skipped_updates")
        return {f"critic/{name}": metrics[name] for name in names}

    def train_policy(self, updates: Sequence[LocalUpdate], steps: int) -> Trained:
        """`steps` are the whole run's, over which the learning rate falls."""
        # The first update's own logprobs are the old ones, so it needs no pass for them.
        self._add_old_logprobs(updates[1:])
        for name, network in self._frozen.items():
            with network.as_at_the_start(), routing_freely(b for u in updates for b in u.batches):
                for batch, scores in _predict(network, updates, self._scores):
                    is_teacher = name == "teacher_logprobs"
                    batch.columns[name] = scores.with_ends_merged if is_teacher else scores.logprobs
        steps -= self._config.critic.warmup_steps
        return self._train(
            self.policy, updates, self.policy_gradient, self._config.optimizer, steps
        )

    def traced(self, updates: Sequence[LocalUpdate]) -> Traced:
        """What the loss computed for the tokens that the report shows."""
        batches = [b for update in updates for b in update.batches if "observed" in b.columns]
        slots = [np.zeros(0, np.int64), *(batch.trace_slots for batch in batches)]
        rows = [np.zeros((0, 4)), *(b.columns["observed"].cpu().numpy()[b.traced] for b in batches)]
        return np.concatenate(slots), np.concatenate(rows)

    def policy_gradient(self, update: LocalUpdate) -> Gradient:
        if self._balancing is not None:
            # Cancels the division by the count that every gradient goes through.
            self._balancing.scale = self._config.loss.moe_aux_coef * update.count_per_token
        self._count_by_prompt(update, after_masks=self._objective.masks_change_the_count)
        cut = update.with_backward
        trained, flat = update.batches[:cut], update.batches[cut:]
        gradient = self.policy.compute_gradient(trained, self._policy_loss, flat)
        if error := self._objective.term.non_finite_error(gradient.metric_sums):
            self._control.share(error)
        return gradient

    def trainables(self) -> dict[str, Trainable]:
        """By their prefix in a checkpoint."""
        return {"": self.policy} | ({"critic.": self.critic} if self.critic else {})

    def updates_made(self) -> int:
        return sum(trainable.updates for trainable in self.trainables().values())

    def state_blocks(self, main_only: bool) -> list[Block]:
        return [
            replace(block, prefix=prefix + block.prefix)
            for prefix, trainable in self.trainables().items()
            for block in trainable.state_blocks(main_only)
        ]

    def _train(
        self,
        trainable: Trainable,
        updates: Sequence[LocalUpdate],
        differentiate: Callable[[LocalUpdate], Gradient],
        optimizer: OptimizerConfig,
        steps: int,
    ) -> Trained:
        gradients, rates = [], []
        for update in updates:
            rates.append(
                learning_rate(optimizer, trainable.scheduled, steps, self._config.train.minibatches)
            )
            gradients.append(differentiate(update))
            trainable.apply(gradients[-1], rates[-1])
        metric_sums = MetricSums.merged(gradient.metric_sums for gradient in gradients)
        metrics = (
            IDLE_METRICS
            | metric_sums.metrics()
            | {
                "loss": fmean(gradient.loss for gradient in gradients),
                "grad_norm": fmean(gradient.norm for gradient in gradients),
                "lr": fmean(rates),
                "skipped_updates": sum(not gradient.usable for gradient in gradients),
            }
        )
        return Trained(metrics, metric_sums.counts_of("is_ratio"))

    def _count_by_prompt(self, update: LocalUpdate, after_masks: bool) -> None:
        """`prompt_mean` weighs a token by its whole group's, so those are counted beforehand."""
        batches = update.batches
        if self._config.loss.reduction != "prompt_mean" or not batches:
            return
        if after_masks and not update.has_old_logprobs:
            self._add_old_logprobs([update])
        counted = []
        for batch in batches if self.policy.network.stages[-1].post_process else ():
            kept, columns = batch.shard.trainable, batch.columns
            if after_masks:
                logprobs = columns["old_logprobs"], columns.get("rollout_logprobs")
                kept = self._objective.kept(*logprobs, batch.shard)
            counted.append(kept)
        counts = count_by_prompt([batch.group for batch in batches], counted, update.groups)
        for batch, prompts in zip(batches, counts, strict=True):
            batch.shard = replace(batch.shard, prompts=prompts)

    def _add_old_logprobs(self, updates: Sequence[LocalUpdate]) -> None:
        for batch, scores in _predict(self.policy.network, updates, self._scores):
            batch.columns["old_logprobs"] = scores.as_sampled
            batch.columns["old_whole_logprobs"] = scores.with_ends_merged
        for update in updates:
            update.has_old_logprobs = True

    def _report(self, network: Network, updates: Sequence[LocalUpdate], head: Head) -> RankValues:
        packs = []
        for batch, values in _predict(network, updates, head):
            batch.columns["values"] = values
            packs.append((batch.owned_in_pack, values.cpu().numpy()))
        return RankValues(self._control.replica, packs)

    def _scores(self, stage: TreeGPTModel, hidden: Tensor, batch: MicroBatch) -> TargetScores:
        return stage.scores(hidden, batch, self._config.rollout.temperature)

    def _policy_loss(self, stage: TreeGPTModel, hidden: Tensor, batch: MicroBatch) -> LossSum:
        scores, columns = self._scores(stage, hidden, batch), batch.columns
        tokens = PolicyTokens(
            logprobs=scores.as_sampled,
            whole_logprobs=scores.logprobs,
            entropy=scores.entropy,
            advantages=columns["advantages"],
            **{"old_whole_logprobs": scores.with_ends_merged}
            | {name: each for name, each in columns.items() if name.endswith("_logprobs")},
        )
        observe = partial(columns.__setitem__, "observed") if len(batch.traced) else None
        return self._objective.policy(tokens, batch.shard, observe)

    def _value_gradient(self, update: LocalUpdate) -> Gradient:
        assert self.critic is not None
        self._count_by_prompt(update, after_masks=False)
        return self.critic.compute_gradient(update.batches, self._value_loss)

    def _value_loss(self, stage: TreeGPTModel, hidden: Tensor, batch: MicroBatch) -> LossSum:
        old, returns = batch.columns["values"], batch.columns["returns"]
        clip = self._config.critic.value_clip
        return self._objective.value(stage.values(hidden, batch), old, returns, clip, batch.shard)


def _filled(network: Network, weights: Weights, control: Control) -> Network:
    """A value head stays at 0."""
    blocks = [each.block() for each in network.placements if not each.weight.is_value_head]
    control.on_all_ranks(lambda: weights.read(blocks))
    return network


def _predict(
    network: Network, updates: Sequence[LocalUpdate], head: Head
) -> list[tuple[MicroBatch, Any]]:
    """Forward passes. Only the last stage has results."""
    return [
        pair
        for update in updates
        for pair in zip(update.batches, network.predict(update.batches, head), strict=False)
    ]
