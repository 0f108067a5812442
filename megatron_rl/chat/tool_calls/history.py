"""Rewrite the earlier turns of a chat into a form that its template renders without loss."""

from collections import deque
from typing import Any

from megatron_rl.data.messages import REASONING_FIELDS, ChatOptions, Messages, for_template


def one_call_per_message(messages: Messages) -> Messages:
    """Give each of a message's calls a message of its own, followed by that call's result.

    A result belongs to the call whose id it carries. Results without such an id go in order.
    """
    rewritten = []
    remaining = deque(messages)
    while remaining:
        message = remaining.popleft()
        calls = message.get("tool_calls")
        if not isinstance(calls, list) or len(calls) < 2:
            rewritten.append(message)
            continue
        results = []
        while remaining and remaining[0].get("role") == "tool":
            results.append(remaining.popleft())
        rewritten += _interleaved(message, calls, results)
    return rewritten


def _interleaved(message: dict[str, Any], calls: list[Any], results: Messages) -> Messages:
    ids = [str(call.get("id")) if isinstance(call, dict) else "" for call in calls]
    positions = {call_id: position for position, call_id in enumerate(ids) if call_id != "None"}
    if len(positions) < len(calls):  # Some ids are missing or repeated, so only the order counts.
        positions = {}
    rounds = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
    rounds[0] = [message | {"tool_calls": calls[:1]}]
    for index, result in enumerate(results):
        position = positions.get(str(result.get("tool_call_id")), min(index, len(calls) - 1))
        rounds[position].append(result)
    return [part for round_ in rounds for part in round_]


def for_harmony(
    messages: Messages, options: ChatOptions, origin: str
) -> tuple[Messages, ChatOptions]:
    """Adapt a chat to gpt-oss's template, which fails on two things that the protocol allows.

    The template needs a description for each tool. It also has room for only one text before a
    call, so a message's reasoning and content are joined there.
    """
    tools = options.tools and [_with_description(tool) for tool in options.tools]
    messages = [_with_one_text(for_template(message, False, origin)) for message in messages]
    return messages, options._replace(tools=tools)


def _with_description(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function", tool)
    if not isinstance(function, dict):
        return tool
    described = function | {"description": function.get("description") or ""}
    return {"type": "function", "function": described}


def _with_one_text(message: dict[str, Any]) -> dict[str, Any]:
    if not ("reasoning" in message and "tool_calls" in message):
        return message
    text = "\n".join(filter(None, [message["reasoning"], message["content"]]))
    return message | dict.fromkeys(REASONING_FIELDS, text) | {"content": ""}
