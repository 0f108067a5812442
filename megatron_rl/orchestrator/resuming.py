"""Find the checkpoint that a start continues from, load it, and warn of what has changed.

A run *resumes* from the newest checkpoint in its own `output_dir`. Until it has one, it may
*branch* from another run's checkpoint, which `checkpoint.resume_from` names.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from megatron_rl.checkpoint.manifest import MANIFEST, Manifest
from megatron_rl.checkpoint.store import saved_steps
from megatron_rl.config import Config
from megatron_rl.config.saved import describe_changes, flatten_settings, settings_of
from megatron_rl.monitor.record import read_metrics, saved_config
from megatron_rl.runtime.errors import UserError

if TYPE_CHECKING:  # The dry run imports this module, and must not import Megatron.
    from megatron_rl.engine.train_engine import TrainEngine

log = logging.getLogger(__name__)

_RESUME_FROM = "checkpoint.resume_from"


class StartingPoint(NamedTuple):
    """The checkpoint that a start continues from. A new run has the default values."""

    checkpoint: Path | None = None
    progress: dict[str, Any] | None = None
    """What the checkpoint records: its step, its settings and any place in the data."""
    is_branch: bool = False
    """Whether the checkpoint belongs to another run."""

    @property
    def step(self) -> int:
        """The number of steps that are already done."""
        return self.progress["step"] if self.progress else 0

    @property
    def saved_step(self) -> int:
        """The last step that `output_dir` has saved, or 0. Its records of later steps are void."""
        return 0 if self.is_branch else self.step

    @property
    def own_checkpoint(self) -> Path | None:
        """The checkpoint, if it lies in the run's own `output_dir`."""
        return None if self.is_branch else self.checkpoint

    @property
    def summary(self) -> str | None:
        """The line for the start-up summary, or None for a new run."""
        verb = "branched" if self.is_branch else "resumed"
        return f"{verb} from {self.checkpoint}" if self.checkpoint else None


def find_starting_point(config: Config, engine: "TrainEngine") -> StartingPoint:
    """Open the run's checkpoints, and choose the one to continue from. No model is loaded yet.

    Raises:
        UserError: The checkpoint is missing or damaged, or its run started from other weights.
    """
    branch_from = checkpoint_to_branch_from(config)
    checkpoint = engine.open_checkpoints(config.output_dir / "checkpoints", branch_from)
    if checkpoint is None:
        return StartingPoint()
    progress = _read_progress(checkpoint)
    is_branch = checkpoint == branch_from
    if not is_branch:
        _warn_of_unused_source(progress, config)
    return StartingPoint(checkpoint, progress, is_branch)


def load_starting_point(start: StartingPoint, config: Config, engine: "TrainEngine") -> None:
    """Restore the models and their optimizers after `load_models`. A new run needs nothing."""
    if start.checkpoint and start.progress:
        minibatches = start.progress["settings"].get("train.minibatches", config.train.minibatches)
        engine.load(start.checkpoint, minibatches)


def checkpoint_to_branch_from(config: Config) -> Path | None:
    """Return the checkpoint that `checkpoint.resume_from` names, unless the run has its own.

    Raises:
        UserError: The setting names no checkpoint of a run, or it names this run itself.
    """
    source = config.checkpoint.resume_from
    if source is None:
        return None
    own_folder = config.output_dir / "checkpoints"
    related = (source, source.resolve().parent, source / "checkpoints")
    if own_folder.resolve() in map(Path.resolve, related):
        raise UserError(
            f"{_RESUME_FROM}, {source}, belongs to the run in output_dir. To branch from it, "
            f"choose another output_dir. To resume that run, remove {_RESUME_FROM}"
        )
    if saved_steps(own_folder):
        return None
    if not source.is_dir():
        raise UserError(f"{_RESUME_FROM}: there is no folder {source}")
    steps = saved_steps(source / "checkpoints") or saved_steps(source)
    checkpoint = steps[-1] if steps else source
    is_checkpoint = bool(steps) or (checkpoint / MANIFEST).exists()
    if not is_checkpoint or not Manifest.read(checkpoint).progress:
        raise UserError(
            f"{_RESUME_FROM}: {source} holds no checkpoint of a run. Name a run's folder, or one "
            "of its checkpoints/step_N. To start from a model's weights alone, set model.path"
        )
    return checkpoint


def refuse_finished_branch(start: StartingPoint, total_steps: int | None) -> None:
    """Raise a `UserError` if a branch would have no step to train. None is an unknown length."""
    if start.is_branch and total_steps is not None and start.step >= total_steps:
        raise UserError(
            f"{_RESUME_FROM}: {start.checkpoint} has done {start.step} steps, and this run ends "
            f"after step {total_steps}. Set train.steps above {start.step}: it counts those too"
        )


def _read_progress(checkpoint: Path) -> dict[str, Any]:
    progress = Manifest.read(checkpoint).progress
    # Version 1 kept few settings. The folder's saved config has those of the run's last start.
    if "train.minibatches" not in progress["settings"]:
        path = saved_config(checkpoint.absolute().parent.parent)
        in_folder = flatten_settings(yaml.safe_load(path.read_bytes())) if path else {}
        progress["settings"] = in_folder | progress["settings"]
    return progress


def _warn_of_unused_source(progress: dict[str, Any], config: Config) -> None:
    """Warn if `checkpoint.resume_from` is not what the run that now resumes was started with."""
    source = config.checkpoint.resume_from
    if source and str(source) != progress["settings"].get(_RESUME_FROM):
        log.warning(
            f"{_RESUME_FROM} is not used, because {config.output_dir} has a checkpoint of its own. "
            f"To branch from {source}, choose a new output_dir"
        )


def warn_of_changes(progress: dict[str, Any], config: Config, data: dict[str, Any]) -> None:
    """List the settings and the data that differ from those of the checkpoint.

    Args:
        progress: The checkpoint's progress.
        config: The config of this start.
        data: The description of this start's data, as `Feed.describe` gives it.
    """
    settings = settings_of(config)
    del settings[_RESUME_FROM]  # It says where to start, and changes nothing in the training.
    changes = list(describe_changes(progress["settings"], settings))
    has_same_tasks = progress["settings"].get("tasks", settings["tasks"]) == settings["tasks"]
    old_data = progress.get("data", {})
    if any(data.get(key) != value for key, value in old_data.items()):
        change = (
            f"the data, as the model sees it, has changed: it had {old_data['groups']:,} groups "
            f"and has {data['groups']:,}"
        )
        if data["groups"] > old_data["groups"] and has_same_tasks:
            change += ". The last groups of each file count as new, and join the current pass"
        changes.append(change)
    if changes:
        log.warning("\n  ".join(["resuming with these changes:", *changes]))


def warn_of_lost_steps(output_dir: Path, saved_step: int) -> None:
    """Say so if an earlier start got further than the checkpoint from which this one continues."""
    reached = max((row.get("step", 0) for row in read_metrics(output_dir)), default=0)
    if reached > saved_step:
        saved = f"its newest checkpoint is of step {saved_step}" if saved_step else "saved nothing"
        lost = reached - saved_step
        log.warning(
            f"an earlier start of this run reached step {reached}, but {saved}: {lost} "
            f"step{'s were' if lost > 1 else ' was'} lost, and training goes on from step "
            f"{saved_step + 1}"
        )
