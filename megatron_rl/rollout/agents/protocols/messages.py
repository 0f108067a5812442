"""Answer a request of Anthropic's Messages API."""

import json
import secrets
from collections.abc import Iterator

from megatron_rl.rollout.agents.errors import ContextIsFull, RequestError
from megatron_rl.rollout.agents.fields import Json
from megatron_rl.rollout.agents.protocols.exchange import Exchange, named_events
from megatron_rl.rollout.agents.protocols.messages_request import MessagesRequest
from megatron_rl.rollout.agents.replies import ChatResponse

# Clients keep a block of thinking only if it has a signature. The endpoint never checks one.
_SIGNATURE = "unsigned"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large"}


class MessagesExchange(Exchange):
    """One `POST v1/messages`, built from the request's body."""

    def __init__(self, body: bytes) -> None:
        given = MessagesRequest.parse(body)
        self.request = given.as_chat_request()
        self._asks_for_thinking = given.asks_for_thinking
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
        }

    def as_json(self, response: ChatResponse) -> Json:
        """Return the message object."""
        content = list(self._blocks(response))
        usage = _usage(response.prompt_tokens, response.completion_tokens)
        return self._head | {"content": content, "usage": usage} | _ending(response)

    def opening_events(self, prompt_tokens: int) -> str:
        """Return the event that starts an empty message."""
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._head | empty | {"usage": _usage(prompt_tokens, 0)}
        return named_events([{"type": "message_start", "message": message}])

    def keep_alive(self) -> str:
        """Return a ping."""
        return named_events([{"type": "ping"}])

    def closing_events(self, response: ChatResponse) -> str:
        """Return the events of each content block, and those that end the message."""
        events = []
        for index, block in enumerate(self._blocks(response)):
            events += [event | {"index": index} for event in _block_events(block)]
        usage = _usage(response.prompt_tokens, response.completion_tokens)
        events.append({"type": "message_delta", "delta": _ending(response), "usage": usage})
        return named_events([*events, {"type": "message_stop"}])

    @staticmethod
    def error_body(error: RequestError) -> Json:
        """Return an error in Anthropic's format. Clients recognize a full context by its text."""
        message = str(error)
        if isinstance(error, ContextIsFull):
            message = f"prompt is too long: {error.length} tokens > {error.room} maximum"
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _blocks(self, response: ChatResponse) -> Iterator[Json]:
        """Yield the content blocks of a reply: its thinking, its text and its tool calls."""
        message = response.choices[0]["message"]
        calls = message.get("tool_calls", [])
        # A client that has not asked for thinking may read its answer from `content[0].text`. It
        # still gets the thinking before a call, which templates show again in the next prompt.
        if message.get("reasoning") and (self._asks_for_thinking or calls):
            yield {"type": "thinking", "thinking": message["reasoning"], "signature": _SIGNATURE}
        if message["content"] is not None:
            yield {"type": "text", "text": message["content"]}
        for call in calls:
            name = call["function"]["name"]
            arguments = json.loads(call["function"]["arguments"])
            yield {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _usage(input_tokens: int, output_tokens: int) -> Json:
    return {"input_tokens": input_tokens, "output_tokens": output_tokens}


def _ending(response: ChatResponse) -> Json:
    """Return the fields that say why a response ended."""
    choice = response.choices[0]
    if choice["finish_reason"] == "stop" and choice["stop_reason"] is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": choice["stop_reason"]}
    return {"stop_reason": _STOP_REASONS[choice["finish_reason"]], "stop_sequence": None}


def _block_events(block: Json) -> Iterator[Json]:
    """Yield the events that start a content block empty, fill it and stop it."""
    empty: Json
    if block["type"] == "thinking":
        empty = {"thinking": "", "signature": ""}
        deltas = [
            {"type": "thinking_delta", "thinking": block["thinking"]},
            {"type": "signature_delta", "signature": block["signature"]},
        ]
    elif block["type"] == "text":
        empty = {"text": ""}
        deltas = [{"type": "text_delta", "text": block["text"]}]
    else:
        empty = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    yield {"type": "content_block_start", "content_block": block | empty}
    for delta in deltas:
        yield {"type": "content_block_delta", "delta": delta}
    yield {"type": "content_block_stop"}
