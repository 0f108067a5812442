"""A chat completion as clients read it, whole or as a stream of events."""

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
    """The answer to one request."""

    model: str
    choices: list[Json]
    prompt_tokens: int
    completion_tokens: int
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self) -> Json:
        return self._head("chat.completion") | {"choices": self.choices, "usage": self._usage()}

    def events(self, with_usage: bool) -> str:
        """Server-sent events. Engines give whole responses, so each part is one event."""
        head = self._head("chat.completion.chunk")
        chunks = [head | {"choices": [part]} for each in self.choices for part in _parts(each)]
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


def choice_of(
    sample: Sample, request: ChatRequest, options: ChatOptions, tokenizer: Tokenizer, seed: int
) -> Json:
    """Parse one sample into a choice of the response. The caller adds its `index`."""
    text = _before_any(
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


def _before_any(text: str, stop_strings: Sequence[str]) -> str:
    """Clients expect a stop string to be cut off. Its tokens are still trained."""
    return text[: min((text.index(each) for each in stop_strings if each in text), default=None)]


def _message(reply: Reply, seed: int) -> Json:
    """Return the reply as the protocol has it. Clients look for reasoning under two names."""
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
    assert sample.rollout_logprobs is not None
    pairs = zip(tokenizer.spell(sample.response_ids), sample.rollout_logprobs.tolist(), strict=True)
    return {
        "content": [
            {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
            for text, logprob in pairs
        ]
    }


def _parts(choice: Json) -> Iterator[Json]:
    message, part = dict(choice["message"]), {"index": choice["index"], "finish_reason": None}
    calls = message.pop("tool_calls", [])
    # The OpenAI SDK adds the first chunk's logprobs up twice, so that one has only the role.
    yield part | {"delta": {"role": message.pop("role")}}
    yield part | {"delta": message, "logprobs": choice["logprobs"]}
    for index, call in enumerate(calls):
        yield part | {"delta": {"tool_calls": [{"index": index, **call}]}}
    yield part | {"delta": {}, "finish_reason": choice["finish_reason"]}
