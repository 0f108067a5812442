"""The models of a run, and the passes that one step makes through them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
from torch import Tensor

from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.objective import LossSum, Objective, PolicyTokens
from megatron_rl.batching.step_plan import Columns, RankValues, ReplicaBatch
from megatron_rl.batching.trace import Traced
from megatron_rl.checkpoint.source import Weights
from megatron_rl.config import Config, OptimizerConfig
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.balancing import LoadBalancing
from megatron_rl.model.gpt import TreeGPTModel
from megatron_rl.model.layers import Kernels
from megatron_rl.model.microbatch import MicroBatch
from megatron_rl.model.network import Head, Network
from megatron_rl.model.optimizer import learning_rate
from megatron_rl.model.trainable import Gradient, Trainable
from megatron_rl.model.weights import Block
from megatron_rl.parallel.control import Control

# What a step reports when no pass was made.
IDLE_METRICS: dict[str, float] = {
    **dict.fromkeys(("loss", "grad_norm", "lr", "token_mask_ratio", "entropy", "clip_ratio"), 0.0),
    **dict.fromkeys(("trainable_tokens", "kept_tokens"), 0),
    **dict.fromkeys(("skipped_updates", "missing_rollout_logprobs"), 0),
}


class Trained(NamedTuple):
    metrics: dict[str, float] = IDLE_METRICS
    ratio_histogram: list[int] | None = None


class LocalUpdate(NamedTuple):
    batches: list[MicroBatch]
    count_per_token: float


def to_device(batch: ReplicaBatch) -> list[LocalUpdate]:
    return [LocalUpdate(list(map(MicroBatch, packs)), ratio) for packs, ratio in batch]


class Learner:
    """The policy, and the reference and the critic if the config needs them."""

    def __init__(
        self,
        config: Config,
        model: Architecture,
        kernels: Kernels,
        weights: Weights,
        control: Control,
    ) -> None:
        self._config, self._control = config, control
        self._objective = Objective(
            config.loss, config.off_policy_correction, config.rollout.max_new_tokens
        )

        def load(architecture: Architecture) -> Network:
            network = Network(config, architecture, kernels)
            blocks = network.blocks()
            if architecture.value_head:
                blocks = [
                    block for block in blocks if not block.weight.key.startswith("output_layer.")
                ]
            control.on_all_ranks(lambda: weights.read(blocks))
            return network

        self.policy = Trainable(load(model), config.optimizer, config.parallel, control)
        self.reference = load(model) if config.loss.kl_coef else None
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
            return stage.scores(hidden, batch, temperature).logprobs

        return self._report(self.policy.network, updates, head)

    def add_columns(self, updates: Sequence[LocalUpdate], columns: Columns) -> None:
        batches = (batch for update in updates for batch in update.batches)
        for batch, own in zip(batches, columns, strict=True):
            batch.add_columns(own)

    def train_critic(self, updates: Sequence[LocalUpdate], steps: int) -> dict[str, float]:
        critic = self.critic
        assert critic is not None
        metrics, _ = self._train(
            critic,
            updates,
            lambda update: critic.compute_gradient(update.batches, self._value_loss),
            self._config.critic.optimizer,
            steps,
        )
        names = ("loss", "grad_norm", "lr", "clip_ratio", "skipped_updates")
        return {f"critic/{name}": metrics[name] for name in names}

    def train_policy(self, updates: Sequence[LocalUpdate], steps: int) -> Trained:
        """`steps` are the whole run's, over which the learning rate falls."""
        # The first update's own logprobs are the old ones, so it needs no pass for them.
        self._predict(self.policy.network, updates[1:], "old_logprobs", self._logprobs)
        if self.reference is not None:
            self._predict(self.reference, updates, "ref_logprobs", self._logprobs)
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
        return self.policy.compute_gradient(update.batches, self._policy_loss)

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

    def _predict(
        self, network: Network, updates: Sequence[LocalUpdate], name: str, head: Head
    ) -> None:
        for batches, _ in updates:
            for batch, result in zip(batches, network.predict(batches, head), strict=False):
                batch.columns[name] = result

    def _report(self, network: Network, updates: Sequence[LocalUpdate], head: Head) -> RankValues:
        self._predict(network, updates, "values", head)
        batches = (b for update in updates for b in update.batches if "values" in b.columns)
        packs = [(batch.owned_in_pack, batch.columns["values"].cpu().numpy()) for batch in batches]
        return RankValues(self._control.replica, packs)

    def _logprobs(self, stage: TreeGPTModel, hidden: Tensor, batch: MicroBatch) -> Tensor:
        return stage.scores(hidden, batch, self._config.rollout.temperature).logprobs

    def _policy_loss(self, stage: TreeGPTModel, hidden: Tensor, batch: MicroBatch) -> LossSum:
        logprobs, entropy, _ = stage.scores(hidden, batch, self._config.rollout.temperature)
        columns = batch.columns
        tokens = PolicyTokens(
            logprobs=logprobs,
            entropy=entropy,
            advantages=columns["advantages"],
            old_logprobs=columns.get("old_logprobs"),
            rollout_logprobs=columns.get("rollout_logprobs"),
            ref_logprobs=columns.get("ref_logprobs"),
        )
        observe = partial(columns.__setitem__, "observed") if len(batch.traced) else None
        return self._objective.policy(tokens, batch.shard, observe)

    def _value_loss(self, stage: TreeGPTModel, hidden: Tensor, batch: MicroBatch) -> LossSum:
        old, returns = batch.columns["values"], batch.columns["returns"]
        clip = self._config.critic.value_clip
        return self._objective.value(stage.values(hidden, batch), old, returns, clip, batch.shard)
