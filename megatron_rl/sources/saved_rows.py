"""The rows that `rollout.save` writes: a later turn holds only what it adds to the one before."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.files.text import Row
from megatron_rl.data.sample import Group, Sample, common_length, trajectories
from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.runtime.errors import UserError
from megatron_rl.sources.rollout_rows import FORMAT_VERSION, OPTIONAL, STORED, group_key, label

_RELEASED_FIELDS = ["format_version", *STORED]


def lines_of_group(group: Group, step: int, tokenizer: Tokenizer | None = None) -> Iterator[str]:
    """In the group's order. With a tokenizer, the ids have their text beside them, for people."""
    earlier: dict[Sample, tuple[int, Sample | None]] = {
        turn: (number, each.turns[number - 1] if number else None)
        for each in trajectories(group)
        for number, turn in enumerate(each.turns)
    }
    for sample in group:
        turn, before = earlier[sample]
        row: dict[str, Any] = {"format_version": FORMAT_VERSION, "step": step, "turn": turn}
        shared = 0 if before is None else common_length(_tokens(before), sample.prompt_ids)
        if tokenizer is not None and tokenizer.has_files:
            row["prompt"] = tokenizer.decode(sample.prompt_ids[shared:])
            row["response"] = tokenizer.decode(sample.response_ids)
        row |= {name: getattr(sample, name) for name in STORED}
        own = {name: getattr(sample, name) for name in OPTIONAL}
        own = {name: value for name, value in own.items() if value is not None}
        row |= own | {"metadata": {k: v for k, v in sample.metadata.items() if k not in own}}
        if before is not None:
            row |= {"shared_tokens": shared, "new_prompt_ids": row.pop("prompt_ids")[shared:]}
        yield as_line(row)


def as_line(row: dict[str, Any]) -> str:
    """Strict JSON, in which NaN is null."""
    lenient = json.dumps(row, default=_plain)
    return json.dumps(json.loads(lenient, parse_constant=lambda _: None)) + "\n"


def restore_history(sample: Sample, row: Row, before: Sample | None) -> None:
    """`before` is the trajectory's last turn that was read."""
    if not is_saved(row) or label(row.fields.get("shared_tokens")) is None:
        return
    shared = _count(row.fields["shared_tokens"])
    if before is None or shared is None or shared > len(_tokens(before)):
        raise UserError(
            f"{row.origin}: `shared_tokens` refers to the trajectory's turn before, which is "
            "missing or too short: keep a trajectory's rows whole and in order"
        )
    if isinstance(sample.prompt_ids, np.ndarray):  # anything else is left to validation
        sample.prompt_ids = np.concatenate([_tokens(before)[:shared], sample.prompt_ids])


def is_saved(row: Row) -> bool:
    """Whether the row is in the version that `rollout.save` writes, with steps and turns."""
    return label(row.fields.get("format_version")) == str(FORMAT_VERSION)


class GroupKeys:
    """Tells one file's groups apart, also where `cat` has joined steps that share a prompt.

    A saved trajectory that starts a second time belongs to a new group.
    """

    def __init__(self) -> None:
        self._restarts: Counter[tuple[str, Any]] = Counter()
        self._lengths: dict[tuple[str, Any], dict[str, int]] = {}
        """For each saved group: its trajectories' tokens, or turns, so far."""

    def of(self, row: Row) -> object:
        fields = row.fields
        key: tuple[str, str | None]
        if is_saved(row):
            step, turn = label(fields.get("step")), _count(fields.get("turn"))
            start, end = (0, 0) if turn is None else (turn, turn + 1)
        elif list(fields) == _RELEASED_FIELDS and _was_sampled(fields):
            step, start = None, len(fields["prompt_ids"])
            end = start + len(fields["response_ids"])
        else:
            key = group_key(row), None
            return key, self._restarts[key]
        key, trajectory = (group_key(row), step), label(fields.get("trajectory_id"))
        if trajectory is not None:
            lengths = self._lengths.setdefault(key, {})
            if start < lengths.get(trajectory, 0):
                self._restarts[key] += 1
                lengths.clear()
            elif step is not None and start != lengths.get(trajectory, 0):
                raise UserError(f"{row.origin}: the turn before turn {start} is missing")
            lengths[trajectory] = end
        return key, self._restarts[key]


def _was_sampled(fields: dict[str, Any]) -> bool:
    """Such a row of version 1 names no turn, but each turn's prompt holds the whole last one."""
    has_ids = all(isinstance(fields[name], list) for name in ("prompt_ids", "response_ids"))
    return has_ids and fields["weights_version"] is not None


def _count(value: Any) -> int | None:
    """pandas turns a column with gaps into floats."""
    text = label(value) or ""
    return int(text) if text.isdecimal() else None


def _tokens(sample: Sample) -> np.ndarray:
    parts = (sample.prompt_ids, sample.response_ids)
    return np.concatenate([np.zeros(0, np.int32), *(p for p in parts if isinstance(p, np.ndarray))])


def _plain(value: Any) -> Any:
    return (
        value.tolist() if isinstance(value, np.ndarray | np.generic | SamplingMask) else str(value)
    )
