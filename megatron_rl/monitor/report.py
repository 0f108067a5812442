"""`megatron-rl report`: one HTML file, with no script and nothing to fetch."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from megatron_rl.algorithms.corrections import MASKS
from megatron_rl.algorithms.losses import MAX_LOG_RATIO
from megatron_rl.batching.trace import FORMAT_VERSION
from megatron_rl.checkpoint.atomic import replace_file
from megatron_rl.config import Config, load_config
from megatron_rl.monitor import charts
from megatron_rl.monitor.record import saved_config
from megatron_rl.runtime.errors import UserError

MOST_TRACES, MOST_TOKENS = 8, 40_000
CURVES = {
    "Reward": {"mean": "reward_mean"},
    "Held-out reward": {"mean": "eval/reward_mean"},
    "Loss": {"policy": "loss", "critic": "critic/loss"},
    "Gradient norm": {"policy": "grad_norm", "critic": "critic/grad_norm"},
    "Entropy": {"mean": "entropy"},
    "KL to the start": {"mean": "kl"},
    "Response length": {"mean": "response_length_mean"},
    "Share of tokens": {"token mask": "token_mask_ratio", "clipped": "clip_ratio"},
    "Seconds a step": {"rollout": "time_rollout", "train": "time_train"},
}
FATES = {
    "loss_mask": "masked in the data",
    "unscored": "unscored",
    "critic_warm_up": "not trained during the critic's warm-up",
    "outlier_mask": "outlier mask",
    "token_mask": "token mask",
    "sequence_mask": "sequence mask",
    "kept": "kept",
}


def write_report(run_dir: Path) -> Path:
    rows = _metrics(run_dir / "metrics.jsonl")
    config = load_config(saved_config(run_dir) or run_dir / "config.yaml")
    with_start = [
        {"step": 0, "eval/reward_mean": row.get("eval/initial_reward_mean")} for row in rows[:1]
    ] + rows
    traces = list(_traces(run_dir / "traces", rows[-1]["step"] if rows else 0))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["look"] = _look
    page = environment.from_string(
        Path(__file__).with_name("report.html.jinja").read_text("utf-8")
    ).render(
        name=run_dir.resolve().name,
        config=config,
        steps=len(rows),
        curves=[
            curve
            for title, names in CURVES.items()
            if (curve := charts.curve(title, with_start, names))
        ],
        funnel=_funnel(rows),
        histogram=_histogram(traces, config),
        traces=traces,
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )
    replace_file(run_dir / "report.html", page)
    return run_dir / "report.html"


def _metrics(path: Path) -> list[dict[str, Any]]:
    if not path.is_file():
        raise UserError(f"{path.parent} is not a run's folder: it has no {path.name}")
    rows = []
    with path.open() as file:
        for line in file:
            with contextlib.suppress(ValueError):  # the line that a live run is writing
                rows.append(json.loads(line))
    return rows


def _funnel(rows: list[dict[str, Any]]) -> list[tuple[str, int, int]]:
    """Each stage, the tokens that it removed, and those left after it."""

    def total(name: str) -> int:
        return sum(row.get(name, 0) for row in rows)

    filters = dict.fromkeys(
        name for row in rows for name in row if name.startswith("tokens/filter/")
    )
    removed = {FATES["loss_mask"]: total("tokens/loss_mask")}
    removed |= {_fate(name.removeprefix("tokens/filter/")): total(name) for name in filters}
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


def _traces(folder: Path, last_step: int) -> Iterator[dict[str, Any]]:
    """Spread over the run, newest first, within a budget of tokens."""
    saved = sorted(int(path.stem.removeprefix("step_")) for path in folder.glob("step_*.json"))
    steps = [step for step in saved if step <= last_step]  # later ones are an abandoned run's
    chosen = {
        steps[round(index)]
        for index in np.linspace(len(steps) - 1, 0, min(len(steps), MOST_TRACES))
    }
    for step in sorted(chosen, reverse=True):
        path = folder / f"step_{step}.json"
        try:
            trace = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is damaged: remove it") from error
        if trace["format_version"] != FORMAT_VERSION:
            raise UserError(f"{path} needs a newer megatron_rl")
        budget = MOST_TOKENS // len(chosen)
        for group in trace["groups"]:
            # A sample costs about 50 tokens' space for its heading and its prompt.
            fitting = [
                s for s in group["samples"] if (budget := budget - len(s["tokens"]) - 50) >= 0
            ]
            group |= {"samples": fitting, "left_out": len(group["samples"]) - len(fitting)}
        yield trace | {
            "step": step,
            "groups": [group for group in trace["groups"] if group["samples"]],
        }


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


def _fate(name: str) -> str:
    return FATES.get(name, f"filter {name}")


def _look(token: dict[str, Any]) -> tuple[str, str]:
    """A token's CSS classes, and what hovering over it shows."""
    classes, lines = ["masked"] * (token["fate"] != "kept"), [_fate(token["fate"])]
    old, rollout = token.get("old_logprob"), token["rollout_logprob"]
    if old is not None and rollout is not None:
        log_ratio = min(max(old - rollout, -MAX_LOG_RATIO), MAX_LOG_RATIO)
        lines.append(f"ratio {math.exp(log_ratio):.3f}")
        if shade := min(int(abs(log_ratio) / 0.05), 5):
            classes.append(f"{'high' if log_ratio > 0 else 'low'}{shade}")
    numbers = {
        "trainer logprob": old,
        "at its update": token.get("logprob") if token.get("logprob") != old else None,
        "sampler logprob": rollout,
        "advantage": token.get("advantage"),
    }
    lines += [f"{name} {value:.3f}" for name, value in numbers.items() if value is not None]
    return " ".join(classes), "\n".join(lines)
