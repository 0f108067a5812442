"""A run's traces, as the report shows them: whole episodes, with their turns as a tree."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from megatron_rl.algorithms.losses import MAX_LOG_RATIO
from megatron_rl.batching.trace import FORMAT_VERSION, most_telling_first
from megatron_rl.runtime.errors import UserError

Json = dict[str, Any]

MOST_TRACES = 8
FATES = {
    "loss_mask": "masked in the data",
    "unscored": "unscored",
    "critic_warm_up": "not trained during the critic's warm-up",
    "outlier_mask": "outlier mask",
    "token_mask": "token mask",
    "sequence_mask": "sequence mask",
    "kept": "kept",
}
# A turn's heading and its prompt take about as much of the page as that many tokens.
_TOKENS_A_HEADING = 50
_SINCE_VERSION_2: Json = {"parent": None, "prompt_start": "", "exit_status": None, "rewards": {}}


def read_traces(folder: Path, last_step: int, most_tokens: int) -> Iterator[Json]:
    """Spread over the run, newest first. Each shows at least one episode, whatever its size."""
    saved = sorted(int(path.stem.removeprefix("step_")) for path in folder.glob("step_*.json"))
    steps = [step for step in saved if step <= last_step]  # later ones are an abandoned run's
    places = np.linspace(len(steps) - 1, 0, min(len(steps), MOST_TRACES))
    for step in sorted({steps[round(place)] for place in places}, reverse=True):
        path = folder / f"step_{step}.json"
        try:
            trace = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is damaged: remove it") from error
        if trace["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} needs a newer megatron_rl")
        groups = _within(most_tokens // len(places), trace["groups"])
        yield {"step": step, "histogram": trace["histogram"], "groups": groups}


def fate_name(name: str) -> str:
    """What became of a token, in the report's words. Any name not in `FATES` is a filter's."""
    return FATES.get(name, f"filter {name}")


def look(token: Json) -> tuple[str, str]:
    """A token's CSS classes, and what hovering over it shows."""
    classes, lines = ["masked"] * (token["fate"] != "kept"), [fate_name(token["fate"])]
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


def _within(budget: int, groups: list[Json]) -> list[Json]:
    shown: list[Json] = []
    for group in groups:
        by_trajectory = itertools.groupby(group["samples"], lambda sample: sample["trajectory"])
        episodes = [list(turns) for _, turns in by_trajectory]
        chosen: list[int] = []
        for index in most_telling_first([turns[-1]["reward"] for turns in episodes]):
            budget -= sum(len(turn["tokens"]) + _TOKENS_A_HEADING for turn in episodes[index])
            if budget >= 0 or not (shown or chosen):
                chosen.append(index)
        if chosen:
            trees = [_as_tree(episodes[index]) for index in sorted(chosen)]
            left_out = len(episodes) - len(chosen)
            shown.append({"id": group["id"], "episodes": trees, "left_out": left_out})
    return shown


def _as_tree(turns: list[Json]) -> list[Json]:
    """Each turn follows the one that it continues. Where several do, they are set in."""
    turns = [_SINCE_VERSION_2 | {"gap_at": len(turn["tokens"])} | turn for turn in turns]
    children = Counter(turn["parent"] for turn in turns)
    placed: dict[int | None, Json] = {None: {"path": [], "depth": 0}}
    for turn in turns:
        parent = placed[turn["parent"]]
        is_branch = turn["parent"] is not None and children[turn["parent"]] > 1
        placed[turn["turn"]] = turn | {
            "path": [*parent["path"], turn["turn"]],
            "depth": parent["depth"] + is_branch,
            "is_branch": is_branch,
        }
    return sorted((placed[turn["turn"]] for turn in turns), key=lambda turn: turn["path"])
