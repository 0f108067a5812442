"""Collects what happens in one training step, and turns it into the step's metrics."""

import time
from collections.abc import Sequence
from statistics import fmean

from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.engine.train_engine import Role
from megatron_rl.engine.trainable import Gradient
from megatron_rl.monitor.throughput import throughput
from megatron_rl.orchestrator.stream import StepBatch

# Every step reports these, even if it made no update.
_IDLE_METRICS: dict[str, float] = {
    **dict.fromkeys(("loss", "grad_norm", "lr", "token_mask_ratio", "entropy", "clip_ratio"), 0.0),
    **dict.fromkeys(("trainable_tokens", "kept_tokens"), 0),
    **dict.fromkeys(("skipped_updates", "missing_rollout_logprobs"), 0),
}
_CRITIC_METRICS = ("loss", "grad_norm", "lr", "clip_ratio", "skipped_updates")


class StepRecord:
    """The timings and the optimizer updates of one step. Its clock starts when it is created."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._updates: dict[Role, list[tuple[Gradient, float]]] = {role: [] for role in Role}

    def start_training(self) -> None:
        """Note that the step's rollouts have arrived, and that the engine's work begins."""
        self._training_started = time.perf_counter()

    def add_update(self, gradient: Gradient, lr: float, role: Role = Role.POLICY) -> None:
        """Note one optimizer update of the policy or the critic, even if it was skipped."""
        self._updates[role].append((gradient, lr))

    def metrics(self, batch: StepBatch, world_size: int) -> dict[str, float]:
        """Return the step's metrics. Call it as soon as the step ends, since it stops the clock."""
        seconds = time.perf_counter() - self._training_started
        metrics = batch.metrics | update_metrics(self._updates[Role.POLICY])
        if self._updates[Role.CRITIC]:
            critic = update_metrics(self._updates[Role.CRITIC])
            metrics |= {f"critic/{name}": critic[name] for name in _CRITIC_METRICS}
        metrics["time_rollout"] = self._training_started - self._started
        metrics["time_train"] = seconds
        return metrics | throughput(metrics["computed_tokens"], batch.flops, seconds, world_size)

    def ratio_histogram(self) -> list[int] | None:
        """Return the histogram of importance ratios between trainer and sampler, or None."""
        return _sums(self._updates[Role.POLICY]).histogram_counts("is_ratio")


def update_metrics(updates: Sequence[tuple[Gradient, float]]) -> dict[str, float]:
    """Return the metrics of a step's updates, given each one's gradient and learning rate."""
    if not updates:
        return dict(_IDLE_METRICS)
    gradients, rates = zip(*updates, strict=True)
    means = {
        "loss": fmean(gradient.loss for gradient in gradients),
        "grad_norm": fmean(gradient.norm for gradient in gradients),
        "lr": fmean(rates),
        "skipped_updates": sum(not gradient.usable for gradient in gradients),
    }
    return _IDLE_METRICS | _sums(updates).metrics() | means


def _sums(updates: Sequence[tuple[Gradient, float]]) -> MetricSums:
    return MetricSums.merged(gradient.metric_sums for gradient, _ in updates)
