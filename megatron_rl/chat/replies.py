"""Split the text that a model sampled into its reasoning, its content and its tool calls.

Every parser here follows one rule. A call is returned only if the model wrote all of it, outside
its reasoning, while it had tools. All other text stays reasoning or content, and no text raises
an error. `tool_calls.support` finds out which parser a chat template needs.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from megatron_rl.chat.tool_calls.argument_types import Tools
from megatron_rl.chat.tool_calls.syntax import CallSyntax, ToolCall, checked_call
from megatron_rl.data.messages import REASONING_FIELDS

REASONING_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
# If no header follows, the model has only quoted the token, for instance in an argument.
_END_OF_HARMONY_MESSAGE = re.compile(r"<\|(?:end|call)\|>(?=\s*<\|(?:start|channel)\|>|\Z)")


class Response(NamedTuple):
    """What a model sampled in one turn, and what a parser must know about its context."""

    text: str
    """The sampled text, without the token that ended it."""
    prompt_end: str = ""
    """The last few tokens of the prompt, where some templates open the reasoning."""
    is_cut_off: bool = False
    """Whether the limit on new tokens ended it."""


class Reply(NamedTuple):
    """A response, taken apart into the fields of an assistant's message."""

    reasoning: str | None
    content: str
    calls: list[ToolCall]

    def as_message(self, seed: int) -> dict[str, Any]:
        """Return the message as chat templates take it, with each call's arguments as a dict.

        Templates may print a call's id, so the id follows from the seed, to keep runs repeatable.
        It has nine characters because Mistral's template demands that.
        """
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": f"c{seed + number:08x}", "type": "function", "function": call._asdict()}
                for number, call in enumerate(self.calls)
            ]
        return message


class ReplyParser(Protocol):
    """Reads the replies of one chat template."""

    def parse(self, response: Response, tools: Tools) -> Reply:
        """Take the response apart. With no tools, nothing in it is a call."""


@dataclass(frozen=True)
class TaggedParser:
    """Reads a reply that starts with reasoning between two marks, and has calls in its text."""

    reasoning_marks: tuple[str, str] | None
    call_syntax: CallSyntax | None

    def parse(self, response: Response, tools: Tools) -> Reply:
        reasoning, content = self._split_reasoning(response)
        calls: list[ToolCall] = []
        if tools and self.call_syntax:
            content, calls = self.call_syntax.split(content, tools, response.is_cut_off)
        return Reply(reasoning, content.strip() if calls else content, calls)

    def _split_reasoning(self, response: Response) -> tuple[str | None, str]:
        if not self.reasoning_marks:
            return None, response.text
        opening, closing = self.reasoning_marks
        text = response.text.lstrip()
        if not (text.startswith(opening) or response.prompt_end.rstrip().endswith(opening)):
            return None, response.text
        reasoning, _, content = text.removeprefix(opening).partition(closing)
        return reasoning.strip("\n"), content.lstrip("\n")


class HarmonyParser:
    """Reads gpt-oss's replies, which are a series of messages with a header and a body each.

    A message on the `analysis` channel is reasoning, and a message with a recipient (`to=`) is a
    call. The model writes the recipient after the channel, and the chat template writes it before.
    """

    def parse(self, response: Response, tools: Tools) -> Reply:
        thoughts = []
        texts = []
        calls = []
        for message in _END_OF_HARMONY_MESSAGE.split(response.text):
            header, separator, body = message.partition("<|message|>")
            recipient = harmony_recipient(header)
            if not separator:
                texts.append(message.removeprefix("<|start|>assistant"))
            elif recipient and tools and (call := self._read_call(recipient, body)):
                calls.append(call)
            elif "<|channel|>analysis" in header:
                thoughts.append(body)
            else:
                texts.append(body)
        reasoning = "\n".join(thoughts) if thoughts else None
        return Reply(reasoning, "\n".join(filter(None, texts)), calls)

    @staticmethod
    def _read_call(name: str, body: str) -> ToolCall | None:
        try:
            return checked_call(name, json.loads(body))
        except (ValueError, RecursionError):
            return None


def harmony_recipient(header: str) -> str | None:
    """Return the name of the tool that the header of a gpt-oss message addresses, if any."""
    recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)
    return recipient[1] if recipient else None


@dataclass(frozen=True)
class TransformersParser:
    """Reads replies with Transformers, by the `response_template` that a tokenizer declares.

    Transformers raises an error on a malformed call, ends a call at a closing tag inside an
    argument, and skips a call whose spelling it does not expect. Such replies go to `fallback`.
    """

    tokenizer: Any
    fallback: ReplyParser

    def parse(self, response: Response, tools: Tools) -> Reply:
        fallback = self.fallback.parse(response, tools)
        try:
            reply = self._parse_events(response, tools)
        except Exception:  # A response template can make Transformers raise any kind of error.
            return fallback
        return reply if len(reply.calls) >= len(fallback.calls) else fallback

    def _parse_events(self, response: Response, tools: Tools) -> Reply:
        """Collect the parser's events, as its final message keeps only the last run of text."""
        parser = self.tokenizer.get_response_parser(prefix=response.prompt_end, tools=list(tools))
        events = parser.feed(response.text)
        _, last_events = parser.finalize()
        calls = _calls_in(events + last_events)
        if (calls and not tools) or (response.is_cut_off and _calls_in(last_events)):
            raise ValueError("the model had no tools, or did not finish its call")
        chunks = [event for event in events + last_events if event["type"] == "region_chunk"]
        thoughts = [chunk["text"] for chunk in chunks if chunk["field"] in REASONING_FIELDS]
        content = "".join(chunk["text"] for chunk in chunks if chunk["field"] == "content")
        return Reply("".join(thoughts).strip() if thoughts else None, content.strip(), calls)


def _calls_in(events: list[dict[str, Any]]) -> list[ToolCall]:
    functions = []
    for event in events:
        if event["type"] == "region_close" and event["field"] == "tool_calls":
            values = event["value"] if isinstance(event["value"], list) else [event["value"]]
            functions += [value["function"] for value in values]
    return [checked_call(function["name"], function["arguments"]) for function in functions]
