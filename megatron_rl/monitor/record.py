"""Writing and reading a run's `config.yaml` and `metrics.jsonl`."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import yaml

from megatron_rl.checkpoint.atomic import replace_file
from megatron_rl.config import Config
from megatron_rl.config.yaml_text import SAVED_HEADER
from megatron_rl.monitor.trackers import Trackers
from megatron_rl.runtime.errors import writing

FORMAT_VERSION = 1
_HEADER = f"{SAVED_HEADER}, format version {FORMAT_VERSION}\n"
_CONFIG = "config.yaml"
# The run's settings are saved under this name if `config.yaml` is the user's own file.
_CONFIG_BESIDE = "config.resolved.yaml"


def saved_config(run_dir: Path) -> Path | None:
    """The settings that a run in this folder last started with."""
    for path in (run_dir / _CONFIG_BESIDE, run_dir / _CONFIG):
        if path.is_file() and path.read_bytes().startswith(_HEADER.encode()):
            return path
    return None


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """Return the metrics of each step that the run in a folder has finished so far.

    A value that was not finite is None. A folder without `metrics.jsonl` gives an empty list.
    """
    rows = []
    with contextlib.suppress(FileNotFoundError), (run_dir / "metrics.jsonl").open() as file:
        for line in file:
            with contextlib.suppress(ValueError):  # A live run may have written half of a line.
                rows.append(json.loads(line))
    return rows


def _config_text(settings: object) -> str:
    return _HEADER + yaml.safe_dump(settings, sort_keys=False)


def _may_replace(path: Path) -> bool:
    """Return whether a config file is absent, or is formatted exactly as a run writes it.

    A user's own file is not, and neither is one of ours to which a user has added comments.
    """
    if not path.exists():
        return True
    with contextlib.suppress(yaml.YAMLError, ValueError):
        text = path.read_text("utf-8")
        return text == _config_text(yaml.safe_load(text))
    return False


class RunRecord:
    """The writer of a run's config and metrics, to its folder and its trackers. Use it on rank 0.

    Creating it saves the config. On a resume, it also moves the metrics of the steps that will run
    again to `metrics.abandoned.jsonl`.

    Args:
        config: The run's config.
        completed_steps: The step of the checkpoint that the run resumes from, or 0.
        finished: Whether the run has no step left to train. Its files are then left unchanged, so
            that the saved config remains the one that it was trained with.
    """

    def __init__(self, config: Config, completed_steps: int, finished: bool) -> None:
        self._metrics_path = config.output_dir / "metrics.jsonl"
        self._last_line_start = 0
        if not finished:
            with writing(config.output_dir):
                path = config.output_dir / _CONFIG
                fallback_path = config.output_dir / _CONFIG_BESIDE
                if fallback_path.exists() or not _may_replace(path):
                    path = fallback_path
                replace_file(path, _config_text(config.model_dump(mode="json")))
                self._abandon_steps_after(completed_steps)
        self._trackers = Trackers(config, completed_steps)

    def append(self, metrics: dict[str, float]) -> None:
        """Append one step's metrics to `metrics.jsonl`, and send them to the trackers.

        A value that is not finite is written as null, and is not sent to the trackers.
        """
        with writing(self._metrics_path):
            self._write_line(_as_row(metrics), replaced=b"")
        self._send_to_trackers(metrics)

    def amend(self, metrics: dict[str, float]) -> None:
        """Add metrics to their `step`'s line, which is the last one. If it has none, append one."""
        with writing(self._metrics_path):
            with self._metrics_path.open("rb") as file:
                file.seek(self._last_line_start)
                line = file.read()
            if _step_of(line.decode()) == metrics["step"]:
                self._write_line(json.loads(line) | _as_row(metrics), replaced=line)
            else:
                self._write_line(_as_row(metrics), replaced=b"")
        self._send_to_trackers(metrics)

    def close(self) -> None:
        """Flush and close the run's trackers."""
        self._trackers.close()

    def _write_line(self, row: dict[str, float | None], replaced: bytes) -> None:
        """Write the file's last line, in the place of the bytes `replaced` that now end it.

        A write that fails is undone. A `Trainer` may go on after it, and half of a line would spoil
        the next one too.
        """
        self._metrics_path.touch()
        start = self._metrics_path.stat().st_size - len(replaced)

        def end_with(line: bytes) -> None:
            with self._metrics_path.open("r+b") as file:
                file.seek(start)
                file.write(line)
                file.truncate()

        try:
            end_with(json.dumps(row).encode() + b"\n")
        except OSError:
            with contextlib.suppress(OSError):
                end_with(replaced)
            raise
        self._last_line_start = start

    def _send_to_trackers(self, metrics: dict[str, float]) -> None:
        self._trackers.log({name: value for name, value in metrics.items() if math.isfinite(value)})

    def _abandon_steps_after(self, completed_steps: int) -> None:
        """Move the lines of later steps from `metrics.jsonl` to `metrics.abandoned.jsonl`."""
        path = self._metrics_path
        lines = path.read_text().splitlines() if path.exists() else []
        kept = [line for line in lines if _step_of(line) <= completed_steps]
        if abandoned := [line for line in lines if _step_of(line) > completed_steps]:
            with path.with_name("metrics.abandoned.jsonl").open("a") as file:
                file.writelines(line + "\n" for line in abandoned)
        replace_file(path, "".join(line + "\n" for line in kept))
        self._last_line_start = sum(len(line.encode()) + 1 for line in kept[:-1])


def _as_row(metrics: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def _step_of(line: str) -> float:
    """Return the step of a line of metrics, or infinity for a line that a kill has cut short."""
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return math.inf
