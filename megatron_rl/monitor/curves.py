"""Which curves a report shows, for one run or for several on the same axes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megatron_rl.monitor import charts

Rows = Sequence[Mapping[str, Any]]
Spec = tuple[str, dict[str, str]]
"""A chart's title, and its metrics by their labels."""

_TRAINING = {
    "Loss": {"policy": "loss", "critic": "critic/loss"},
    "Gradient norm": {"policy": "grad_norm", "critic": "critic/grad_norm"},
    "Variance that the critic explains": {"": "critic/explained_variance"},
    "Entropy": {"": "entropy"},
    "KL to the start": {"": "kl"},
    "KL to the teacher": {"": "distillation/kl"},
    "Share of tokens": {"token mask": "token_mask_ratio", "clipped": "clip_ratio"},
    "Share of routes that would differ": {"": "routing_mismatch_ratio"},
    "Staleness, in steps": {"": "staleness"},
    "Positions computed": {"forward": "computed_tokens", "backward": "backward_tokens"},
    "Seconds a step": {
        "rollout": "time_rollout",
        "train": "time_train",
        "reward": "time_reward",
        "sync": "time_weight_sync",
    },
}
_INITIAL = re.compile(r"(eval/(?:[^/]+/)??)initial_(.+)")
_HELD_OUT = re.compile(r"eval/(?:(?!reward/)([^/]+)/)?reward_mean")


def sections(runs: Mapping[str, Rows]) -> dict[str, list[charts.Curve]]:
    """By heading. Lines stand for metrics in one run's charts, and for runs in a comparison."""
    runs = {name: _with_step_zero(rows) for name, rows in runs.items()}
    names = list(dict.fromkeys(name for rows in runs.values() for row in rows for name in row))
    specs = {
        "Reward": _reward_specs(names),
        "Episodes": _episode_specs(names),
        "Training": _training_specs(names),
    }
    drawn = {
        heading: [curve for spec in own for curve in _curves(spec, runs) if curve]
        for heading, own in specs.items()
    }
    return {heading: curves for heading, curves in drawn.items() if curves}


def _reward_specs(names: Sequence[str]) -> Iterator[Spec]:
    yield "Reward", {"mean": "reward_mean", "std": "reward_std"}
    for function, name in _under("reward/", names).items():
        yield f"Reward: {function}", {"": name}
    for held_out in filter(None, map(_HELD_OUT.fullmatch, names)):
        title = f"Held out: {held_out[1]}" if held_out[1] else "Held-out reward"
        yield title, {"": held_out[0]}
        prefix = held_out[0].removesuffix("reward_mean") + "pass@"
        if len(passes := _under(prefix, names)) > 1:
            yield f"{title}, pass", {f"@{k}": name for k, name in passes.items()}


def _episode_specs(names: Sequence[str]) -> Iterator[Spec]:
    yield "Response length", {"": "response_length_mean"}
    yield "Share truncated", {"": "truncated_ratio"}
    yield "Turns", {"": "turns_mean"}
    yield "Exit statuses", _under("exit_status/", names)
    yield "Left out", {"unscored": "unscored_trajectories", **_under("filter/", names)}


def _training_specs(names: Sequence[str]) -> Iterator[Spec]:
    yield from _TRAINING.items()
    for value, name in _under("loss/", names).items():
        yield f"Loss: {value}", {"": name}


def _under(prefix: str, names: Sequence[str]) -> dict[str, str]:
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def _curves(spec: Spec, runs: Mapping[str, Rows]) -> Iterator[charts.Curve | None]:
    title, metrics = spec
    if len(runs) == 1:
        (rows,) = runs.values()
        yield charts.curve(title, {label: _points(rows, name) for label, name in metrics.items()})
        return
    for label, name in metrics.items():
        lines = {run: _points(rows, name) for run, rows in runs.items()}
        yield charts.curve(f"{title}: {label}" if label else title, lines)


def _points(rows: Rows, name: str) -> list[tuple[float, float]]:
    if name.startswith("exit_status/"):  # logged only in the steps that had it
        return [(row["step"], row.get(name, 0)) for row in rows if row["step"]]
    return [(row["step"], row[name]) for row in rows if row.get(name) is not None]


def _with_step_zero(rows: Rows) -> Rows:
    """The evaluation before training is logged with the first step."""
    if not rows:
        return rows
    initial = filter(None, map(_INITIAL.fullmatch, rows[0]))
    return [{"step": 0} | {each[1] + each[2]: rows[0][each[0]] for each in initial}, *rows]
