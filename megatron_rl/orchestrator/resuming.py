"""Read a checkpoint's progress for a resume, and warn of changed settings and lost steps."""

import logging
from pathlib import Path
from typing import Any

import yaml

from megatron_rl.checkpoint.manifest import Manifest
from megatron_rl.config import Config
from megatron_rl.config.saved import describe_changes, flatten_settings, settings_of
from megatron_rl.monitor.record import read_metrics, saved_config

log = logging.getLogger(__name__)


def read_progress(checkpoint: Path, config: Config) -> dict[str, Any]:
    """Return the progress that a checkpoint records: its step, its data and its settings."""
    progress = Manifest.read(checkpoint).progress
    # Version 1 kept few settings. The folder's saved config has those of the run's last start.
    if "train.minibatches" not in progress["settings"]:
        path = saved_config(config.output_dir)
        in_folder = flatten_settings(yaml.safe_load(path.read_bytes())) if path else {}
        progress["settings"] = in_folder | progress["settings"]
    return progress


def warn_of_changes(progress: dict[str, Any], config: Config, data: dict[str, Any]) -> None:
    """List the settings and the data that differ from those of the checkpoint.

    Args:
        progress: The checkpoint's progress.
        config: The config of this start.
        data: The description of this start's data, as `Feed.describe` gives it.
    """
    settings = settings_of(config)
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
