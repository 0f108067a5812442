"""The rollout file format: what a row needs, and how it becomes a `Sample`."""

import difflib
import hashlib
import json
from typing import Any

import numpy as np

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.files.text import Row
from megatron_rl.data.messages import CHAT_COLUMNS, chat_options, prompt_from_cell
from megatron_rl.data.sample import Sample
from megatron_rl.runtime.errors import UserError, warn_once

FORMAT_VERSION = 2

_REQUIRED = (("prompt_ids", "prompt"), ("response_ids", "response"), ("reward",))
OPTIONAL = ("advantages", "sampling_mask", "routed_experts")
"""Saved only where a sample has them. They also stay in `metadata`, where filters may look."""
_COLUMNS = {name for names in _REQUIRED for name in names} | {
    "loss_mask",
    "rollout_logprobs",
    "finish_reason",
    "remove_sample",
    "group_id",
    "trajectory_id",
    "metadata",
    "weights_version",
    "format_version",
}
STORED = sorted(_COLUMNS - {"prompt", "response", "format_version"})
"""The fields of a `Sample` that a saved row holds."""
# In version 1, columns of these names are the user's own.
_SINCE_VERSION_2 = ("step", "turn", "shared_tokens", "new_prompt_ids")


def as_version_1(row: Row) -> Row:
    """Without what version 2 adds. A later turn's `prompt_ids` then lack their history."""
    version = label(row.fields.get("format_version"))
    if version in (None, "1"):
        return row
    if version != str(FORMAT_VERSION):
        raise UserError(f"{row.origin}: format_version {version} needs a newer megatron_rl")
    fields = {name: value for name, value in row.fields.items() if name not in _SINCE_VERSION_2}
    if label(row.fields.get("shared_tokens")) is not None:
        fields["prompt_ids"] = row.fields.get("new_prompt_ids")
    return Row(fields, row.origin)


def check_row(row: Row, needs_reward: bool = True) -> None:
    """Refuse a row that lacks what a sample needs. Values are left to validation."""
    fields = row.fields
    for names in _REQUIRED if needs_reward else _REQUIRED[:-1]:
        given = [name for name in names if name in fields]
        if not any(fields[name] is not None or name == "reward" for name in given):
            raise UserError(
                f"{row.origin}: the row needs `{'` or `'.join(names)}`; "
                f"it has {', '.join(name for name in fields if name not in given) or 'nothing'}"
                + _hint_at_examples(fields, needs_reward)
            )
    if fields.get("response_ids") is None and not isinstance(fields["response"], str):
        raise UserError(
            f"{row.origin}: `response` must be a string, not {fields['response']!r:.80}"
        )
    check_annotations(row)


def _hint_at_examples(fields: dict[str, Any], needs_reward: bool) -> str:
    if not needs_reward:
        return (
            ". An SFT row needs `messages`, or `prompt` and `completion`, or ShareGPT's "
            "`conversations`, or Alpaca's `instruction` and `output`"
        )
    if {"messages", "completion"} & set(fields):
        return (
            ". Conversations and completions are read with `loss.policy: sft`"
            " (for inspect: --config)"
        )
    return ""


def check_annotations(row: Row) -> None:
    """What any kind of row may have."""
    if not isinstance(row.fields.get("metadata") or {}, dict):
        raise UserError(f"{row.origin}: `metadata` must be an object")
    _flag(row, "remove_sample")


def near_misses(columns: set[str]) -> dict[str, str]:
    """Columns that will join `metadata` but look like a misspelt column of the format."""
    known = {*_COLUMNS, *OPTIONAL}
    absent = known - columns
    matches = {name: difflib.get_close_matches(name.lower(), absent, 1, 0.85) for name in columns}
    return {name: found[0] for name, found in matches.items() if found and name not in known}


def group_key(row: Row) -> str:
    """Equal for the rows of one group."""
    if (group_id := label(row.fields.get("group_id"))) is not None:
        return group_id
    shown = row.fields.get("prompt_ids")
    if shown is None:
        shown = row.fields.get("prompt")
        if any(options := [row.fields.get(name) or None for name in CHAT_COLUMNS]):
            shown = [shown, *options]
    prompt = json.dumps(shown, sort_keys=True, default=str)
    return "prompt-" + hashlib.blake2b(prompt.encode(), digest_size=12).hexdigest()


def sample_from_row(row: Row, tokenizer: Tokenizer | None) -> Sample:
    """For a row that passed `check_row`. Text is tokenised, and other columns join `metadata`."""
    fields = row.fields
    finish_reason = str(fields.get("finish_reason") or "stop").strip().lower()
    if finish_reason not in ("stop", "length", "tool_calls"):
        warn_once(f"finish_reason `{finish_reason}` counts as `stop`, and not `length`", row.origin)
    prompt_ids: Any = fields.get("prompt_ids")
    response_ids: Any = fields.get("response_ids")
    if prompt_ids is None or response_ids is None:
        if tokenizer is None:
            raise UserError(f"{row.origin}: text needs a tokenizer (for inspect: --config)")
        prompt = prompt_from_cell(fields.get("prompt"), row.origin)
        context: list[int] = []
        if prompt_ids is None:
            prompt_ids = context = tokenizer.encode_prompt(prompt, row.origin, chat_options(*row))
        if response_ids is None:
            chat, finished = isinstance(prompt, list), finish_reason != "length"
            response_ids = tokenizer.encode_response(
                fields["response"], chat, finished, row.origin, context
            )
    others = {name: value for name, value in fields.items() if name not in _COLUMNS}
    return Sample(
        prompt_ids=prompt_ids,
        response_ids=response_ids,
        reward=fields.get("reward"),
        loss_mask=fields.get("loss_mask"),
        rollout_logprobs=fields.get("rollout_logprobs"),
        finish_reason=finish_reason,
        remove_sample=_flag(row, "remove_sample"),
        group_id=group_key(row),
        trajectory_id=label(fields.get("trajectory_id")),
        metadata=others | (fields.get("metadata") or {}),
        weights_version=fields.get("weights_version"),
        origin=row.origin,
        advantages=fields.get("advantages"),
        sampling_mask=_sampling_mask(row),
        routed_experts=fields.get("routed_experts"),
    )


def _sampling_mask(row: Row) -> Any:
    """Files from before the column had a meaning may use its name for something else."""
    mask = row.fields.get("sampling_mask")
    is_list = isinstance(mask, list | tuple | np.ndarray)
    if mask is None or (is_list and not all(np.isscalar(each) for each in mask)):
        return mask
    if not is_list or len(mask):
        warn_once(
            "`sampling_mask` is not a list of ids for each token, so it is not replayed", row.origin
        )
    return None


def label(value: Any) -> str | None:
    """7, 7.0 and "7" are the same id. A table's empty cell is none."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None or value != value else str(value).strip() or None


def _flag(row: Row, name: str) -> bool:
    text = (label(row.fields.get(name)) or "false").lower()
    if text not in ("true", "false", "1", "0"):
        raise UserError(f"{row.origin}: `{name}` must be true or false, not {row.fields[name]!r}")
    return text in ("true", "1")
