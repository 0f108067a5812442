"""Find out what a chat template can do with tools, and make up for what it cannot.

For agents and environments, tools, calls and results always reach the model, and the template that
renders a prompt also decides how the reply is parsed. Nothing here knows a model by its name: each
fact is found by rendering a small chat, a probe, and looking at the result.
"""

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from functools import cached_property
from importlib.resources import files
from typing import Any

from megatron_rl.chat.renderer import MARK, PROBE_TOOL
from megatron_rl.chat.replies import (
    REASONING_MARKS,
    HarmonyParser,
    ReplyParser,
    Response,
    TaggedParser,
    TransformersParser,
)
from megatron_rl.chat.tool_calls.history import for_harmony, one_call_per_message
from megatron_rl.chat.tool_calls.syntax import BARE_JSON, SYNTAXES, CallSyntax, ToolCall
from megatron_rl.data.messages import ChatOptions, Messages

_QUESTION = {"role": "user", "content": MARK}
_CALLS = [ToolCall("probe", {"text": "first"}), ToolCall("probe", {"text": "second"})]
_TOOLS = [PROBE_TOOL]
# Transformers removes a null from a message, so only the template itself can put one there.
_NULL_CONTENT = "{%- set messages = [messages[0], dict(messages[1], content=none)] %}"


def tool_support_for(tokenizer: Any, variables: Mapping[str, Any]) -> "ToolSupport":
    """Return the `ToolSupport` of the template that these `chat_template_kwargs` select."""
    chosen = variables.get("chat_template")
    return _cached_support(tokenizer, str(chosen) if chosen else None)


class ToolSupport:
    """One chat template's way with tools. Use `tool_support_for`, which caches the probes.

    Args:
        tokenizer: A tokenizer of Transformers.
        chosen: A template's code or name, or None for the tokenizer's own.
    """

    def __init__(self, tokenizer: Any, chosen: str | None) -> None:
        self._tokenizer = tokenizer
        self._chosen = chosen
        self._source = ""
        # A base model may have no template, and mistral-common's tokenizers render without one.
        with contextlib.suppress(ValueError, AttributeError):
            self._source = tokenizer.get_chat_template(chosen, _TOOLS)
        self.is_harmony = "<|channel|>" in self._source and "<|message|>" in self._source

    def prepare(
        self, messages: Messages, options: ChatOptions, origin: str
    ) -> tuple[Messages, ChatOptions]:
        """Rewrite a chat and its options, so that the template shows all of its tool use."""
        if self.is_harmony:
            messages, options = for_harmony(messages, options, origin)
        has_calls = any(
            message.get("tool_calls") or message.get("function_call") for message in messages
        )
        has_results = any(message.get("role") in ("tool", "function") for message in messages)
        if has_calls and self._writes_only_one_call:
            messages = one_call_per_message(messages)
        if (options.tools or has_calls or has_results) and self.extended_template:
            variables = {**options.variables, "chat_template": self.extended_template}
            options = options._replace(variables=variables)
        return messages, options

    @cached_property
    def parser(self) -> ReplyParser:
        """The parser for replies. It is Transformers' if the tokenizer declares one that fits."""
        syntax = self._syntax
        parser = HarmonyParser() if self.is_harmony else TaggedParser(self.reasoning_marks, syntax)
        # The published patterns for XML strip each value, which would dedent a line of code.
        is_xml = syntax is not None and syntax.has_untyped_values
        if getattr(self._tokenizer, "response_template", None) and not is_xml:
            declared = TransformersParser(self._tokenizer, TaggedParser(None, None))
            if self._reads_back_a_call(declared):
                return TransformersParser(self._tokenizer, parser)
        return parser

    @cached_property
    def reads_calls(self) -> bool:
        """Whether the parser can read the tool calls that this template writes."""
        return self._reads_back_a_call(self.parser)

    @cached_property
    def reasoning_marks(self) -> tuple[str, str] | None:
        """The tags that open and close the reasoning, if the template mentions either one."""
        mentioned = (pair for pair in REASONING_MARKS if any(tag in self._source for tag in pair))
        return next(mentioned, None)

    @cached_property
    def has_developer_role(self) -> bool:
        """Whether the template knows OpenAI's newer name for the system role."""
        return re.search(r"\bdeveloper\b", self._source) is not None

    @cached_property
    def extended_template(self) -> str | None:
        """The template with `prelude.jinja` in front, or None if it handles tools by itself.

        Gemma 3's template knows nothing of tools. DeepSeek's never list them, and take a call's
        arguments only as JSON text. A template that writes calls as XML keeps writing them itself.
        A chat without tool use renders as it did without the prelude.
        """
        if not self._ignores_tools:
            return None
        if self._syntax is None or self._syntax.layout is None:
            return self._with_prelude(self._roles)
        settings = self._roles | {
            "layout": self._syntax.layout._asdict(),
            "arguments_as_text": not self._render([_QUESTION, _calling(_CALLS)], self._source),
            "calls_as_content": False,
            "cuts_at": self.reasoning_marks[1] if self.reasoning_marks else "",
        }
        if not self._writes_every_call(self._with_prelude(settings)):
            settings["calls_as_content"] = True
        return self._with_prelude(settings)

    @cached_property
    def template_for_sft(self) -> str | None:
        """The template for SFT rows with tools, or None if the model's own lists them.

        It is the one that agents get, with one exception. Nothing parses these rows' replies, so
        calls that the template writes in a form that we cannot read stay in that form.
        """
        writes_calls = any("first" in written for written, _ in self._written_calls)
        if self._ignores_tools and writes_calls and self._known_syntax is None:
            return self._with_prelude(self._roles)
        return self.extended_template

    @cached_property
    def _roles(self) -> dict[str, Any]:
        """The prelude's settings for the roles under which tools and results are shown."""
        has_system_role = self._knows_role([], {"role": "system"}, [_QUESTION])
        exchange = [_QUESTION, {"role": "assistant", "content": "?"}]
        return {
            "instructions_role": "system" if has_system_role else "user",
            "results_as_user": not self._knows_role(exchange, _result(0), []),
        }

    def _knows_role(self, before: Messages, message: dict[str, Any], after: Messages) -> bool:
        """Check that the template writes this message, and does not take it for the assistant's."""
        message = message | {"content": "WRITTEN"}
        text = self._render([*before, message, *after], self._source)
        as_reply = self._render([*before, message | {"role": "assistant"}, *after], self._source)
        return "WRITTEN" in text and text != as_reply

    @cached_property
    def _ignores_tools(self) -> bool:
        without_tools = self._render([_QUESTION], self._source, tools=None)
        return bool(without_tools) and without_tools == self._render([_QUESTION], self._source)

    @cached_property
    def _syntax(self) -> CallSyntax | None:
        """The syntax in which the template writes calls. Without one, we ask for bare JSON."""
        return self._known_syntax or (BARE_JSON if self._ignores_tools else None)

    @cached_property
    def _known_syntax(self) -> CallSyntax | None:
        for written, count in self._written_calls:
            for syntax in SYNTAXES:
                if syntax.split(written, _TOOLS)[1] == _CALLS[:count]:
                    return syntax
        return None

    @cached_property
    def _written_calls(self) -> list[tuple[str, int]]:
        """What the template writes for each form of a message with calls, and their number."""
        probes = [
            (_calling(_CALLS[:1]), self._chosen),
            # DeepSeek's templates need the arguments as text.
            (_calling(_CALLS[:1], as_text=True), self._chosen),
            # V3's also needs a null content, and closes the calls only if there are two.
            (_calling(_CALLS, as_text=True), _NULL_CONTENT + self._source),
            (_calling(_CALLS[:1]), _NULL_CONTENT + self._source),
        ]
        return [
            (self._after_question([message], template), len(message["tool_calls"]))
            for message, template in probes
        ]

    @cached_property
    def _writes_only_one_call(self) -> bool:
        """Whether a message's second call is refused, as by Llama 3, or dropped, as by gpt-oss."""
        template = self.extended_template or self._chosen
        one_call = self._after_question([_calling(_CALLS[:1])], template)
        two_calls = self._after_question([_calling(_CALLS)], template)
        return "first" in one_call and "second" not in two_calls

    def _reads_back_a_call(self, parser: ReplyParser) -> bool:
        template = self.extended_template or self._chosen
        probes = (_calling(_CALLS[:1], as_text) for as_text in (False, True))
        texts = (self._after_question([probe], template) for probe in probes)
        return any(parser.parse(Response(text), _TOOLS).calls == _CALLS[:1] for text in texts)

    def _writes_every_call(self, template: str) -> bool:
        """Check two rounds of calls. DeepSeek-R1's template garbles all rounds but the first."""
        assert self._syntax is not None
        first, second = (_calling([call]) | {"content": "?"} for call in _CALLS)
        written = self._after_question([first, _result(0), second, _result(0)], template)
        return self._syntax.split(written, _TOOLS)[1] == _CALLS

    def _with_prelude(self, settings: dict[str, Any]) -> str:
        prelude = (files(__package__) / "prelude.jinja").read_text("utf-8")
        literal = json.dumps(settings, ensure_ascii=False)
        return f"{{%- set tool_use = {literal} -%}}\n{prelude}{self._source}"

    def _after_question(self, messages: Messages, template: str | None) -> str:
        return self._render([_QUESTION, *messages], template).partition(MARK)[2]

    def _render(
        self, messages: Messages, template: str | None, tools: list[dict[str, Any]] | None = _TOOLS
    ) -> str:
        """Render a probe. The result is empty if the template refuses it."""
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template or None, tokenize=False
            )
        except Exception:  # A template can raise whatever Python can.
            return ""


_cached_support = functools.lru_cache(maxsize=64)(ToolSupport)


def _calling(calls: list[ToolCall], as_text: bool = False) -> dict[str, Any]:
    """Build the assistant's message that makes these calls."""
    tool_calls = []
    for number, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
        tool_calls.append({"id": f"call{number:05}", "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


def _result(number: int) -> dict[str, Any]:
    return {"role": "tool", "content": "?", "tool_call_id": f"call{number:05}"}
