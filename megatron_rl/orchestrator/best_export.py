"""Keeps the export of the step at which the metric in `checkpoint.keep_best` was best."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint import atomic
from megatron_rl.checkpoint.exports import ADAPTER, MODEL, name_for_best
from megatron_rl.checkpoint.manifest import Manifest
from megatron_rl.checkpoint.side_files import BEST_STEP
from megatron_rl.config import Config
from megatron_rl.config.saved import settings_of
from megatron_rl.monitor.best import lower_is_better
from megatron_rl.monitor.record import read_metrics
from megatron_rl.orchestrator.exporter import Exporter
from megatron_rl.runtime.errors import read_settings, writing

FORMAT_VERSION = 1
# A metric's values can be compared only while the settings whose keys end in these are the same.
_SETTINGS_THAT_DEFINE_METRICS = (
    *("data.eval_path", "rewards", "eval.samples", "eval.pass_reward", "eval.temperature"),
    *("loss.policy", "loss.reduction", "loss.dpo_beta"),
)
# These also change the losses of SFT and DPO, but not what a reward means.
_SETTINGS_THAT_DEFINE_LOSSES = ("rollout.temperature", "loss.kl_coef", "loss.entropy_coef")


class BestExport:
    """Exports the policy to `hf_best/` whenever it gets a step's metrics that are the best so far.

    The best value is stored in that folder, so it cannot get out of step with the weights. Without
    `checkpoint.keep_best`, this class does nothing. Create it on rank 0 after loading the models.

    Args:
        config: The run's config.
        exporter: Writes the policy's current weights.
        say: Prints a line for the user.
        resumed_from: The run's own checkpoint, if it has just resumed from one.
    """

    def __init__(
        self,
        config: Config,
        exporter: Exporter,
        say: Callable[[str], None],
        resumed_from: Path | None,
    ) -> None:
        self._metric = config.checkpoint.keep_best
        self._exporter = exporter
        self._say = say
        self._folder = config.output_dir / name_for_best(MODEL)
        self._defining_keys: tuple[str, ...] = _SETTINGS_THAT_DEFINE_METRICS
        if config.evaluates_by_loss:
            self._defining_keys += _SETTINGS_THAT_DEFINE_LOSSES
        self._settings = self._defining_settings(settings_of(config))
        self._best_value: float | None = None
        self._held_out_rows: float | None = None
        """The size of the held-out data on which the best value was measured, if it is known."""
        if self._metric and resumed_from:
            self._resume(config.output_dir, resumed_from)

    def consider(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Export the current weights if their value of the metric beats all earlier ones.

        Call it before the next update. A value that is missing or not finite never wins, and of
        equal values the earliest does.

        Args:
            step: The number of completed steps.
            metrics: That step's metrics, or those of the evaluation before training.
        """
        metric = self._metric
        value = metrics.get(metric) if metric else None
        if metric is None or value is None or not math.isfinite(value):
            return
        if metric in ("loss", "kl") and metrics.get("kept_tokens") == 0:
            return  # A step that had nothing to train on reports these as 0.
        # The held-out data may have been edited between two starts, without getting a new name.
        rows = _held_out_rows(metric, metrics)
        best = self._best_value if rows == self._held_out_rows else None
        is_lower_better = lower_is_better(metric)
        if best is not None and (value >= best if is_lower_better else value <= best):
            return
        note = {
            "format_version": FORMAT_VERSION,
            "metric": metric,
            "value": value,
            "step": step,
            "held_out_rows": rows,
            "settings": self._settings,
        }
        # An export that this step was not compared with may be better, unless it is untrained.
        keeps_old = best is None and self._read_note().get("step") != 0
        self._exporter.export_best(step, json.dumps(note, indent=2) + "\n", keeps_old)
        self._best_value = value
        self._held_out_rows = rows
        extreme = "lowest" if is_lower_better else "highest"
        self._say(f"{self._folder} now holds step {step}, with the {extreme} {metric}: {value:.4g}")

    def _read_note(self) -> dict[str, Any]:
        path = self._folder / BEST_STEP
        return read_settings(path) if path.exists() else {}

    def _resume(self, output_dir: Path, checkpoint: Path) -> None:
        with writing(self._folder):
            for kind in (ADAPTER, MODEL):
                atomic.recover(output_dir / name_for_best(kind))
        note = self._read_note()
        if (note.get("metric"), note.get("settings")) == (self._metric, self._settings):
            self._best_value = note["value"]
            self._held_out_rows = note.get("held_out_rows")
        # A run that was failing may have saved this step without its export.
        progress = Manifest.read(checkpoint).progress
        if self._defining_settings(progress["settings"]) == self._settings:
            for metrics in read_metrics(output_dir):
                if metrics.get("step") == progress["step"]:
                    self.consider(progress["step"], metrics)

    def _defining_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: settings[key] for key in settings if key.endswith(self._defining_keys)}


def _held_out_rows(metric: str, metrics: Mapping[str, float | None]) -> float | None:
    """Return the number of held-out rows or prompts, or None for a metric of the training data."""
    if not metric.startswith("eval/"):
        return None
    return metrics.get("eval/rows", metrics.get("eval/prompts"))
