"""The run's own account of itself: `config.yaml`, `metrics.jsonl` and the trackers."""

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
# The second serves where the first is the user's own file.
_CONFIG, _CONFIG_BESIDE = "config.yaml", "config.resolved.yaml"


def saved_config(run_dir: Path) -> Path | None:
    """The settings that a run in this folder last started with."""
    for path in (run_dir / _CONFIG_BESIDE, run_dir / _CONFIG):
        if path.is_file() and path.read_bytes().startswith(_HEADER.encode()):
            return path
    return None


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """A row for each step so far, with None for what was not a number."""
    rows = []
    with contextlib.suppress(FileNotFoundError), (run_dir / "metrics.jsonl").open() as file:
        for line in file:
            with contextlib.suppress(ValueError):  # the line that a live run is writing
                rows.append(json.loads(line))
    return rows


def _as_text(settings: object) -> str:
    return _HEADER + yaml.safe_dump(settings, sort_keys=False)


def _may_replace(path: Path) -> bool:
    """Not a file of the user's, nor one of ours with their comments in it."""
    if not path.exists():
        return True
    with contextlib.suppress(yaml.YAMLError, ValueError):
        text = path.read_text("utf-8")
        return text == _as_text(yaml.safe_load(text))
    return False


class RunRecord:
    """Rank 0's writer of settings and metrics. A resume sets later steps' lines aside."""

    def __init__(self, config: Config, completed_steps: int, finished: bool) -> None:
        self._metrics = config.output_dir / "metrics.jsonl"
        # A finished run keeps its account, or these settings would pass for those that it ran with.
        if not finished:
            with writing(config.output_dir):
                path, beside = config.output_dir / _CONFIG, config.output_dir / _CONFIG_BESIDE
                path = path if _may_replace(path) and not beside.exists() else beside
                replace_file(path, _as_text(config.model_dump(mode="json")))
                self._rewind(completed_steps)
        self._trackers = Trackers(config, completed_steps)

    def append(self, metrics: dict[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with writing(self._metrics), self._metrics.open("a") as file:
            file.write(json.dumps(finite) + "\n")
        self._trackers.log({name: value for name, value in metrics.items() if math.isfinite(value)})

    def close(self) -> None:
        self._trackers.close()

    def _rewind(self, completed_steps: int) -> None:
        """Steps after the checkpoint will be run again. Their lines move to a file beside."""
        lines = self._metrics.read_text().splitlines() if self._metrics.exists() else []
        kept = [line for line in lines if _step_of(line) <= completed_steps]
        if abandoned := [line for line in lines if _step_of(line) > completed_steps]:
            with self._metrics.with_name("metrics.abandoned.jsonl").open("a") as file:
                file.writelines(line + "\n" for line in abandoned)
        replace_file(self._metrics, "".join(line + "\n" for line in kept))


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):  # cut short by a kill
        return math.inf
