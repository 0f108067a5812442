"""Build the reply to an agent's request, as one JSON object or as a stream of events."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_rl.chat.replies import Reply
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.messages import ChatOptions
from megatron_rl.data.sample import Sample
from megatron_rl.rollout.agents.requests import ChatRequest
from megatron_rl.rollout.conversation import prefill_of, read_reply

Json = dict[str, Any]


@dataclass(frozen=True)
class ChatResponse:
    """The reply to one chat completion request, with the fields of OpenAI's API."""

    model: str
    choices: list[Json]
    prompt_tokens: int
    completion_tokens: int
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    created: int = field(default_factory=lambda: int(time.time()))

    def as_json(self) -> Json:
        """Return the reply as the JSON body of a response that is not streamed."""
        return self._head("chat.completion") | {"choices": self.choices, "usage": self._usage()}

    def as_events(self, with_usage: bool) -> str:
        """Return the reply as the text of a stream of server-sent events.

        The response is already complete, so all of a choice's text is in one event.

        Args:
            with_usage: Whether to end with an event that has the token counts.
        """
        head = self._head("chat.completion.chunk")
        chunks = [
            head | {"choices": [part]} for choice in self.choices for part in _stream_parts(choice)
        ]
        if with_usage:
            chunks.append(head | {"choices": [], "usage": self._usage()})
        return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }


def build_choice(
    sample: Sample, request: ChatRequest, options: ChatOptions, tokenizer: Tokenizer, seed: int
) -> Json:
    """Parse a sampled response into one entry of a reply's `choices`.

    Args:
        sample: The prompt and the response that was sampled for it.
        request: The agent's request.
        options: The tools and template variables with which the prompt was rendered.
        tokenizer: The run's tokenizer.
        seed: The sample's seed, from which the ids of its tool calls are derived.

    Returns:
        The choice's `message`, `logprobs` and `finish_reason`. The caller adds its `index`.
    """
    text = _cut_at_stop_string(
        tokenizer.decode_response(sample.response_ids.tolist()), request.stop_strings
    )
    if request.tool_choice == "none":
        options = options._replace(tools=None)
    reply = read_reply(tokenizer, sample, text, options, prefill_of(request.messages, options))
    if not request.parallel_tool_calls:
        reply = reply._replace(calls=reply.calls[:1])
    has_called = reply.calls and not sample.truncated
    return {
        "message": _message(reply, seed),
        "logprobs": _logprobs(sample, tokenizer) if request.logprobs else None,
        "finish_reason": "tool_calls" if has_called else sample.finish_reason,
    }


def _cut_at_stop_string(text: str, stop_strings: Sequence[str]) -> str:
    """Return the text before its first stop string, as clients expect.

    Only the client's text is cut. The stop string's tokens stay in the sample, and are trained on.
    """
    starts = [text.index(string) for string in stop_strings if string in text]
    return text[: min(starts, default=None)]


def _message(reply: Reply, seed: int) -> Json:
    """Return a parsed reply as a message in the format of OpenAI's API.

    The reasoning is given as both `reasoning_content` and `reasoning`, since clients differ in
    which they read.
    """
    message = reply.as_message(seed)
    if reply.reasoning is not None:
        message["reasoning"] = reply.reasoning
    if reply.calls:
        message["content"] = reply.content or None
    for call in message.get("tool_calls", []):
        function = call["function"]
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message


def _logprobs(sample: Sample, tokenizer: Tokenizer) -> Json:
    """Return the sampler's logprob of each response token, in the format of OpenAI's API."""
    assert sample.rollout_logprobs is not None
    pairs = zip(
        tokenizer.token_texts(sample.response_ids), sample.rollout_logprobs.tolist(), strict=True
    )
    return {
        "content": [
            {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
            for text, logprob in pairs
        ]
    }


def _stream_parts(choice: Json) -> Iterator[Json]:
    """Yield a choice as stream deltas: the role, the text, each call, and the finish reason."""
    message = dict(choice["message"])
    part = {"index": choice["index"], "finish_reason": None}
    calls = message.pop("tool_calls", [])
    # The first chunk has only the role, because the OpenAI SDK would count its logprobs twice.
    yield part | {"delta": {"role": message.pop("role")}}
    yield part | {"delta": message, "logprobs": choice["logprobs"]}
    for index, call in enumerate(calls):
        yield part | {"delta": {"tool_calls": [{"index": index, **call}]}}
    yield part | {"delta": {}, "finish_reason": choice["finish_reason"]}
