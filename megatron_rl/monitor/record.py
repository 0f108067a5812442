"""The run's own account of itself: `config.yaml` and `metrics.jsonl`."""

import json
import math
from pathlib import Path

import yaml

from megatron_rl.config import Config
from megatron_rl.errors import writing

FORMAT_VERSION = 1


class RunRecord:
    def __init__(self, config: Config, completed_steps: int) -> None:
        self._metrics = config.output_dir / "metrics.jsonl"
        resolved = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
        with writing(config.output_dir):
            config.output_dir.mkdir(parents=True, exist_ok=True)
            header = f"# megatron_rl run folder, format version {FORMAT_VERSION}\n"
            _replace(config.output_dir / "config.yaml", header + resolved)
            self._rewind(completed_steps)

    def append(self, metrics: dict[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with writing(self._metrics), self._metrics.open("a") as file:
            file.write(json.dumps(finite) + "\n")

    def _rewind(self, completed_steps: int) -> None:
        """Steps after the checkpoint will be run again. Their lines move to a file beside."""
        lines = self._metrics.read_text().splitlines() if self._metrics.exists() else []
        kept = [line for line in lines if _step_of(line) <= completed_steps]
        if abandoned := [line for line in lines if _step_of(line) > completed_steps]:
            with self._metrics.with_name("metrics.abandoned.jsonl").open("a") as file:
                file.writelines(line + "\n" for line in abandoned)
        _replace(self._metrics, "".join(line + "\n" for line in kept))


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"]
    except ValueError:  # cut short by a kill
        return math.inf


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)
