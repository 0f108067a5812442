"""`megatron-rl report`: one HTML file, with no script and nothing to fetch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from megatron_rl.algorithms.corrections import MASKS
from megatron_rl.checkpoint.atomic import replace_file
from megatron_rl.config import Config, load_config
from megatron_rl.monitor import charts, curves
from megatron_rl.monitor.conversations import FATES, fate_name, look, read_traces
from megatron_rl.monitor.record import read_metrics, saved_config
from megatron_rl.runtime.errors import UserError

MOST_TOKENS = 40_000
_TIMES = {
    "waiting for rollouts": "time_rollout",
    "training": "time_train",
    "evaluating": "time_eval",
}
# These lie within the others, or run beside them.
_TIMES_WITHIN = {"reward functions": "time_reward", "sending weights": "time_weight_sync"}


class _Run(NamedTuple):
    """All that the page shows of one."""

    name: str
    config: Config
    rows: list[dict[str, Any]]
    times: list[tuple[str, float, float]]
    funnel: list[tuple[str, int, int]]
    traces: list[dict[str, Any]]
    histogram: charts.Histogram | None


def write_report(*run_dirs: Path, output: Path | None = None) -> Path:
    """Several runs share their axes."""
    folders = list(dict.fromkeys(folder.resolve() for folder in run_dirs))
    runs = [
        _read_run(folder, name, MOST_TOKENS // len(folders))
        for folder, name in zip(folders, _names(folders), strict=True)
    ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["look"] = look
    page = environment.from_string(
        Path(__file__).with_name("report.html.jinja").read_text("utf-8")
    ).render(
        runs=runs,
        sections=curves.sections({run.name: run.rows for run in runs}),
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )
    output = output or run_dirs[0] / ("report.html" if len(runs) == 1 else "comparison.html")
    replace_file(output, page)
    return output


def _names(folders: Sequence[Path]) -> list[str]:
    """As much of each path as tells them apart."""
    root = os.path.commonpath([folder.parent for folder in folders])
    return [str(folder.relative_to(root)) for folder in folders]


def _read_run(folder: Path, name: str, most_tokens: int) -> _Run:
    if not (folder / "metrics.jsonl").is_file():
        raise UserError(f"{folder} is not a run's folder: it has no metrics.jsonl")
    rows = read_metrics(folder)
    config = load_config(saved_config(folder) or folder / "config.yaml")
    traces = list(read_traces(folder / "traces", rows[-1]["step"] if rows else 0, most_tokens))
    return _Run(name, config, rows, _times(rows), _funnel(rows), traces, _histogram(traces, config))


def _times(rows: list[dict[str, Any]]) -> list[tuple[str, float, float]]:
    """Each part, its mean seconds a step, and its share of a step."""
    seconds = {
        part: sum(row.get(name, 0) for row in rows) / len(rows)
        for part, name in (_TIMES | _TIMES_WITHIN).items()
        if any(name in row for row in rows)
    }
    whole = sum(seconds.get(part, 0) for part in _TIMES)
    return [(part, mean, mean / (whole or 1)) for part, mean in seconds.items()]


def _funnel(rows: list[dict[str, Any]]) -> list[tuple[str, int, int]]:
    """Each stage, the tokens that it removed, and those left after it."""

    def total(name: str) -> int:
        return sum(row.get(name, 0) for row in rows)

    filters = dict.fromkeys(
        name for row in rows for name in row if name.startswith("tokens/filter/")
    )
    removed = {FATES["loss_mask"]: total("tokens/loss_mask")}
    removed |= {fate_name(name.removeprefix("tokens/filter/")): total(name) for name in filters}
    removed[FATES["unscored"]] = total("tokens/unscored")
    left = total("tokens/sampled")
    if idle := left - sum(removed.values()) - total("trainable_tokens"):
        removed[FATES["critic_warm_up"]] = idle
    removed |= {
        FATES[name]: total(f"tokens/{name}")
        for name in MASKS
        if any(f"tokens/{name}" in row for row in rows)
    }
    stages = [("sampled", 0, left)]
    for name, count in removed.items():
        stages.append((name, count, left := left - count))
    return [*stages, ("kept", 0, total("kept_tokens"))]


def _histogram(traces: list[dict[str, Any]], config: Config) -> charts.Histogram | None:
    counts = [trace["histogram"] for trace in traces if trace["histogram"]]
    correction = config.off_policy_correction
    bounds = {
        "token mask": correction.token_bounds or (),
        "outlier": correction.outlier_bounds or (),
    }
    if correction.tis_ratio_type == "token":
        bounds["weight cap"] = (correction.token_tis_ratio_clip_high,)  # type: ignore[assignment]
    return charts.histogram(np.sum(counts, axis=0).tolist(), bounds) if counts else None
