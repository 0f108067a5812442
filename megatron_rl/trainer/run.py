"""A run's parts: put together in the order that finds mistakes soonest, saved, and resumed."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from megatron_rl.batching.rules import packing_rules
from megatron_rl.checkpoint import atomic
from megatron_rl.checkpoint.hf import write_model
from megatron_rl.checkpoint.manifest import Manifest
from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.checkpoint.store import CheckpointStore, protect_finished_run
from megatron_rl.config import Config
from megatron_rl.inference.embedded.engine import EmbeddedEngine
from megatron_rl.inference.engine import Engine
from megatron_rl.inference.servers.pool import ServerEngine
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.layers import Kernels
from megatron_rl.model.layout import check_fit, describe
from megatron_rl.model.transformer_config import transformer_config
from megatron_rl.monitor.progress import Progress
from megatron_rl.monitor.record import RunRecord
from megatron_rl.monitor.trackers import check_trackers
from megatron_rl.parallel.control import Control, OnRankZero
from megatron_rl.parallel.world import joined_job, local_device, model_parallel
from megatron_rl.runtime import launcher
from megatron_rl.runtime.errors import UserError
from megatron_rl.trainer.learner import Learner, to_device
from megatron_rl.trainer.loader import Loader
from megatron_rl.trainer.probe import Probe, probe_temperature
from megatron_rl.trainer.stopping import StopRequests

log = logging.getLogger(__name__)


class Run:
    """Every method is a collective."""

    def __init__(self, config: Config, control: Control, stack: contextlib.ExitStack) -> None:
        self.config, self.control = config, control
        control.on_rank_zero(lambda: check_trackers(config.trackers))
        self._source = find_model(config.model.path, control)
        model = control.on_all_ranks(lambda: Architecture.read(self._source.hf_assets))
        control.on_all_ranks(lambda: check_fit(config, model, control.size))
        kernels = Kernels.choose(config, model)
        control.on_all_ranks(lambda: transformer_config(config, model, kernels))
        self.loader = OnRankZero(
            control,
            lambda: stack.enter_context(contextlib.closing(self._start_loader(model, kernels))),
        )
        self.steps = self.loader.call(Loader.planned_steps)
        folder = config.output_dir / "checkpoints"
        self._checkpoints = CheckpointStore(
            folder, config.checkpoint.keep, self._source.hf_assets, control
        )
        newest = self._checkpoints.newest()
        control.on_rank_zero(lambda: protect_finished_run(config.output_dir))

        stack.enter_context(model_parallel(config.parallel, control))
        weights = control.on_all_ranks(lambda: self._source.weights(control.rank, control.size))
        self.learner = Learner(config, model, kernels, weights, control, self.steps)
        self.step = self._saved_step = 0
        """Steps completed."""
        self._engine_updates: int | None = None
        if newest is not None:
            self._resume(newest)
        self.finished = self.step >= self.steps or self.loader.call(Loader.exhausted)
        if config.uses_servers and not self.finished:
            self._probe_servers()

        self._record = OnRankZero(
            control,
            lambda: stack.enter_context(
                contextlib.closing(RunRecord(config, self.step, self.finished))
            ),
        )
        console = None if control.rank == 0 else Console(quiet=True, force_terminal=False)
        self.progress = stack.enter_context(Progress(self.step, self.steps, console))
        self.progress.say(describe(config, model, control.size))
        self.progress.say(f"{local_device().type}: {kernels}, {self.learner.policy.optimizer}")
        if newest is not None:
            self.progress.say(f"resumed from {newest}")
        if self.finished:
            self.progress.say("this run is finished: raise train.steps, or change output_dir")
        self.stop = stack.enter_context(
            StopRequests(config.output_dir, config.train.max_minutes, control)
        )

    def order_rollouts(self, first_step: int, count: int) -> None:
        """Ask for `count` steps from the present weights, unless some are still on their way."""
        if count and first_step <= self.steps and self.loader.call(Loader.idle):
            self.sync_engine()
            self.loader.call(Loader.order, first_step, count, self.step)

    def sync_engine(self) -> None:
        policy = self.learner.policy
        if self.config.rollout.source == "file" or self._engine_updates == policy.updates:
            return
        # The engine must be idle, so that no rollout mixes two versions of the weights.
        self.loader.call(Loader.await_orders)
        self.loader.consume(Loader.receive_weights, policy.hf_weights())
        self.loader.call(Loader.use_weights)
        self._engine_updates = policy.updates

    def evaluate(self) -> dict[str, float]:
        self.sync_engine()
        metrics = self.loader.call(Loader.evaluate, self.step)
        self.progress.say(f"held-out reward after {self.step} steps: {metrics['reward_mean']:.3f}")
        return metrics

    def report(self, metrics: dict[str, float]) -> None:
        self._record.call(RunRecord.append, metrics)
        self.progress.show(metrics)

    def save(self) -> None:
        if not self.config.checkpoint.every or self.step == self._saved_step:
            return
        progress = {
            "step": self.step,
            "data_position": self.loader.call(Loader.position),
            "updates": {prefix: each.updates for prefix, each in self.learner.trainables().items()},
            "settings": _identity(self.config),
        }
        self._checkpoints.save(self.step, self.learner.state_blocks(main_only=True), progress)
        self._saved_step = self.step
        self.progress.say(f"saved step {self.step}")

    def export(self, name: str = "hf") -> None:
        folder = self.config.output_dir / name

        def write(_: Any, tensors: Iterator[tuple[str, Tensor]]) -> None:
            with atomic.new_folder(folder) as partial:
                write_model(partial, tensors, self._source.hf_assets)

        self._record.consume(write, self.learner.policy.hf_weights())
        self.progress.say(f"the trained model is in {folder}")

    def _start_loader(self, model: Architecture, kernels: Kernels) -> Loader:
        config, hf_assets = self.config, self._source.hf_assets
        start_engine: Callable[[], Engine] = functools.partial(ServerEngine, config, hf_assets)
        if config.rollout.source == "embedded":
            start_engine = functools.partial(EmbeddedEngine, model, kernels.dtype, local_device())
        rules = packing_rules(config, model, self.control.size, torch.cuda.is_available())
        return Loader(config, model, hf_assets, rules, start_engine)

    def _probe_servers(self) -> None:
        self.sync_engine()
        probe = self.loader.derive(Loader.probe)
        updates = to_device(probe.scatter(Probe.replica_batches))
        tempered, untempered = (
            self.control.gather(self.learner.logprobs(updates, temperature))
            for temperature in (probe_temperature(self.config.rollout), 1.0)
        )
        probe.call(Probe.judge, tempered, untempered)

    def _resume(self, folder: Path) -> None:
        progress = self.control.on_rank_zero(lambda: Manifest.read(folder).progress)
        trainables = self.learner.trainables()
        if set(trainables) - set(progress["updates"]):
            raise UserError(f"{folder} has no critic to resume: start PPO in a new output_dir")
        for key, value in _identity(self.config).items():
            if (before := progress["settings"].get(key, value)) != value:
                log.warning(f"{key} was {before} and is now {value}, and yet the run resumes")
        self._checkpoints.load(folder, self.learner.state_blocks(main_only=False))
        for prefix, trainable in trainables.items():
            trainable.resume_at(progress["updates"][prefix])
        self.loader.call(Loader.seek, progress["data_position"])
        self.step = self._saved_step = progress["step"]


@contextlib.contextmanager
def open_run(config: Config) -> Iterator[Run]:
    with contextlib.ExitStack() as stack:
        yield Run(config, stack.enter_context(joined_job()), stack)


def find_model(name: str, control: Control, weights: bool = True) -> ModelSource:
    """One rank on each node downloads, while the others wait."""
    downloads = launcher.placement().local_rank == 0
    source = control.on_all_ranks(
        lambda: ModelSource.find(name, weights=weights) if downloads else None
    )
    return control.on_all_ranks(
        lambda: source or ModelSource.find(name, download=False, weights=weights)
    )


def _identity(config: Config) -> dict[str, Any]:
    """What gives a checkpoint its meaning."""
    return {
        "model.path": config.model.path,
        "seed": config.seed,
        "data.path": config.data.path,
        "data.shuffle": config.data.shuffle,
        "rollout.path": config.rollout.path,
    }
