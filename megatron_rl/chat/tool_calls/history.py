"""Rewrite the earlier turns of a chat into a form that its template renders without loss."""

from collections import deque
from typing import Any

from megatron_rl.data.messages import REASONING_FIELDS, ChatOptions, Messages, normalize_message


def one_call_per_message(messages: Messages) -> Messages:
    """Split each message that has several tool calls into one message for each call.

    Each new message is followed by the result of its call. Results are matched to calls by their
    `tool_call_id`, or by their order if the ids are missing or repeated. This is needed for
    templates that accept only one call in a message, such as Llama 3.1's and gpt-oss's.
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
        rewritten += _interleave(message, calls, results)
    return rewritten


def _interleave(message: dict[str, Any], calls: list[Any], results: Messages) -> Messages:
    """Return one assistant message for each call, each followed by that call's results."""
    ids = [str(call.get("id")) if isinstance(call, dict) else "" for call in calls]
    positions = {call_id: position for position, call_id in enumerate(ids) if call_id != "None"}
    if len(positions) < len(calls):  # Some ids are missing or repeated, so only the order counts.
        positions = {}
    exchanges = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
    exchanges[0] = [message | {"tool_calls": calls[:1]}]
    for index, result in enumerate(results):
        position = positions.get(str(result.get("tool_call_id")), min(index, len(calls) - 1))
        exchanges[position].append(result)
    return [part for exchange in exchanges for part in exchange]


def for_harmony(
    messages: Messages, options: ChatOptions, origin: str
) -> tuple[Messages, ChatOptions]:
    """Adapt a chat to gpt-oss's template, which fails on two things that OpenAI's API allows.

    The template needs a description for each tool, so an empty one is added. It also has room for
    only one text before a call, so a message's content is appended to its reasoning there.

    Args:
        messages: The chat.
        options: Its tools and template variables.
        origin: The name of the chat, for error messages.

    Returns:
        The adapted messages and options.
    """
    tools = options.tools and [_with_description(tool) for tool in options.tools]
    messages = [
        _join_content_to_reasoning(normalize_message(message, False, origin))
        for message in messages
    ]
    return messages, options._replace(tools=tools)


def _with_description(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function", tool)
    if not isinstance(function, dict):
        return tool
    described = function | {"description": function.get("description") or ""}
    return {"type": "function", "function": described}


def _join_content_to_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Move the content of a message that has both reasoning and tool calls into its reasoning."""
    if not ("reasoning" in message and "tool_calls" in message):
        return message
    text = "\n".join(filter(None, [message["reasoning"], message["content"]]))
    return message | dict.fromkeys(REASONING_FIELDS, text) | {"content": ""}
