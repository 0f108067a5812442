"""The state of a training run between its steps: its count, its metrics and its checkpoints."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_rl.batching.trace import TracedTokens
from megatron_rl.checkpoint.atomic import replace_file
from megatron_rl.checkpoint.exports import MODEL, name_for_step
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.config import Config
from megatron_rl.config.saved import settings_of
from megatron_rl.engine.profiling import StepProfiler
from megatron_rl.engine.train_engine import TrainEngine
from megatron_rl.inference.sampler import Sampler
from megatron_rl.monitor.progress import Progress
from megatron_rl.monitor.record import RunRecord
from megatron_rl.orchestrator.best_export import BestExport
from megatron_rl.orchestrator.exporter import Exporter
from megatron_rl.orchestrator.feeds import Place, trainer_state
from megatron_rl.orchestrator.held_out_loss import HeldOutLoss
from megatron_rl.orchestrator.loader import Loader
from megatron_rl.orchestrator.saver import Saver
from megatron_rl.orchestrator.signal_check import SignalCheck
from megatron_rl.orchestrator.step_record import StepRecord
from megatron_rl.orchestrator.stopping import StopRequests
from megatron_rl.orchestrator.stream import StepBatch
from megatron_rl.rollout.evaluation import Scores, as_metrics
from megatron_rl.runtime.ending import is_lost_peer

log = logging.getLogger(__name__)


@dataclass
class Run:
    """A training run on rank 0. `start_run` builds it, and `training_loop` takes its steps."""

    config: Config
    engine: TrainEngine
    sampler: Sampler
    loader: Loader
    held_out_loss: HeldOutLoss | None
    """The held-out rows of an SFT or DPO run. Any other run evaluates by sampling."""
    exporter: Exporter
    record: RunRecord
    progress: Progress
    profiler: StepProfiler
    stop_requests: StopRequests
    side_files: SideFiles
    """The model's config and tokenizer, which every checkpoint and export gets a copy of."""
    data: dict[str, Any]
    """The description of the data that checkpoints keep."""
    step: int
    """The number of completed steps."""
    place: Place
    """The place in the data after those steps. Steps that were only requested do not count."""
    resumed_from: Path | None
    """The run's own checkpoint that this start resumed from, until it completes a step."""

    def __post_init__(self) -> None:
        self._saver = Saver(
            self.config.checkpoint, self.engine, self.side_files, self.progress.say, self.step
        )
        self._signal_check = SignalCheck(self.config.rollout.max_empty_steps)
        self._updates_after_step = self.engine.all_updates
        self._initial_metrics: dict[str, float] = {}
        self._unreported: dict[str, float] = {}
        self._sync_seconds = 0.0
        self._checkpoint_seconds = 0.0
        self._gpu = torch.cuda.current_device() if torch.cuda.is_available() else -1
        self._last_metrics: dict[str, float] = {}
        self._write_skipped_export()
        self._best = BestExport(self.config, self.exporter, self.progress.say, self.resumed_from)

    @property
    def total_steps(self) -> int:
        """The run's length. Without `train.steps` it shrinks as refills use the data up."""
        return self.place.total_steps(self.step, self.config)

    @property
    def is_finished(self) -> bool:
        """Whether the run has taken all its steps."""
        return self.step >= self.total_steps

    def stop_if_asked(self) -> bool:
        """Return whether the run was asked to stop. If it was, save it first.

        Raises:
            RunError: A checkpoint could not be written.
        """
        self._saver.check()
        reason = self.stop_requests.reason(self._saver.seconds_to_save)
        if self.progress.is_closed:
            reason = reason or "the closing of its output"
        if reason is None:
            return False
        self.save()
        self.stop_requests.acknowledge()
        unsaved = "" if self.config.checkpoint.every else ", unsaved since checkpoint.every is 0"
        self.progress.say(f"stopped after step {self.step} by {reason}{unsaved}")
        return True

    def start_rollouts(self) -> None:
        """Give the sampler the current weights, and start every step that they are new enough for.

        That is the next step, and `rollout.max_staleness` more. Calling it again does nothing.
        """
        if not self.is_finished:
            self._update_sampler()
            last_step = self.step + 1 + self.config.rollout.max_staleness
            self.loader.request_up_to(min(last_step, self.total_steps))

    def next_batch(self) -> StepBatch | None:
        """Wait for the next step's batch, and return it, or None if the data is used up.

        Raises:
            RunError: A checkpoint could not be written meanwhile.
        """
        return self._saver.wait_for(self.loader.next_batch(), self.sampler.wait_for)

    @contextlib.contextmanager
    def new_step(self) -> Iterator[StepRecord]:
        """Time the next step, and profile it if `train.profile_steps` lists it."""
        with self.profiler.recording(self.step + 1):
            yield StepRecord()

    def complete_step(
        self, batch: StepBatch, record: StepRecord, traced: Sequence[TracedTokens]
    ) -> None:
        """Count a step as done. From here until the next optimizer update, the run can be saved.

        Args:
            batch: The batch that was trained on.
            record: The step's timings and updates.
            traced: What each rank computed for the tokens that the report shows.
        """
        metrics = record.metrics(batch, self.engine.control.size)
        metrics["time_weight_sync"] = self._sync_seconds
        metrics["time_checkpoint"] = self._checkpoint_seconds
        self._signal_check.add_step(batch, self.engine.all_updates > self._updates_after_step)
        self.step += 1
        self.place = batch.end
        self.resumed_from = None
        self._updates_after_step = self.engine.all_updates
        self._unreported = {"step": self.step} | metrics | self._initial_metrics
        self._initial_metrics = {}
        self._sync_seconds = 0.0
        self._checkpoint_seconds = 0.0
        if batch.trace is not None:
            trace = batch.trace.filled(traced, record.ratio_histogram())
            path = self.config.output_dir / "traces" / f"step_{self.step}.json"
            replace_file(path, json.dumps(trace))

    def evaluate_before_training(self) -> None:
        """Evaluate the starting model, if the run is new or a branch, and has held-out data."""
        if self.config.has_held_out_data and self.resumed_from is None:
            scores = self._evaluate()
            self._initial_metrics = as_metrics(scores, "initial_")
            self._best.consider(self.step, as_metrics(scores))
        self.progress.restart_clock()

    def evaluate_if_due(self) -> None:
        """Evaluate after the last step and every `eval.every` steps, and add to the metrics."""
        is_due = self.is_finished or _is_multiple(self.step, self.config.eval.every)
        if self.config.has_held_out_data and is_due:
            started = time.perf_counter()
            self._unreported |= as_metrics(self._evaluate())
            self._unreported["time_eval"] = time.perf_counter() - started

    def report(self) -> None:
        """Write the last step's metrics to `metrics.jsonl`, the trackers and the display."""
        metrics = self._unreported
        self._unreported = {}
        self._last_metrics = metrics
        self.record.append(metrics)
        self.progress.show(metrics, self.total_steps)

    def save_if_due(self) -> None:
        """Write the exports that are due after this step, and start the checkpoint that is due.

        Raises:
            RunError: Too many steps in a row have had nothing to train on, or a write has failed.
        """
        self._signal_check.refuse_empty_run()
        # The exports come first, so that a resumed run can never have skipped one. No update has
        # followed the step's evaluation, since the loop waits for that even with stale rollouts.
        self._best.consider(self.step, self._last_metrics)
        if _is_multiple(self.step, self.config.checkpoint.hf_every):
            self.export(is_final=False)
        if self._saver.is_due(self.step):
            started = time.perf_counter()
            self._saver.save(self.step, self._state(), in_background=not self.is_finished)
            # This step's metrics had to be written before its checkpoint, so the next has the time.
            self._checkpoint_seconds = time.perf_counter() - started

    def save(self) -> None:
        """Return when the current step has a whole checkpoint. A failed write is not retried."""
        self._saver.save(self.step, self._state(), in_background=False)

    def export(self, is_final: bool) -> None:
        """Write the current model for Transformers, and any adapter for PEFT."""
        self.exporter.export(self.step, is_final, self.resumed_from)

    def rescue(self) -> None:
        """Save the completed steps of a run that is about to end with an error or a stall.

        A checkpoint that is in flight is completed first. No newer one is written if some ranks
        cannot be reached, or if a step's updates are partly made. The watchdog calls this on a
        thread of its own.
        """
        self.engine.commands.reserve_for_this_thread()
        is_between_steps = self.engine.all_updates == self._updates_after_step
        with torch.cuda.device(self._gpu):  # Each thread has its own current GPU.
            if self._unreported:
                with _warning_on_failure():
                    self.report()
            if (error := sys.exception()) and is_lost_peer(error):
                return
            with _warning_on_failure():
                self.sampler.release_ranks()
                self._saver.finish()
                if is_between_steps and self.engine.commands.are_possible:
                    self.save()

    def _state(self) -> dict[str, Any]:
        """Return what a checkpoint needs to know of the run, besides the engine's state."""
        return {
            "step": self.step,
            **self.place.state.for_checkpoint(),
            "data": self.data,
            "settings": settings_of(self.config),
        }

    def _write_skipped_export(self) -> None:
        """Write the export of the resumed step, if a failing run saved that step without it."""
        folder = self.config.output_dir / name_for_step(MODEL, self.step)
        is_due = _is_multiple(self.step, self.config.checkpoint.hf_every)
        if self.resumed_from and is_due and not folder.exists():
            self.exporter.export(self.step, is_final=False, resumed_from=None)

    def _update_sampler(self) -> None:
        started = time.perf_counter()
        self.sampler.update_weights(self.engine, version=self.step)
        self._sync_seconds += time.perf_counter() - started

    def _evaluate(self) -> Scores:
        if self.held_out_loss:
            scores = self.held_out_loss.measure(self.engine)
            metric = "loss"
        else:
            self._update_sampler()
            state = trainer_state(self.step, self.total_steps, self.place.epoch)
            path = self.config.output_dir / "evals" / f"step_{self.step}.jsonl"
            scores = self._saver.wait_for(self.loader.evaluate(state, path), self.sampler.wait_for)
            metric = "reward_mean"
        means = [f"{name} {scores[name][metric]:.3f}".strip() for name in scores]
        quantity = metric.removesuffix("_mean")
        self.progress.say(f"held-out {quantity} after {self.step} steps: {', '.join(means)}")
        return scores


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@contextlib.contextmanager
def _warning_on_failure() -> Iterator[None]:
    """Log an error in the block as a warning, so that it cannot hide the run's first error."""
    try:
        yield
    except Exception as error:
        log.warning(f"after the error below, this failed too: {error}")
