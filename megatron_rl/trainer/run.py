"""A run's parts: put together in the order that finds mistakes soonest, saved, and resumed."""

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from megatron_rl.batching.rules import packing_rules
from megatron_rl.batching.step_plan import ReplicaBatch
from megatron_rl.checkpoint import atomic
from megatron_rl.checkpoint.hf import write_model
from megatron_rl.checkpoint.manifest import Manifest
from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.checkpoint.store import CheckpointStore, protect_finished_run
from megatron_rl.config import Config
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
from megatron_rl.trainer.engines import connect_engine
from megatron_rl.trainer.learner import Learner
from megatron_rl.trainer.loader import Loader
from megatron_rl.trainer.parts import RunParts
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
        rules = packing_rules(config, model, control.size, torch.cuda.is_available())
        self.loader = OnRankZero(
            control,
            lambda: stack.enter_context(
                contextlib.closing(Loader(config, model, self._source.hf_assets, rules))
            ),
        )
        folder = config.output_dir / "checkpoints"
        self._checkpoints = CheckpointStore(
            folder, config.checkpoint.keep, self._source.hf_assets, control
        )
        newest = self._checkpoints.newest()
        control.on_rank_zero(lambda: protect_finished_run(config.output_dir))

        stack.enter_context(model_parallel(config.parallel, control))
        parts = RunParts(config, control, self.loader, self._source, model, kernels.dtype, rules)
        self._engine = connect_engine(parts, stack)
        self.steps = self.loader.call(Loader.planned_steps)
        weights = control.on_all_ranks(lambda: self._source.weights(control.rank, control.size))
        self.learner = Learner(config, model, kernels, weights, control, self.steps)
        self.step = self._saved_step = 0
        """Steps completed."""
        self._published: int | None = None
        self._sync_seconds = 0.0
        if newest is not None:
            self._resume(newest)
        self.finished = self.step >= self.steps or self.loader.call(Loader.exhausted)
        if not self.finished:
            self._engine.check(self.learner, self.step)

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

    def publish(self) -> None:
        """Send the present weights out, and start every step that they are new enough for."""
        if self._published != self.step and not self.finished:
            self._sync_engine()
            last = self.step + 1 + self.config.rollout.max_staleness
            self.loader.call(Loader.order_steps, min(last, self.steps))
            self._published = self.step

    def next_batch(self) -> ReplicaBatch:
        """Wait for the next step's rollouts, and take this replica's part."""
        with self.saving_on_failure():
            self.publish()
            self._engine.wait(self.learner, self.step)
            self._engine.rest()
            return self.loader.scatter(Loader.next_step)

    def take_sync_seconds(self) -> float:
        """What sending weights has cost the trainer since this was last called."""
        seconds, self._sync_seconds = self._sync_seconds, 0.0
        return seconds

    def evaluate(self) -> dict[str, float]:
        self._sync_engine()
        self.loader.call(Loader.order_evaluation, self.step)
        self._engine.wait(self.learner, self.step)
        metrics = self.loader.call(Loader.evaluation)
        self.progress.say(f"held-out reward after {self.step} steps: {metrics['reward_mean']:.3f}")
        return metrics

    @contextlib.contextmanager
    def saving_on_failure(self, unreported: dict[str, float] | None = None) -> Iterator[None]:
        """For work between steps. The ranks can still save, if all of them know of the error."""
        try:
            yield
        except Exception as error:
            if error is self.control.shared_failure:
                if unreported:
                    self.report(unreported)
                self.save()
            raise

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

    def _sync_engine(self) -> None:
        started = time.perf_counter()
        self._engine.sync(self.learner, self.step)
        self._sync_seconds += time.perf_counter() - started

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
        self.loader.call(Loader.seek, progress["step"], progress["data_position"])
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
