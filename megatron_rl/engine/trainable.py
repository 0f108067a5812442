"""A network with Megatron's DDP and optimizer: one update at a time."""

import functools
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.config import OptimizerConfig, ParallelConfig
from megatron_rl.engine.offload import MOMENTS
from megatron_rl.engine.optimizer import Optimizer
from megatron_rl.model.distributed.network import Head, Network
from megatron_rl.model.distributed.placement import Placement
from megatron_rl.model.lora.adapter import factor_weights, merged
from megatron_rl.model.microbatch import MicroBatch
from megatron_rl.model.weights import Block, Named, Weight
from megatron_rl.parallel.control import Control
from megatron_rl.parallel.sharding import finalize_gradients
from megatron_rl.runtime.errors import RunError

log = logging.getLogger(__name__)

MAX_NON_FINITE_IN_A_ROW = 5


@dataclass(frozen=True)
class Gradient:
    """What one update's forward and backward passes found. The same on every rank."""

    metric_sums: MetricSums
    loss: float
    norm: float
    kept_tokens: int

    @property
    def usable(self) -> bool:
        return self.kept_tokens > 0 and math.isfinite(self.norm)


class Trainable:
    """The policy or the critic. Every method is a collective."""

    def __init__(
        self, network: Network, config: OptimizerConfig, layout: ParallelConfig, control: Control
    ) -> None:
        self.network, self._control = network, control
        self.updates = 0
        """How many have been made. Skipped ones do not count."""
        self.scheduled: float = 0
        """The place in the learning-rate schedule: those, counted at today's number a step."""
        self._non_finite_in_a_row = 0
        # With one replica there is nothing to split, and gloo would still copy every weight twice.
        replicas = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        distributed = layout.distributed_optimizer and replicas > 1
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=True,
            overlap_param_gather=distributed,
            use_distributed_optimizer=distributed,
        )
        self._chunks = [
            DistributedDataParallel(network.config, ddp, stage, disable_bucketing=index > 0)
            for index, stage in enumerate(network.stages)
        ]
        for chunk in self._chunks:
            # A module waits for its own weights when it is called, and our heads call none.
            chunk.module.register_forward_hook(lambda *_, chunk=chunk: _finish_gathering(chunk))
        hold_back = [chunk.no_sync for chunk in self._chunks]
        network.config.no_sync_func = hold_back if len(hold_back) > 1 else hold_back[0]
        self.optimizer = Optimizer(self._chunks, config, network.kernels, distributed)

    def compute_gradient(
        self, batches: Sequence[MicroBatch], loss: Head, flat: Sequence[MicroBatch] = ()
    ) -> Gradient:
        """`loss` returns a `LossSum`. Leaves the gradient, divided by the global count.

        The gradient of `flat` is known to be 0, so they add only to the count and the metrics.
        """
        if not batches and not flat:
            return Gradient(MetricSums(), 0.0, 0.0, 0)
        flat_sums = self.network.predict(flat, loss)
        self.network.config.finalize_model_grads_func = functools.partial(
            finalize_gradients, flat_count=sum(each.count for each in flat_sums)
        )
        # With only flat ones the gradient stays 0, and Adam still takes its step on that.
        self.optimizer.zero_grad()
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
        parts = self.network.run_schedule(self._chunks, batches, loss, forward_only=False)
        parts += [each.metric_sums for each in flat_sums]
        parts += [each for batch in (*batches, *flat) for each in batch.layer_metrics.values()]
        norm = self.optimizer.gradient_norm()
        metric_sums = MetricSums.merged(self._control.all_gather(MetricSums.merged(parts)))
        metrics = metric_sums.metrics()
        kept = int(metrics["kept_tokens"])
        return Gradient(metric_sums, metrics["loss"], norm if kept else 0.0, kept)

    def apply(self, gradient: Gradient, lr: float) -> None:
        """A skipped update leaves the weights, Adam's state and the schedule as they were."""
        if gradient.usable:
            # Counted first, so that weights which are half updated never pass for the last step's.
            self.updates, self.scheduled = self.updates + 1, self.scheduled + 1
            self.optimizer.step(lr, gradient.norm)
            for bucket in itertools.chain(*map(_gathered_buckets, self._chunks)):
                bucket.param_gather_dispatched = False  # the next reader gathers it
            self._non_finite_in_a_row = 0
        elif gradient.kept_tokens == 0:
            log.warning("skipping an update: none of its tokens was kept")
        else:
            log.warning("skipping an update: its gradient is not finite")
            self._non_finite_in_a_row += 1
            if self._non_finite_in_a_row == MAX_NON_FINITE_IN_A_ROW:
                cause = f"the gradient was not finite in {MAX_NON_FINITE_IN_A_ROW} updates in a row"
                self._control.share(RunError(cause))

    def hf_weights(self) -> Named:
        """The model under Hugging Face's names, with any adapter merged. See `Network.gather`."""
        factors = dict(self.factors())
        yield from merged(self.unmerged_weights(), self.network.adapted, factors)

    def unmerged_weights(self) -> Named:
        """The model under Hugging Face's names, without any adapter. See `Network.gather`."""
        yield from self._gathered(self.network.architecture.weights)

    def factors(self) -> Named:
        """Those of the adapter, on the host. See `Network.gather`."""
        table = factor_weights(self.network.adapted)
        return ((name, each.cpu()) for name, each in (self._gathered(table) if table else ()))

    def hf_gradients(self) -> Named:
        """The last gradient of all that is trained. See `Network.gather`."""
        network = self.network
        blocks = self.optimizer.state_blocks(network.placements, "grad", main_only=True)
        return network.gather(network.trained, list(blocks), torch.float32, self._control)

    def state_blocks(self, main_only: bool) -> list[Block]:
        """The weights and the optimizer's state, as views to save from or load into."""
        local = self._current_placements()
        if self.network.adapted:  # `model.path` has the rest
            local = [each for each in local if each.parameter.requires_grad]
        blocks = [each.block() for each in local if not (main_only and any(each.replica))]
        has_masters = self.network.dtype != torch.float32
        for name in (*MOMENTS, "param") if has_masters else MOMENTS:
            blocks += self.optimizer.state_blocks(local, name, main_only)
        return blocks

    def resume_at(self, updates: int, scheduled: float) -> None:
        self.updates, self.scheduled = updates, scheduled
        self.optimizer.set_step(updates)

    def close(self) -> None:
        """Let the garbage collector free the model. It cannot be trained after this.

        DDP and the MoE layers hold autograd nodes, whose hooks refer back to DDP. Those cycles
        pass through C++, where Python's collector cannot follow them, so DDP is emptied.
        """
        for chunk in self._chunks:
            vars(chunk).clear()

    def _gathered(self, table: Sequence[Weight]) -> Named:
        main = [each.block() for each in self._current_placements() if not any(each.replica)]
        return self.network.gather(table, main, self.network.dtype, self._control)

    def _current_placements(self) -> list[Placement]:
        for chunk in self._chunks:
            _finish_gathering(chunk)
        return self.network.placements


def _finish_gathering(chunk: Any) -> None:
    """After an update each DP rank has only its own part of the new weights."""
    for bucket in _gathered_buckets(chunk):
        bucket.finish_param_sync()


def _gathered_buckets(chunk: Any) -> list[Any]:
    """In the order of the forward pass."""
    if not chunk.ddp_config.overlap_param_gather:
        return []
    return [*reversed(chunk.bucket_groups), *reversed(chunk.expert_parallel_bucket_groups)]
