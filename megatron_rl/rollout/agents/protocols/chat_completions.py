"""Answer a request of OpenAI's chat completions API."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator

from megatron_rl.rollout.agents.fields import Json
from megatron_rl.rollout.agents.protocols.exchange import Exchange
from megatron_rl.rollout.agents.replies import ChatResponse
from megatron_rl.rollout.agents.requests import ChatRequest


class ChatExchange(Exchange):
    """One `POST chat/completions`, built from the request's body."""

    def __init__(self, body: bytes) -> None:
        self.request = ChatRequest.parse(body)
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": self.request.model,
        }

    def as_json(self, response: ChatResponse) -> Json:
        """Return the completion object."""
        fields = {"choices": response.choices, "usage": _usage(response)}
        return self._head | {"object": "chat.completion"} | fields

    def opening_events(self, prompt_tokens: int) -> str:
        """Return a chunk with the role for each choice."""
        role = {"role": "assistant"}
        return self._chunks(_part(index, role) for index in range(self.request.n))

    def keep_alive(self) -> str:
        """Return a chunk with an empty delta.

        A comment line would not do, because some clients time the gap between parsed chunks.
        """
        return self._chunks([_part(0, {})])

    def closing_events(self, response: ChatResponse) -> str:
        """Return each choice's chunks, and the token counts if the request asked for them."""
        events = self._chunks(part for choice in response.choices for part in _parts_of(choice))
        if self.request.stream_options.include_usage:
            events += self._event({"choices": [], "usage": _usage(response)})
        return events + "data: [DONE]\n\n"

    def _chunks(self, parts: Iterable[Json]) -> str:
        return "".join(self._event({"choices": [part]}) for part in parts)

    def _event(self, fields: Json) -> str:
        chunk = self._head | {"object": "chat.completion.chunk"} | fields
        return f"data: {json.dumps(chunk)}\n\n"


def _usage(response: ChatResponse) -> Json:
    return {
        "prompt_tokens": response.prompt_tokens,
        "completion_tokens": response.completion_tokens,
        "total_tokens": response.prompt_tokens + response.completion_tokens,
    }


def _part(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "finish_reason": None}


def _parts_of(choice: Json) -> Iterator[Json]:
    """Yield a choice as stream deltas: all of the text, each call, and the finish reason."""
    index = choice["index"]
    message = dict(choice["message"])
    del message["role"]
    calls = message.pop("tool_calls", [])
    yield _part(index, message) | {"logprobs": choice["logprobs"]}
    for number, call in enumerate(calls):
        yield _part(index, {"tool_calls": [{"index": number, **call}]})
    yield _part(index, {}) | {"finish_reason": choice["finish_reason"]}
