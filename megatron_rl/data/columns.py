"""The columns of a row that decide what the model sees, in prompt files and SFT files alike.

The rule: a column that changes the prompt in TRL, verl, LLaMA-Factory or Axolotl either changes it
here too, or is refused by name. Its heading may be in any case.
"""

import functools
import mimetypes
import re
from collections.abc import Mapping
from typing import Any

from megatron_rl.data.files.text import Row
from megatron_rl.data.messages import CHAT_COLUMNS, Messages, as_messages, is_chat, parse_cell
from megatron_rl.runtime.errors import UserError, warn_once

SYSTEM_COLUMNS = ("system", "system_prompt")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
CONTEXT_COLUMNS = (*SYSTEM_COLUMNS, "history", "enable_thinking", *CHAT_COLUMNS, *MEDIA_COLUMNS)
"""The columns beside the prompt that bear on it."""

_CONTAINER_IMAGE = re.compile(r"(?!.*://)[a-z0-9][\w./:@-]{0,254}")


def is_empty(cell: Any) -> bool:
    """Return whether a cell holds nothing. Tables write that as null, NaN, "" or an empty list."""
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, list | tuple | dict):
        return not cell
    return cell is None or (isinstance(cell, float) and cell != cell)


def respellings(fields: Mapping[str, Any], known: tuple[str, ...]) -> Mapping[str, str]:
    """Map each heading such as `PROMPT` or `System Prompt` to the name in `known` that it spells.

    A heading is left alone if the row also has a column with exactly that name.
    """
    return _respellings(tuple(fields), known)


@functools.lru_cache(maxsize=256)
def _respellings(headings: tuple[str, ...], known: tuple[str, ...]) -> dict[str, str]:
    absent = {_plain(name): name for name in known if name not in headings}
    return {name: absent.pop(_plain(name)) for name in headings if _plain(name) in absent}


def _plain(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", str(heading).strip().lower())


def refuse_media(row: Row) -> None:
    """Refuse a row with an image, a video or audio, which the model would never see."""
    for name in MEDIA_COLUMNS:
        if name in row.fields and _holds_media(row.fields[name], name):
            kind = "audio" if name.startswith("audio") else name.removesuffix("s")
            article = {"image": "an ", "video": "a ", "audio": ""}[kind]
            raise UserError(
                f"{row.origin} has {article}{kind}, by the column `{name}`; only text is read. "
                "To train on the text alone, remove or rename the column"
            )


def _holds_media(cell: Any, column: str) -> bool:
    if isinstance(cell, list | tuple):
        return any(_holds_media(item, column) for item in cell)
    if isinstance(cell, str) and column == "image" and _CONTAINER_IMAGE.fullmatch(cell):
        # Tasks for agents name their container's image in this column, as in `python:3.12`.
        return (mimetypes.guess_type(cell, strict=False)[0] or "").startswith("image/")
    return not (
        is_empty(cell) or isinstance(cell, bool) or (isinstance(cell, str) and cell == "[]")
    )


def with_context(prompt: Any, row: Row) -> Any:
    """Put the row's `system` message and its `history` before a prompt or a conversation.

    A string prompt then becomes a user's message. A chat's own system message and its own earlier
    turns stand, as they do in LLaMA-Factory. Anything but a string or a chat is returned as it is.
    """
    system = _system_text(row)
    history = history_of(row) or []
    if not (system or history) or not prompt or not (isinstance(prompt, str) or is_chat(prompt)):
        return prompt
    messages = as_messages(prompt)
    start = int(_is_system(messages[0]))
    questions = [message for message in messages if message["role"].strip().lower() == "user"]
    if len(questions) == 1 and messages[start : start + len(history)] != history:
        messages[start:start] = history
    if system is None:
        return messages
    if own := next(filter(_is_system, messages), None):
        if own.get("content") != system:
            warn_once(
                "a chat has a system message of its own, so its row's `system` column is not used",
                row.origin,
            )
        return messages
    return [{"role": "system", "content": system}, *messages]


def _is_system(message: Mapping[str, Any]) -> bool:
    return message["role"].strip().lower() in ("system", "developer")


def _system_text(row: Row) -> str | None:
    for name in SYSTEM_COLUMNS:
        cell = row.fields.get(name)
        if is_empty(cell):
            continue
        if not isinstance(cell, str):
            raise UserError(
                f"{row.origin}: `{name}` is the system message, so it must be a string, "
                f"not {cell!r:.80}. If it means something else, rename the column"
            )
        return cell
    return None


def history_of(row: Row) -> Messages | None:
    """Read `history`, as messages or `[question, answer]` pairs. Return None for anything else."""
    history: Any = row.fields.get("history")
    if is_empty(history):
        return []
    try:
        history = parse_cell(history, "`history`", row.origin)
    except UserError:
        return None
    if is_chat(history):
        return [{k: v for k, v in message.items() if v is not None} for message in history]
    if not isinstance(history, list) or not all(map(_is_exchange, history)):
        return None
    return [
        {"role": role, "content": text}
        for exchange in history
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _is_exchange(pair: Any) -> bool:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return is_pair and all(isinstance(text, str) for text in pair)


def template_columns(row: Row) -> dict[str, Any]:
    """Return the row's fields, with verl's `enable_thinking` column in `chat_template_kwargs`."""
    cell = row.fields.get("enable_thinking")
    if is_empty(cell):
        return row.fields
    text = str(cell).strip().lower()
    if text not in ("true", "false", "1", "0", "1.0", "0.0"):
        raise UserError(f"{row.origin}: `enable_thinking` must be true or false, not {cell!r:.80}")
    given = parse_cell(row.fields.get("chat_template_kwargs"), "chat_template_kwargs", row.origin)
    variables = {} if is_empty(given) else given
    if not isinstance(variables, dict) or variables.get("enable_thinking") is not None:
        return row.fields
    variables = variables | {"enable_thinking": text in ("true", "1", "1.0")}
    return row.fields | {"chat_template_kwargs": variables}
