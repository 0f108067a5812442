"""Converting ShareGPT and Alpaca rows, as LLaMA-Factory and Axolotl read them, to `messages`."""

from typing import Any

from megatron_rl.data.columns import history_of, is_empty, template_columns, with_context
from megatron_rl.data.files.text import Row
from megatron_rl.data.messages import Messages, parse_cell
from megatron_rl.runtime.errors import UserError

SHAREGPT_COLUMNS = ("conversations", "conversation")
ALPACA_COLUMNS = ("instruction", "input", "output")

_RESPONSES = ("response", "response_ids")
_CALL = "function_call"
_SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("human", "user"),
    "assistant": ("gpt", "assistant", "chatgpt", "bard", "bing", "model"),
    "tool": ("observation", "tool", "ipython", "function", "function_response", "tool_response"),
    _CALL: ("function_call", "tool_call"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
# With these, Axolotl trains only some characters of a message.
_SPAN_FLAGS = ("train_detail", "training_detail")


def with_standard_text(row: Row) -> Row:
    """Return a row whose text is in `messages` or `prompt`, with its context columns applied.

    ShareGPT and Alpaca rows get `messages`. A row that holds its prompt's token ids is returned
    as it is, since none of its text is read.

    One malformed example must not end the reading of its file. Its `messages` hold the error
    instead, which `prompt_from_cell` raises when the row is rendered and can be left out.
    """
    if _has(row, "prompt_ids", "new_prompt_ids"):
        return row
    if _has(row, "prompt") and any(row.fields.get(name) is not None for name in _RESPONSES):
        return _with_context_columns(row)
    try:
        is_standard = _has(row, "messages", "completion")
        fields = row.fields if is_standard else _from_other_format(row)
        return _with_context_columns(Row(fields, row.origin))
    except UserError as error:
        return Row({"messages": UserError(str(error))}, row.origin)


def _with_context_columns(row: Row) -> Row:
    fields = dict(template_columns(row))
    if not _has(row, *_RESPONSES):
        if isinstance(fields.get("messages"), str):  # which can only be a list, written as text
            fields["messages"] = parse_cell(fields["messages"], "`messages`", row.origin)
        for name in fields.keys() & {"messages", "completion"}:
            fields[name] = standard_messages(fields[name], row.origin)
        if "messages" in fields:
            fields["messages"] = with_context(fields["messages"], row)
    if "prompt" in fields:
        fields["prompt"] = with_context(standard_messages(fields["prompt"], row.origin), row)
    return Row(fields, row.origin)


def standard_messages(value: Any, origin: str) -> Any:
    """Convert a list of ShareGPT turns, with `from` and `value`. Return anything else as it is."""
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return value
    if any(turn.get("from") is not None and turn.get("role") is None for turn in value):
        return _from_turns(value, origin)
    for message in value:
        _refuse_unread_fields(message, origin)
    return value


def alpaca_question(fields: dict[str, Any]) -> str:
    """Join `instruction` and `input` with a line break, as LLaMA-Factory does."""
    parts = [fields.get("instruction"), fields.get("input")]
    return "\n".join(str(part) for part in parts if not is_empty(part))


def _has(row: Row, *names: str) -> bool:
    return any(not is_empty(row.fields.get(name)) for name in names)


def _from_other_format(row: Row) -> dict[str, Any]:
    """Return the fields with `messages` in place of a ShareGPT or Alpaca row's own columns."""
    fields = row.fields
    columns = [name for name in SHAREGPT_COLUMNS if _has(row, name)]
    is_alpaca = "output" in fields and bool(fields.keys() & {"instruction", "input"})
    if columns:
        messages = _from_sharegpt(row, columns[0])
    elif is_alpaca:
        messages = _from_alpaca(row)
    elif (blank := fields.keys() & SHAREGPT_COLUMNS) and "completion" not in fields:
        raise UserError(f"{row.origin}: `{min(blank)}` is empty")
    else:
        return fields
    if str(fields.get("kto_tag")).lower() == "false":
        raise UserError(
            f"{row.origin}: `kto_tag` marks this response as a bad one, and SFT would imitate it"
        )
    # Many such data sets repeat the conversation in `prompt`, `response` or `text`.
    replaced = (*SHAREGPT_COLUMNS, *ALPACA_COLUMNS, "prompt", "response", "completion", "text")
    converted = {name: value for name, value in fields.items() if name not in replaced}
    if not isinstance(converted.get("metadata") or {}, dict):
        converted["metadata"] = {"metadata": converted["metadata"]}
    if "tools" in converted:
        converted["tools"] = _with_wrapped_schemas(converted["tools"], row.origin)
    return converted | {"messages": messages}


def _from_alpaca(row: Row) -> Messages:
    fields = row.fields
    for name in ALPACA_COLUMNS:
        if isinstance(fields.get(name), list | dict) and fields[name]:
            raise UserError(f"{row.origin}: `{name}` must be a string, not {fields[name]!r:.80}")
    if history_of(row) is None:
        raise UserError(
            f"{row.origin}: `history` must be a list of [question, answer] pairs, "
            f"not {fields['history']!r:.80}"
        )
    question = alpaca_question(fields)
    if not question:
        raise UserError(f"{row.origin}: `instruction` and `input` are both empty")
    answer = "" if is_empty(fields["output"]) else str(fields["output"])
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": answer},
    ]


def _from_sharegpt(row: Row, column: str) -> Messages:
    turns = parse_cell(row.fields[column], f"`{column}`", row.origin)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(
            f"{row.origin}: `{column}` must be a list of objects with `from` and `value`, "
            f"not {turns!r:.80}"
        )
    messages = _from_turns(turns, row.origin)
    if _has(row, "chosen") and not (messages and messages[-1]["role"] == "assistant"):
        raise UserError(
            f"{row.origin}: this is a preference row, whose answer is in `chosen`. "
            f"To imitate that answer, append it to `{column}`"
        )
    return messages


def _from_turns(turns: list[dict[str, Any]], origin: str) -> Messages:
    """Convert each turn. Its other fields, such as `weight` and `loss`, stay on the message."""
    messages: Messages = []
    for turn in turns:
        _refuse_unread_fields(turn, origin)
        message = {name: value for name, value in turn.items() if value is not None}
        speaker = message.pop("from", message.pop("role", None))
        role = _ROLES.get(str(speaker).strip().lower().replace("-", "_"))
        if role is None:
            raise UserError(
                f"{origin}: a turn is `from` {speaker!r:.40}, which is none of "
                "human, gpt, system, function_call and observation"
            )
        if not turn.keys() & {"value", "content", "tool_calls"}:
            raise UserError(f"{origin}: a turn has no `value`; it has {', '.join(turn)}")
        content = message.pop("value", message.pop("content", ""))
        if role != _CALL:
            messages.append({"role": role, "content": content, **message})
            continue
        reasoning, calls = _split_calls(content, origin)
        previous = messages[-1] if messages else {}
        flags = {k: v for k, v in previous.items() if k not in ("role", "content", "tool_calls")}
        # Text and the calls that follow it are one response, since nobody spoke in between.
        if previous.get("role") == "assistant" and not reasoning and flags == message:
            previous["tool_calls"] = [*previous.get("tool_calls", []), *calls]
        else:
            messages.append(
                {"role": "assistant", "content": reasoning, "tool_calls": calls, **message}
            )
    return messages


def _split_calls(value: Any, origin: str) -> tuple[str, list[dict[str, Any]]]:
    """Split a `function_call` turn into any `<think>` block before its calls, and the calls."""
    reasoning = ""
    if isinstance(value, str):
        if value.lstrip().startswith("<think>"):
            thought, end, value = value.partition("</think>")
            reasoning = thought + end
        value = value.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
    parsed = parse_cell(value, "a `function_call` turn", origin)
    functions = parsed if isinstance(parsed, list) else [parsed]
    if not functions or not all(isinstance(call, dict) and "name" in call for call in functions):
        raise UserError(
            f"{origin}: a `function_call` turn must hold JSON with `name` and `arguments`, "
            f"not {value!r:.80}"
        )
    return reasoning, [{"type": "function", "function": function} for function in functions]


def _with_wrapped_schemas(cell: Any, origin: str) -> Any:
    """Wrap each bare function in `{"type": "function", ...}`, which chat templates expect."""
    tools = parse_cell(cell, "`tools`", origin)
    if not isinstance(tools, list):
        return None if is_empty(tools) else tools
    return [
        {"type": "function", "function": tool}
        if isinstance(tool, dict) and "name" in tool and "function" not in tool
        else tool
        for tool in tools
    ]


def _refuse_unread_fields(message: dict[str, Any], origin: str) -> None:
    for name in _SPAN_FLAGS:
        if not is_empty(message.get(name)):
            raise UserError(
                f"{origin}: a message has `{name}`, but only whole messages can be trained or "
                "masked. Use `train: true` or `train: false`"
            )
    if not is_empty(message.get("images")):
        raise UserError(f"{origin}: a message has `images`; only text is read")
