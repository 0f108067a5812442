"""A response's text as a chat message: its reasoning, its content and its tool calls.

How a model writes these is learnt from its template, which must write them back the same way.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Tools = Sequence[dict[str, Any]]

REASONING_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


class ToolCall(NamedTuple):
    """A function that the model asks for, with its arguments parsed."""

    name: str
    arguments: dict[str, Any]


class Reply(NamedTuple):
    """A response, taken apart into the fields of an assistant's message."""

    reasoning: str | None
    content: str
    calls: list[ToolCall]


class CallSyntax(NamedTuple):
    """One way to write tool calls."""

    opening: str
    """A pattern for what starts one."""
    read: Callable[[re.Match[str], Tools], tuple[list[ToolCall], int]]
    """The calls that start at this match, and where they end. Raises `ValueError` if none do."""

    def split(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """The rest of the text, and the calls. A malformed call stays in the text."""
        rest, calls, position = "", [], 0
        for opening in re.finditer(self.opening, text, re.DOTALL):
            if opening.start() >= position:
                with contextlib.suppress(ValueError, RecursionError):
                    found, end = self.read(opening, tools)
                    rest, position = rest + text[position : opening.start()], end
                    calls += found
        return rest + text[position:], calls


@dataclass(frozen=True)
class ReplyFormat:
    """One template's. What it has no place for is left in the content."""

    reasoning_marks: tuple[str, str] | None
    call_syntax: CallSyntax | None

    def parse(self, response: str, prompt_end: str, tools: Tools) -> Reply:
        """With no tools, nothing is a call. Some prompts end by opening the reasoning."""
        reasoning, content, calls = None, response, list[ToolCall]()
        if self.reasoning_marks:
            opening, closing = self.reasoning_marks
            if prompt_end.rstrip().endswith(opening) or response.lstrip().startswith(opening):
                reasoning, _, content = response.lstrip().removeprefix(opening).partition(closing)
                reasoning, content = reasoning.strip("\n"), content.lstrip("\n")
        if tools and self.call_syntax:
            content, calls = self.call_syntax.split(content, tools)
        return Reply(reasoning, content.strip() if calls else content, calls)


def syntax_of(written: str, call: ToolCall) -> CallSyntax | None:
    """The one in which a template wrote that call."""
    return next((each for each in SYNTAXES if each.split(written, ())[1] == [call]), None)


def _hermes(opening: re.Match[str], _: Tools) -> tuple[list[ToolCall], int]:
    """Qwen2.5 and Qwen3: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""
    value, end = _json_after(opening)
    closing = re.compile(r"\s*(</tool_call>|\Z)").match(opening.string, end)
    if closing is None:
        raise ValueError("more follows the call")
    return [_named(value, "arguments")], closing.end()


def _qwen_xml(opening: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
    """Qwen3-Coder: `<function=NAME><parameter=KEY>VALUE</parameter></function>`."""
    name, body = opening.groups()
    functions = [tool.get("function", tool) for tool in tools]
    schemas = [each.get("parameters") or {} for each in functions if each.get("name") == name]
    properties = schemas[0].get("properties") or {} if schemas else {}
    pairs = re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL)
    arguments = {key: _typed(text, properties.get(key)) for key, text in pairs}
    return [ToolCall(name, arguments)], opening.end()


def _mistral(opening: re.Match[str], _: Tools) -> tuple[list[ToolCall], int]:
    """`[TOOL_CALLS]NAME[ARGS]{...}`."""
    arguments, end = _json_after(opening)
    return [_named({"name": opening[1], "arguments": arguments}, "arguments")], end


def _mistral_list(opening: re.Match[str], _: Tools) -> tuple[list[ToolCall], int]:
    """Mistral 7B v0.3, Nemo and Mixtral: `[TOOL_CALLS][{"name": ..., "arguments": ...}]`."""
    values, end = _json_after(opening)
    return [_named(value, "arguments") for value in values], end


def _llama(opening: re.Match[str], _: Tools) -> tuple[list[ToolCall], int]:
    """Llama 3: a bare `{"name": ..., "parameters": ...}`."""
    value, end = _json_after(opening)
    if "parameters" not in value:
        raise ValueError("an object that happens to have a name")
    return [_named(value, "parameters")], end


SYNTAXES = (
    CallSyntax(r"<tool_call>\s*(?=\{)", _hermes),
    CallSyntax(
        r"<tool_call>\s*<function=([^>\n]+)>(.*?)</function>\s*(?:</tool_call>|\Z)", _qwen_xml
    ),
    CallSyntax(r"\[TOOL_CALLS\]\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*", _mistral),
    CallSyntax(r"\[TOOL_CALLS\]\s*(?=\[)", _mistral_list),
    CallSyntax(r'(?:<\|python_tag\|>\s*|(?<=\});\s*)?(?=\{\s*"(?:name|type)")', _llama),
)


def _json_after(opening: re.Match[str]) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(opening.string, opening.end())


def _named(value: Any, key: str) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call has a name")
    arguments = value.get(key, {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are an object")
    return ToolCall(value["name"], arguments)


def _typed(text: str, schema: Any) -> Any:
    """XML has only text, so the tool's schema says whether `7` is a number."""
    if not isinstance(schema, dict) or '"string"' in json.dumps(_types_in(schema)):
        return text
    for parse in (json.loads, ast.literal_eval):  # the template prints `True` as Python does
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return json.loads(json.dumps(parse(text.strip())))
    return text


def _types_in(schema: dict[str, Any]) -> list[Any]:
    choices = [schema, *(schema.get("anyOf") or ())]
    return [each.get("type") for each in choices if isinstance(each, dict)]
