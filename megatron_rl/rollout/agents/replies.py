"""Parse the responses that were sampled for an agent's request into chat messages."""

import bisect
import json
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_rl.chat.replies import Reply, Response
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.messages import ChatOptions
from megatron_rl.data.sample import Sample
from megatron_rl.rollout.agents.fields import Json
from megatron_rl.rollout.agents.requests import ChatRequest
from megatron_rl.rollout.conversation import prefill_of, read_reply


@dataclass(frozen=True)
class ChatResponse:
    """The samples for one request, and the `choices` of a chat completion that they parse into."""

    samples: list[Sample]
    choices: list[Json]
    tokenizer: Tokenizer

    @property
    def prompt_tokens(self) -> int:
        """Return the number of tokens in the prompt, which all samples share."""
        return len(self.samples[0].prompt_ids)

    @property
    def completion_tokens(self) -> int:
        """Return the number of tokens that were sampled, in all choices together."""
        return sum(len(sample.response_ids) for sample in self.samples)

    def count_reasoning_tokens(self) -> int:
        """Return how many tokens of the first choice were sampled until its reasoning ended."""
        reasoning = self.choices[0]["message"].get("reasoning", "").strip()
        ids = self.samples[0].response_ids
        return bisect.bisect_left(
            range(len(ids)), True, key=lambda end: reasoning in self.tokenizer.decode(ids[:end])
        )


def build_choice(
    sample: Sample,
    request: ChatRequest,
    options: ChatOptions,
    tokenizer: Tokenizer,
    seed: int,
    call_opening: str = "",
) -> Json:
    """Parse a sampled response into one entry of a reply's `choices`.

    Args:
        sample: The prompt and the response that was sampled for it.
        request: The agent's request.
        options: The tools and template variables with which the prompt was rendered.
        tokenizer: The run's tokenizer.
        seed: The sample's seed, from which the ids of its tool calls are derived.
        call_opening: The start of a forced tool call, with which the prompt ends.

    Returns:
        The choice's `message`, `logprobs` and `finish_reason`. As in vLLM, `stop_reason` is the
        request's stop string that ended it, or None. The caller adds its `index`.
    """
    text, stop_string = _cut_at_stop_string(
        tokenizer.decode_response(sample.response_ids.tolist()), request.stop_strings
    )
    if request.tool_choice == "none":
        options = options._replace(tools=None)
    if call_opening:
        response = Response(call_opening + text, is_cut_off=sample.truncated)
        reply = tokenizer.template.tool_support(options).parser.parse(response, request.tools)
    else:
        reply = read_reply(tokenizer, sample, text, options, prefill_of(request.messages, options))
    if request.forced_tool and reply.calls:
        # Sampling is free after the opening, so the model may have gone on to another tool.
        calls = [call for call in reply.calls if call.name == request.forced_tool]
        reply = reply._replace(calls=calls) if calls else Reply(None, call_opening + text, [])
    if not request.parallel_tool_calls:
        reply = reply._replace(calls=reply.calls[:1])
    has_called = reply.calls and not sample.truncated
    return {
        "message": _message(reply, seed),
        "logprobs": _logprobs(sample, tokenizer) if request.logprobs else None,
        "finish_reason": "tool_calls" if has_called else sample.finish_reason,
        "stop_reason": stop_string,
    }


def _cut_at_stop_string(text: str, stop_strings: Sequence[str]) -> tuple[str, str | None]:
    """Return the text before its first stop string, as clients expect, and that string or None.

    Only the client's text is cut. The stop string's tokens stay in the sample, and are trained on.
    """
    first = min((string for string in stop_strings if string in text), key=text.index, default=None)
    return (text if first is None else text.partition(first)[0]), first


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
