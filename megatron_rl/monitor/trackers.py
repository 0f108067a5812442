"""TensorBoard and Weights & Biases. Each runs in a worker, so its failure is only a warning."""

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

LONGEST_WAIT_SECONDS = 120


class _Start(NamedTuple):
    """What a tracker is told of the run."""

    output_dir: Path
    settings: dict[str, Any]
    completed_steps: int


class _TensorBoard:
    def start(self, run: _Start, options: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides the steps that a resume runs again.
        own = {
            "log_dir": str(run.output_dir / "tensorboard"),
            "purge_step": run.completed_steps + 1,
        }
        self._writer = SummaryWriter(**own | options)

    def log(self, metrics: dict[str, float]) -> None:
        step = metrics.pop("step")
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def finish(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def start(self, run: _Start, options: dict[str, Any]) -> None:
        import wandb

        kept_id = run.output_dir / "wandb_id"
        if not run.completed_steps or not kept_id.exists():
            kept_id.write_text(uuid.uuid4().hex)
        own: dict[str, Any] = {
            "project": "megatron_rl",
            "name": run.output_dir.name,
            "dir": str(run.output_dir),
            "id": kept_id.read_text(),
            "resume": "allow",
            "config": run.settings,
        }
        self._run = wandb.init(**own | options)
        # Its own step may never go back, and ours does after a resume.
        self._run.define_metric("*", step_metric="step")

    def log(self, metrics: dict[str, float]) -> None:
        self._run.log(metrics)

    def finish(self) -> None:
        self._run.finish()


KINDS: dict[str, Any] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


def check_trackers(trackers: Sequence[Hook]) -> None:
    """Refuse one that is unknown or not installed, before any model loads."""
    for tracker in trackers:
        if tracker.name not in KINDS:
            raise UserError(f"unknown tracker `{tracker.name}`: use {' or '.join(KINDS)}")
        if importlib.util.find_spec(tracker.name) is None:
            import_extra(tracker.name, tracker.name, f"the tracker `{tracker.name}`")


class Trackers:
    """Passes each step's metrics to the run's trackers, and drops one that fails."""

    def __init__(self, config: Config, completed_steps: int) -> None:
        self._workers: dict[str, Worker] = {}
        run = _Start(config.output_dir, config.model_dump(mode="json"), completed_steps)
        for tracker in config.trackers:
            self._call(tracker.name, "start", run, tracker.options)

    def log(self, metrics: dict[str, float]) -> None:
        for name in list(self._workers):
            self._call(name, "log", metrics)

    def close(self) -> None:
        for name, worker in list(self._workers.items()):
            self._call(name, "finish")
            worker.close()

    def _call(self, name: str, method: str, *arguments: Any) -> None:
        try:
            if name not in self._workers:
                self._workers[name] = Worker(f"the tracker `{name}`", KINDS[name])
            self._workers[name].call(
                getattr(KINDS[name], method), *arguments, timeout=LONGEST_WAIT_SECONDS
            )
        except (CallFailed, OSError) as failure:
            if worker := self._workers.pop(name, None):
                worker.close()
            cause = str(failure).splitlines()[-1]
            log.warning(f"the tracker `{name}` failed, and training goes on without it: {cause}")
