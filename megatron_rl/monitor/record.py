"""The run's own account of itself: `config.yaml`, `metrics.jsonl` and the trackers."""

import json
import math

import yaml

from megatron_rl.checkpoint.atomic import replace_file
from megatron_rl.config import Config
from megatron_rl.monitor.trackers import Trackers
from megatron_rl.runtime.errors import writing

FORMAT_VERSION = 1


class RunRecord:
    def __init__(self, config: Config, completed_steps: int, finished: bool) -> None:
        self._metrics = config.output_dir / "metrics.jsonl"
        resolved = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
        with writing(config.output_dir):
            header = f"# megatron_rl run folder, format version {FORMAT_VERSION}\n"
            if not finished:  # or these settings would pass for those that it ran with
                replace_file(config.output_dir / "config.yaml", header + resolved)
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
    except ValueError:  # cut short by a kill
        return math.inf
