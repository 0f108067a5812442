"""The choice of which metrics the report plots, for one run or for several on the same axes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megatron_rl.monitor import charts

Rows = Sequence[Mapping[str, Any]]
"""The rows are the lines of a run's `metrics.jsonl`, one for each step."""
ChartSpec = tuple[str, dict[str, str]]
"""A chart is specified by its title, and by the name of the metric for each line's label."""

_TRAINING_CHARTS = {
    "Loss": {"policy": "loss", "critic": "critic/loss"},
    "Gradient norm": {"policy": "grad_norm", "critic": "critic/grad_norm"},
    "Critic's explained variance": {"": "critic/explained_variance"},
    "Entropy": {"": "entropy"},
    "KL to the reference model": {"": "kl"},
    "KL to the teacher": {"": "distillation/kl"},
    "Share of tokens masked or clipped": {"masked": "token_mask_ratio", "clipped": "clip_ratio"},
    "Share of MoE routing mismatches": {"": "routing_mismatch_ratio"},
    "Staleness, in steps": {"": "staleness"},
    "Tokens computed": {"forward": "computed_tokens", "backward": "backward_tokens"},
    "Seconds per step": {
        "rollout": "time_rollout",
        "train": "time_train",
        "reward": "time_reward",
        "weight sync": "time_weight_sync",
        "checkpoint": "time_checkpoint",
    },
}
# This matches `eval/initial_X` and `eval/SET/initial_X`. Its groups are the prefix and the X. A
# task with several held-out sets makes the SET of each `TASK/NAME`.
_INITIAL_EVAL = re.compile(r"(eval/(?:[^/]+/){0,2}?)initial_(.+)")
# This matches `eval/reward_mean` and `eval/SET/reward_mean`, but no reward function's metric.
_EVAL_REWARD = re.compile(r"eval/((?:(?!reward/)[^/]+/){0,2})reward_mean")
_TASK_GROUPS = re.compile(r"task/([^/]+)/groups")


def sections(runs: Mapping[str, Rows]) -> dict[str, list[charts.Curve]]:
    """Return the report's line charts, grouped under their section headings.

    For one run, a chart may have a line for each of several related metrics. For several runs,
    each metric gets a chart, with a line for each run. A chart with no data is left out.

    Args:
        runs: The rows of each run's `metrics.jsonl`, by the run's name.
    """
    runs = {name: _with_step_zero(rows) for name, rows in runs.items()}
    names = list(dict.fromkeys(name for rows in runs.values() for row in rows for name in row))
    specs_by_heading = {
        "Reward": _reward_specs(names),
        "Tasks": _task_specs(names),
        "Episodes": _episode_specs(names),
        "Training": _training_specs(names),
    }
    curves_by_heading = {
        heading: [curve for spec in specs for curve in _curves(spec, runs) if curve]
        for heading, specs in specs_by_heading.items()
    }
    return {heading: curves for heading, curves in curves_by_heading.items() if curves}


def _reward_specs(names: Sequence[str]) -> Iterator[ChartSpec]:
    yield "Reward", {"mean": "reward_mean", "std": "reward_std"}
    for function, name in _with_prefix("reward/", names).items():
        yield f"Reward: {function}", {"": name}
    for match in filter(None, map(_EVAL_REWARD.fullmatch, names)):
        name = match[0]
        eval_set = match[1].removesuffix("/")
        title = f"Held-out reward: {eval_set}" if eval_set else "Held-out reward"
        yield title, {"": name}
        pass_at = _with_prefix(name.removesuffix("reward_mean") + "pass@", names)
        if len(pass_at) > 1:
            title = f"Held-out pass@k: {eval_set}" if eval_set else "Held-out pass@k"
            yield title, {f"k={k}": metric for k, metric in pass_at.items()}


def _task_specs(names: Sequence[str]) -> Iterator[ChartSpec]:
    for match in filter(None, map(_TASK_GROUPS.fullmatch, names)):
        task = match[1]
        prefix = f"task/{task}/"
        functions = _with_prefix(f"{prefix}reward/", names)
        parts = functions if len(functions) > 1 else {}
        yield f"Reward of {task}", parts | {"total": f"{prefix}reward_mean"}
        yield f"Response length of {task}, in tokens", {"": f"{prefix}response_length_mean"}


def _episode_specs(names: Sequence[str]) -> Iterator[ChartSpec]:
    yield "Response length, in tokens", {"": "response_length_mean"}
    yield "Share of episodes truncated", {"": "truncated_ratio"}
    yield "Turns per episode", {"": "turns_mean"}
    yield "Exit statuses", _with_prefix("exit_status/", names)
    filters = _with_prefix("filter/", names)
    yield "Episodes unscored or filtered", {"unscored": "unscored_trajectories", **filters}


def _training_specs(names: Sequence[str]) -> Iterator[ChartSpec]:
    yield from _TRAINING_CHARTS.items()
    for label, name in _with_prefix("loss/", names).items():
        yield f"Loss: {label}", {"": name}


def _with_prefix(prefix: str, names: Sequence[str]) -> dict[str, str]:
    """Return the metric names that start with `prefix`, keyed by what follows the prefix."""
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def _curves(spec: ChartSpec, runs: Mapping[str, Rows]) -> Iterator[charts.Curve | None]:
    """Yield one chart of all the spec's metrics for one run, or a chart per metric for several."""
    title, metrics = spec
    if len(runs) == 1:
        (rows,) = runs.values()
        yield charts.curve(title, {label: _points(rows, name) for label, name in metrics.items()})
        return
    for label, name in metrics.items():
        lines = {run: _points(rows, name) for run, rows in runs.items()}
        yield charts.curve(f"{title}: {label}" if label else title, lines)


def _points(rows: Rows, name: str) -> list[tuple[float, float]]:
    """Return the (step, value) pairs of one metric."""
    if name.startswith("exit_status/"):
        # A status is logged only in the steps where it occurred, so it counts as 0 in the others.
        return [(row["step"], row.get(name, 0)) for row in rows if row["step"]]
    return [(row["step"], row[name]) for row in rows if row.get(name) is not None]


def _with_step_zero(rows: Rows) -> Rows:
    """Add a row for step 0 with the evaluation before training, which step 1's row holds."""
    if not rows:
        return rows
    step_zero: dict[str, Any] = {"step": 0}
    for name, value in rows[0].items():
        if match := _INITIAL_EVAL.fullmatch(name):
            step_zero[match[1] + match[2]] = value
    return [step_zero, *rows]
