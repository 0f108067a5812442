"""Chat messages and tools, from the forms that files hold to the one that templates take."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from megatron_rl.data.left_out import Unusable
from megatron_rl.runtime.errors import UserError, warn_once

CHAT_COLUMNS = ("tools", "chat_template_kwargs")
ROLES = ("system", "user", "assistant", "developer", "tool", "ipython")
TOOL_ROLES = ("tool", "ipython")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""Files, clients and templates each use one of these names for a message's reasoning."""
LOSS_FLAGS = ("weight", "loss", "loss_mask", "step_loss_mask", "train", "training")
"""The fields with which trainers' files say whether a message is trained."""
# Other programs give columns of these names to the template.
_TEMPLATE_COLUMNS = ("reasoning_effort", "documents")

Messages = list[dict[str, Any]]

_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?=.*\b(?:role|from)["']\s*:)""", re.DOTALL)


class ChatOptions(NamedTuple):
    """What a row gives the template besides its messages."""

    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}
    """Its `chat_template_kwargs`."""
    may_continue: bool = True
    """Whether a last message that is the assistant's is written on, or followed by a new one."""
    is_example: bool = False
    """Whether this is an SFT row, which is unusable if the template leaves out any part of it."""
    sampled: Sequence[str] = ()
    """The episode's responses in which the model itself wrote a turn token, which stays one."""


def chat_options(fields: Mapping[str, Any], origin: str, is_example: bool = False) -> ChatOptions:
    """Read a row's `tools` and `chat_template_kwargs`, which a table may hold as text."""
    tools, variables = (parse_cell(fields.get(name), name, origin) for name in CHAT_COLUMNS)
    if variables and not isinstance(variables, dict):
        raise UserError(
            f"{origin}: `chat_template_kwargs` must be an object, not {variables!r:.80}"
        )
    variables = _without_nulls(variables or {})
    source = fields.get("chat_template")
    if isinstance(source, str) and ("{{" in source or "{%" in source):
        variables.setdefault("chat_template", source)
    for name in _TEMPLATE_COLUMNS:
        if fields.get(name) not in (None, "") and name not in variables:
            warn_once(
                f"the column `{name}` does not reach the chat template. "
                "If it should, put it inside `chat_template_kwargs`",
                origin,
            )
    return ChatOptions(_schemas(tools, origin, is_example), variables, is_example=is_example)


def _schemas(tools: Any, origin: str, is_example: bool) -> list[dict[str, Any]] | None:
    """Read a list of schemas, a list of their JSON texts, or a single schema."""
    # Llama's template takes an empty list for a reason to explain how tools are called.
    if not tools:
        return None
    if isinstance(tools, dict) and {"function", "name"} & set(tools):
        return [tools]
    if isinstance(tools, list):
        schemas = [parse_cell(tool, "tools", origin) for tool in tools]
        if all(isinstance(schema, dict) for schema in schemas):
            return schemas
    problem = "`tools` is not a list of JSON schemas, so the template does not get it"
    if is_example:
        raise Unusable.because(problem, origin, "correct the column, or rename it")
    warn_once(problem, origin)
    return None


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
        and {"content", "tool_calls", "function_call", *REASONING_FIELDS} & set(message)
        for message in value
    )


def as_messages(text: str | Messages) -> Messages:
    """A new list. A string is the user's."""
    return [{"role": "user", "content": text}] if isinstance(text, str) else list(text)


def is_trained(message: Mapping[str, Any], origin: str) -> bool:
    """Say whether SFT trains this message: it is the assistant's, and no flag turns it off."""
    if message["role"].strip().lower() != "assistant":
        return False
    for name in LOSS_FLAGS:
        flag = str(message.get(name)).strip().lower()
        if flag in ("0", "0.0", "false", "no"):
            return False
        if flag not in ("1", "1.0", "true", "yes", "none", "nan", ""):
            reason = f"a message's `{name}` must be 0, 1, true or false"
            raise Unusable.because(reason, origin, f"it is {message[name]!r:.40}")
    return True


def for_template(
    message: dict[str, Any], keep_parts: bool, origin: str, arguments_as_text: bool = False
) -> dict[str, Any]:
    """Check a message, and return it in the form that a server's chat route gives a template.

    Args:
        keep_parts: Leave content in parts. Otherwise the parts are joined by line breaks.
        arguments_as_text: Give each call's arguments as JSON text, and not as an object.
    """
    message = {"content": ""} | _without_nulls(message)
    role = message["role"].strip().lower()
    if role in ROLES:
        message["role"] = role
    elif role == "function":  # OpenAI's older name
        message["role"] = "tool"
    _unify_reasoning(message, origin)
    message["content"] = _content(message, keep_parts, origin)
    calls = parse_cell(message.pop("tool_calls", None), "tool_calls", origin)
    if single_call := parse_cell(message.pop("function_call", None), "function_call", origin):
        calls = calls or [single_call]
    if calls:
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise UserError(f"{origin}: `tool_calls` must be a list of objects, not {calls!r:.80}")
        message["tool_calls"] = [_standard_call(call, arguments_as_text) for call in calls]
    return message


def _unify_reasoning(message: dict[str, Any], origin: str) -> None:
    """Put the message's reasoning under every name that a template may read."""
    given = [message.pop(name) for name in REASONING_FIELDS if name in message]
    if isinstance(message["content"], list):
        # Mistral's and Anthropic's messages hold reasoning as a part of the content.
        given += [part.get("thinking") for part in message["content"] if _is_thinking(part)]
        message["content"] = [part for part in message["content"] if not _is_thinking(part)]
    if not all(isinstance(text, str) for text in given if text):
        raise UserError(f"{origin}: a message's reasoning must be a string, not {given!r:.80}")
    texts = dict.fromkeys(text for text in given if text and text.strip())
    if texts:
        message |= dict.fromkeys(REASONING_FIELDS, "\n".join(texts))


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _content(message: dict[str, Any], keep_parts: bool, origin: str) -> Any:
    content = message["content"]
    is_result = message["role"] in TOOL_ROLES
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    if is_parts and (content or not is_result):
        texts = [_text_of(part, origin) for part in content]
        parts = [{"type": "text", "text": text} for text in texts]
        return parts if keep_parts and len(parts) > 1 else "\n".join(texts)
    if isinstance(content, int | float):
        return str(content)
    if not isinstance(content, str) and not is_result:
        raise UserError(
            f"{origin}: a message's content must be a string or text parts, not {content!r:.80}"
        )
    return content


def _text_of(part: dict[str, Any], origin: str) -> str:
    is_text = part["type"] in ("text", "input_text", "output_text")
    if not is_text or not isinstance(part.get("text"), str):
        raise UserError(
            f"{origin}: a message has a part of type `{part['type']}`; only text is read"
        )
    return part["text"]


def _standard_call(call: dict[str, Any], arguments_as_text: bool) -> dict[str, Any]:
    """Return a call in OpenAI's nested form, with its arguments as the template wants them."""
    if "function" not in call and "name" in call:
        function = {name: value for name, value in call.items() if name not in ("id", "type")}
        call = {name: call[name] for name in call.keys() & {"id"}} | {"function": function}
    if not isinstance(call.get("function"), dict):
        return call
    function = _without_nulls(call["function"])
    if "arguments" not in function:
        function["arguments"] = function.pop("parameters", {})  # Llama's name for them
    arguments = function["arguments"] or {}
    if arguments_as_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    elif not arguments_as_text and isinstance(arguments, str):
        # Most templates would quote JSON text a second time. What is not JSON stays as written.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    kind = call.get("type") or "function"
    return call | {"type": kind, "function": function | {"arguments": arguments}}


def parse_cell(cell: Any, what: str, origin: str) -> Any:
    """A list or an object, written as JSON or, by pandas, as Python prints it."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    if "{" not in cell:  # such as "[calculator, search]", which is the user's own text
        return cell
    raise UserError(f"{origin}: cannot read {what}, {cell!r:.80}: write it as JSON")


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def flag_or_same(value: Any) -> Any:
    """Turn the words "true" and "false" into booleans, and return any other value as it is.

    Templates test `enable_thinking is false`, which does not hold for the word "false".
    """
    return {"true": True, "false": False}.get(value.lower(), value) if type(value) is str else value
