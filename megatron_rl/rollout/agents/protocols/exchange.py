"""The interface between the endpoint and a protocol."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable

from megatron_rl.rollout.agents.errors import RequestError
from megatron_rl.rollout.agents.fields import Json
from megatron_rl.rollout.agents.replies import ChatResponse
from megatron_rl.rollout.agents.requests import ChatRequest


class Exchange(ABC):
    """One HTTP request in some protocol, with the methods that write its reply in that protocol.

    A subclass parses the body in its constructor, and raises `RequestError` to refuse it. A
    streamed reply consists of `opening_events`, any number of `keep_alive` events while the
    response is sampled, and `closing_events`. Each returns the text of server-sent events.
    """

    request: ChatRequest
    """This is the request, translated to a chat completion request."""

    @abstractmethod
    def as_json(self, response: ChatResponse) -> Json:
        """Return the body of a reply that is not streamed."""

    @abstractmethod
    def opening_events(self, prompt_tokens: int) -> str:
        """Return the events that start a stream, before anything has been sampled."""

    @abstractmethod
    def keep_alive(self) -> str:
        """Return an event that adds nothing to the reply, and keeps a client from timing out."""

    @abstractmethod
    def closing_events(self, response: ChatResponse) -> str:
        """Return the events that carry the whole response, and end the stream."""

    def error_events(self, error: RequestError) -> str | None:
        """Return a whole stream that reports an error, or None if an HTTP status reports it."""
        return None

    @staticmethod
    def error_body(error: RequestError) -> Json:
        """Return the body of an error's HTTP response. The default is OpenAI's format."""
        details = {"message": str(error), "param": error.param, "code": error.code}
        return {"error": details | {"type": "invalid_request_error"}}


def named_events(events: Iterable[Json]) -> str:
    """Return the text of server-sent events, each of which is named after its field `type`."""
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
