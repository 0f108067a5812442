"""Sending a run's metrics to TensorBoard and to Weights & Biases."""

import importlib.util
import logging
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatron_rl.config import Config, Hook
from megatron_rl.runtime.errors import CallFailed, UserError, import_extra
from megatron_rl.runtime.worker import Worker

log = logging.getLogger(__name__)

CALL_TIMEOUT_SECONDS = 120


class _RunInfo(NamedTuple):
    """The facts about a run that a tracker needs in order to start."""

    output_dir: Path
    settings: dict[str, Any]
    completed_steps: int


class _TensorBoard:
    """A tracker that writes TensorBoard's event files into the run's folder."""

    def start(self, run: _RunInfo, options: dict[str, Any]) -> None:
        """Open a `SummaryWriter`. The user's `options` override our arguments to it."""
        from torch.utils.tensorboard import SummaryWriter

        defaults = {
            "log_dir": str(run.output_dir / "tensorboard"),
            # This hides the earlier values of the steps that a resume runs again.
            "purge_step": run.completed_steps + 1,
        }
        self._writer = SummaryWriter(**defaults | options)

    def log(self, metrics: dict[str, float]) -> None:
        """Write one step's metrics as scalars, and flush them to disk."""
        step = metrics.pop("step")
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def finish(self) -> None:
        """Close TensorBoard's event file."""
        self._writer.close()


class _WeightsAndBiases:
    """A tracker that logs to Weights & Biases, and continues the same W&B run after a resume."""

    def start(self, run: _RunInfo, options: dict[str, Any]) -> None:
        """Call `wandb.init`. The user's `options` override our arguments to it."""
        import wandb

        id_file = run.output_dir / "wandb_id"
        if not run.completed_steps or not id_file.exists():
            id_file.write_text(uuid.uuid4().hex)
        defaults: dict[str, Any] = {
            "project": "megatron_rl",
            "name": run.output_dir.name,
            "dir": str(run.output_dir),
            "id": id_file.read_text(),
            "resume": "allow",
            "config": run.settings,
        }
        self._run = wandb.init(**defaults | options)
        # W&B's step counter cannot go back, as ours does on a resume. So ours is the x axis.
        self._run.define_metric("*", step_metric="step")

    def log(self, metrics: dict[str, float]) -> None:
        """Log one step's metrics to Weights & Biases."""
        self._run.log(metrics)

    def finish(self) -> None:
        """Mark the Weights & Biases run as finished, and upload what is still pending."""
        self._run.finish()


KINDS: dict[str, Any] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


def check_trackers(trackers: Sequence[Hook]) -> None:
    """Raise a `UserError` if one of the config's `trackers` is unknown or is not installed."""
    for tracker in trackers:
        if tracker.name not in KINDS:
            raise UserError(f"unknown tracker `{tracker.name}`: use {' or '.join(KINDS)}")
        # `find_spec` avoids a slow import. `import_extra` is called only to raise its error.
        if importlib.util.find_spec(tracker.name) is None:
            import_extra(tracker.name, tracker.name, f"the tracker `{tracker.name}`")


class Trackers:
    """The experiment trackers of a run, each in a worker process.

    A tracker that raises an error, or takes longer than `CALL_TIMEOUT_SECONDS` for one call, is
    dropped with a warning. Training goes on without it.

    Args:
        config: The run's config, whose `trackers` are started.
        completed_steps: The step of the checkpoint that the run resumes from, or 0.
    """

    def __init__(self, config: Config, completed_steps: int) -> None:
        self._workers: dict[str, Worker] = {}
        run = _RunInfo(config.output_dir, config.model_dump(mode="json"), completed_steps)
        for tracker in config.trackers:
            self._call(tracker.name, "start", run, tracker.options)

    def log(self, metrics: dict[str, float]) -> None:
        """Send one step's metrics, which must include `step`, to every tracker that still works."""
        for name in list(self._workers):
            self._call(name, "log", metrics)

    def close(self) -> None:
        """Have every tracker flush its data, and end its process."""
        for name, worker in list(self._workers.items()):
            self._call(name, "finish")
            worker.close()

    def _call(self, name: str, method: str, *arguments: Any) -> None:
        """Call a method of the named tracker in its worker, and drop the tracker if that fails."""
        try:
            if name not in self._workers:
                self._workers[name] = Worker(f"the tracker `{name}`", KINDS[name])
            self._workers[name].call(
                getattr(KINDS[name], method), *arguments, timeout=CALL_TIMEOUT_SECONDS
            )
        except (CallFailed, OSError) as failure:
            if worker := self._workers.pop(name, None):
                worker.close()
            cause = str(failure).splitlines()[-1]
            log.warning(f"the tracker `{name}` failed, and training goes on without it: {cause}")
