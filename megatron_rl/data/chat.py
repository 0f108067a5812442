"""Chat messages and tools, from the forms that files hold to the one that templates take."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron_rl.runtime.errors import UserError, warn_once

CHAT_COLUMNS = ("tools", "chat_template_kwargs")
ROLES = ("system", "user", "assistant", "developer", "tool", "ipython")

Messages = list[dict[str, Any]]

_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?=.*\b(?:role|from)["']\s*:)""", re.DOTALL)


class ChatOptions(NamedTuple):
    """What a row gives the template besides its messages."""

    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}
    """Its `chat_template_kwargs`."""
    may_continue: bool = True
    """Whether a last message that is the assistant's is written on, or followed by a new one."""


def chat_options(fields: Mapping[str, Any], origin: str) -> ChatOptions:
    """A row's `tools` and `chat_template_kwargs`, which a table may hold as text."""
    tools, variables = (_from_cell(fields.get(name), name, origin) for name in CHAT_COLUMNS)
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        warn_once("`tools` is not a list of JSON schemas, so the template does not get it", origin)
        tools = None
    if variables and not isinstance(variables, dict):
        raise UserError(
            f"{origin}: `chat_template_kwargs` must be an object, not {variables!r:.80}"
        )
    # Llama's template takes an empty list for a reason to explain how tools are called.
    return ChatOptions(tools or None, _without_nulls(variables or {}))


def is_written_chat(value: Any) -> bool:
    """Return whether the value is text that spells a list of messages, as a CSV cell does.

    A list that is never closed counts too, since spreadsheets cut long cells short.
    """
    if not (isinstance(value, str) and _WRITTEN_MESSAGES.match(value)):
        return False
    return value.rstrip().endswith("]") or not re.search(r"\}\s*\]", value)


def prompt_from_cell(prompt: Any, origin: str) -> Any:
    """Drop the null fields that tables add to chat messages. A string always stays a string.

    Only CSV cannot hold a list, so only its reader parses text as messages.
    """
    if isinstance(prompt, UserError):  # from a row that could not be converted to messages
        raise prompt
    if is_written_chat(prompt):
        warn_once(
            "a string looks like a list of messages, and is used as plain text. "
            "For a chat, store the list itself and not its JSON",
            origin,
        )
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return list(map(_without_nulls, prompt))
    return prompt


def is_chat(value: Any) -> bool:
    """Whether it is a list of one or more messages, each with a role and content or calls."""
    if not isinstance(value, list) or not value:
        return False
    return all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and {"content", "tool_calls"} & set(message)
        for message in value
    )


def as_messages(text: str | Messages) -> Messages:
    """A new list. A string is the user's."""
    return [{"role": "user", "content": text}] if isinstance(text, str) else list(text)


def for_template(message: dict[str, Any], keep_parts: bool, origin: str) -> dict[str, Any]:
    """As a server's chat route prepares it. Parts are joined unless the template reads them."""
    message = {"content": ""} | _without_nulls(message)
    content, role = message["content"], message["role"].strip().lower()
    if role in ROLES:
        message["role"] = role
    if isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
        texts = [_text_of(part, origin) for part in content]
        parts = [{"type": "text", "text": text} for text in texts]
        message["content"] = parts if keep_parts and len(parts) > 1 else "\n".join(texts)
    elif isinstance(content, int | float):
        message["content"] = str(content)
    elif not isinstance(content, str) and message["role"] not in ("tool", "ipython"):
        raise UserError(
            f"{origin}: a message's content must be a string or text parts, not {content!r:.80}"
        )
    calls = message.pop("tool_calls", None)
    if calls:
        calls = _from_cell(calls, "tool_calls", origin)
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise UserError(f"{origin}: `tool_calls` must be a list of objects, not {calls!r:.80}")
        message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return message


def _text_of(part: dict[str, Any], origin: str) -> str:
    if part["type"] not in ("text", "input_text") or not isinstance(part.get("text"), str):
        raise UserError(
            f"{origin}: a message has a part of type `{part['type']}`; only text is read"
        )
    return part["text"]


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients hold them as JSON text, which a template would quote a second time."""
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except (ValueError, RecursionError):  # a model once wrote it so
        return call
    return call | {"function": function | {"arguments": arguments}}


def _from_cell(cell: Any, what: str, origin: str) -> Any:
    """A list or an object, written as JSON or, by pandas, as Python prints it."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    if "{" not in cell:  # such as "[calculator, search]", which is the user's own text
        return cell
    raise UserError(f"{origin}: cannot read {what}, {cell!r:.80}: write it as JSON")


parse_cell = _from_cell


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
