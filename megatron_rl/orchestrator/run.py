"""A run's parts: put together in the order that finds mistakes soonest, saved, and resumed."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from rich.console import Console

from megatron_rl.algorithms.objective import objective_of
from megatron_rl.batching.rules import packing_rules
from megatron_rl.batching.step_plan import ReplicaBatch
from megatron_rl.checkpoint.frozen import describe_frozen, refuse_other_frozen
from megatron_rl.checkpoint.manifest import Manifest
from megatron_rl.checkpoint.peft import with_adapters_template
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.checkpoint.store import CheckpointStore
from megatron_rl.config import Config
from megatron_rl.engine.exporter import Exporter, Occasion
from megatron_rl.engine.learner import Learner
from megatron_rl.engine.model_files import find_adapter, find_model
from megatron_rl.engine.preflight import preflight
from megatron_rl.engine.starting_weights import check_starting_weights
from megatron_rl.engine.teacher import LocalTeacher
from megatron_rl.model.distributed.transformer_config import transformer_config
from megatron_rl.model.kernels import Kernels
from megatron_rl.model.layout import check_fit, describe
from megatron_rl.monitor.progress import Progress
from megatron_rl.monitor.record import RunRecord
from megatron_rl.monitor.trackers import check_trackers
from megatron_rl.orchestrator.changes import (
    describe_changes,
    refuse_another_adapter,
    settings_in_folder,
    settings_of,
)
from megatron_rl.orchestrator.engines import connect_engine
from megatron_rl.orchestrator.loader import Loader
from megatron_rl.orchestrator.parts import RunParts
from megatron_rl.orchestrator.run_folder import check_output_dir, claimed
from megatron_rl.orchestrator.stopping import StopRequests, start_of_job
from megatron_rl.parallel.control import Control, OnRankZero
from megatron_rl.parallel.watchdog import Watchdog
from megatron_rl.parallel.world import joined_job, local_device, model_parallel
from megatron_rl.rollout.evaluation import Scores
from megatron_rl.runtime.errors import UserError, forget_warnings

log = logging.getLogger(__name__)


class Run:
    """Every method is a collective."""

    def __init__(
        self, config: Config, control: Control, watchdog: Watchdog, stack: contextlib.ExitStack
    ) -> None:
        self.config, self.control, self.watchdog = config, control, watchdog
        started = start_of_job()
        control.on_rank_zero(lambda: check_trackers(config.trackers))
        self._source = find_model(config.model.path, control)
        model = self._model = control.on_all_ranks(self._source.architecture)
        adapter, adapter_folder = find_adapter(config, model, control)
        config = self.config = with_adapters_template(
            config, self._source.hf_assets, adapter_folder
        )
        self._lora = adapter.lora if adapter else None
        control.on_all_ranks(lambda: check_fit(config, model, control.size))
        kernels = control.on_all_ranks(lambda: Kernels.choose(config, model))
        control.on_all_ranks(lambda: transformer_config(config, model, kernels))
        objective = control.on_all_ranks(lambda: objective_of(config, local_device()))
        teacher = self._find_teacher()
        rules = packing_rules(config, model, control.size, torch.cuda.is_available())
        self.loader = OnRankZero(
            control,
            lambda: stack.enter_context(
                contextlib.closing(Loader(config, model, self._source.hf_assets, rules))
            ),
        )
        self.end_ids = self.loader.call(Loader.meet_teacher, teacher.facts if teacher else None)
        """In distillation, the tokens that all count as the same end of a response."""
        template = self.loader.call(Loader.extended_template)
        self._side_files = control.on_rank_zero(
            lambda: SideFiles.of(self._source.hf_assets, config, self.end_ids, template)
        )
        control.on_rank_zero(lambda: check_output_dir(config))
        control.on_rank_zero(lambda: stack.enter_context(claimed(config.output_dir)))
        folder = config.output_dir / "checkpoints"
        self._checkpoints = CheckpointStore(folder, config.checkpoint.keep, self._source, control)
        newest = self._resumed_from = self._checkpoints.newest()

        weights = control.on_all_ranks(
            lambda: self._source.weights(model, control.rank, control.size)
        )
        self._starts = check_starting_weights(config, model, weights, adapter, newest, control)

        stack.enter_context(model_parallel(config.parallel, control))
        # Before the servers and the model take the GPUs' memory.
        preflight_summary = preflight(config, model, self._lora, kernels, control)
        parts = RunParts(config, control, self.loader, self._source, model, kernels.dtype, rules)
        parts = parts._replace(teacher=teacher.model if teacher else None, lora=self._lora)
        self._exporter = Exporter(parts, self._side_files, adapter_folder)
        self._engine = connect_engine(parts, stack)
        self.learner = Learner(
            config, objective, model, kernels, weights, control, teacher, adapter
        )
        if lora := self._lora:
            self._frozen = control.on_rank_zero(
                lambda: describe_frozen(self._source, weights, model, lora)
            )
        self.step = self._saved_step = self._position = 0
        """Steps completed."""
        self._unreported: dict[str, float] = {}
        """The last step's metrics, until they are written."""
        self._published: int | None = None
        self._sync_seconds = 0.0
        if newest is not None:
            self._resume(newest)
        self._data = self.loader.call(Loader.describe_data)
        self.steps = self.loader.call(Loader.planned_steps, self.step, self._position)
        self._first_step, self._updates_at_step = self.step, self.learner.updates_made()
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
        self.progress.say(describe(config, model, control.size, self._lora))
        self.progress.say(f"{local_device().type}: {kernels}, {self.learner.policy.optimizer}")
        if preflight_summary:
            self.progress.say(preflight_summary)
        if self._lora and self._engine.summary:
            self.progress.say(self._engine.summary)
        if newest is not None:
            self.progress.say(f"resumed from {newest}")
        if self.finished:
            self.progress.say("this run is finished: raise train.steps, or change output_dir")
        self.stop = stack.enter_context(
            StopRequests(config.output_dir, config.train.max_minutes, started, control)
        )

    @property
    def finished(self) -> bool:
        return self.step >= self.steps

    def publish(self) -> None:
        """Send the present weights out, and start every step that they are new enough for."""
        if self._published != self.step and not self.finished:
            self._sync_engine()
            last = self.step + 1 + self.config.rollout.max_staleness
            self.loader.call(Loader.order_steps, min(last, self.steps))
            self._published = self.step

    def next_batch(self) -> ReplicaBatch:
        """Wait for the next step's rollouts, and take this replica's part."""
        self.publish()
        self._engine.wait(self.learner.policy, self.step)
        self._engine.rest()
        return self.loader.scatter(Loader.next_step)

    def complete_step(self, metrics: dict[str, float], position: int, planned_steps: int) -> None:
        """From here until the next update, the run can be saved."""
        self.step, self._position, self.steps = self.step + 1, position, planned_steps
        self._unreported, self._updates_at_step = metrics, self.learner.updates_made()

    def take_sync_seconds(self) -> float:
        """What sending weights has cost the trainer since this was last called."""
        seconds, self._sync_seconds = self._sync_seconds, 0.0
        return seconds

    def evaluate(self) -> Scores:
        """The episodes go to `evals/`."""
        self._sync_engine()
        path = self.config.output_dir / "evals" / f"step_{self.step}.jsonl"
        self.loader.call(Loader.order_evaluation, self.step, self._position, path)
        self._engine.wait(self.learner.policy, self.step)
        scores = self.loader.call(Loader.evaluation)
        means = [f"{name} {each['reward_mean']:.3f}".strip() for name, each in scores.items()]
        self.progress.say(f"held-out reward after {self.step} steps: {', '.join(means)}")
        return scores

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """The ranks can still save if all know of the error, and no step is half applied."""
        try:
            yield
        except Exception as error:
            in_step = self.control.size == 1 or error is self.control.shared_failure
            if in_step and self.learner.updates_made() == self._updates_at_step:
                with _failing_with_a_warning():
                    if self._unreported:
                        self.report(self._unreported)
                with _failing_with_a_warning():
                    self.save()
                self.control.shared_failure = error
            raise

    def report(self, metrics: dict[str, float]) -> None:
        self._unreported = {}
        self._record.call(RunRecord.append, metrics)
        self.progress.show(metrics, self.steps)

    def save(self) -> None:
        """A step is tried once."""
        if not self.config.checkpoint.every or self.step == self._saved_step:
            return
        self._saved_step, trainables = self.step, self.learner.trainables()
        progress = {
            "step": self.step,
            "data_position": self._position,
            "data": self._data,
            "updates": {prefix: each.updates for prefix, each in trainables.items()},
            "scheduled": {prefix: each.scheduled for prefix, each in trainables.items()},
            "settings": settings_of(self.config),
            "starting_weights": self._starts,
        }
        if self._lora:
            progress |= {"lora": asdict(self._lora), "frozen": self._frozen}
        blocks = self.learner.state_blocks(main_only=True)
        self._checkpoints.save(self.step, blocks, self._model, progress, self._side_files)
        self.progress.say(f"saved step {self.step}")

    def export(self, is_final: bool) -> None:
        """Write the present model for Transformers, and any adapter for PEFT."""
        resumed_from = self._resumed_from if self.step == self._first_step else None
        occasion = Occasion(self.step, is_final, resumed_from)
        self._exporter.export(self.learner.policy, occasion, self.progress.say)

    def _find_teacher(self) -> LocalTeacher | None:
        config, control = self.config, self.control
        if config.distillation.teacher_model is None:
            return None
        source = find_model(config.distillation.teacher_model, control)
        return control.on_all_ranks(
            lambda: LocalTeacher.check(source, config, self._source, control.size)
        )

    def _sync_engine(self) -> None:
        started = time.perf_counter()
        self._engine.sync(self.learner.policy, self.step)
        self._sync_seconds += time.perf_counter() - started

    def _resume(self, folder: Path) -> None:
        progress = self.control.on_rank_zero(lambda: Manifest.read(folder).progress)
        trainables = self.learner.trainables()
        if set(trainables) - set(progress["updates"]):
            raise UserError(f"{folder} has no critic to resume: start PPO in a new output_dir")
        refuse_another_adapter(folder, progress.get("lora"), self._lora)
        if self._lora:
            refuse_other_frozen(folder, progress["frozen"], self._frozen)
        self._checkpoints.load(folder, self.learner.state_blocks(main_only=False))
        self.step = self._saved_step = progress["step"]
        self._position, saved_data = progress["data_position"], progress.get("data", {})
        self.loader.call(Loader.seek, self.step, self._position, saved_data)

        before = progress["settings"]
        if "train.minibatches" not in before:  # version 1
            output_dir = self.config.output_dir
            before = self.control.on_rank_zero(lambda: settings_in_folder(output_dir)) | before
        # The schedule keeps its place among the steps, however many updates one now has.
        minibatches = self.config.train.minibatches
        for prefix, trainable in trainables.items():
            scheduled = progress.get("scheduled", progress["updates"])[prefix] * minibatches
            scheduled /= before.get("train.minibatches", minibatches)
            trainable.resume_at(
                progress["updates"][prefix], min(scheduled, self.step * minibatches)
            )

        changes = list(describe_changes(before, settings_of(self.config)))
        if saved_data and saved_data != (data := self.loader.call(Loader.describe_data)):
            changes.append(
                f"the data, as the model sees it, has changed: it had {saved_data['groups']:,} "
                f"groups and has {data['groups']:,}, of which {self._position:,} count as used"
            )
        if changes and self.control.rank == 0:
            log.warning("\n  ".join(["resuming with these changes:", *changes]))


@contextlib.contextmanager
def _failing_with_a_warning() -> Iterator[None]:
    """So that a rescue which fails does not hide what it was to rescue from."""
    try:
        yield
    except Exception as error:
        log.warning(f"after the error below, this failed too: {error}")


@contextlib.contextmanager
def open_run(config: Config) -> Iterator[Run]:
    """Join the job and set a run up, on every rank. All that it started ends with the block."""
    forget_warnings()
    with (
        joined_job() as control,
        contextlib.ExitStack() as stack,
        Watchdog(control, config.train.stall_timeout) as watchdog,
    ):
        yield Run(config, control, watchdog, stack)
