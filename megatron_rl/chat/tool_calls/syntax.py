"""Parse tool calls in each of the formats in which model families write them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_rl.chat.tool_calls.argument_types import Tools, typed_arguments

# Parsing gives up after this many malformed calls. Each can cost a pass over the whole text, and a
# degenerate reply can have thousands.
MAX_MALFORMED_CALLS = 16

_DEEPSEEK_BEGIN = "<｜tool▁calls▁begin｜>"  # noqa: RUF001
_DEEPSEEK_END = "<｜tool▁calls▁end｜>"  # noqa: RUF001
_DEEPSEEK_CALL_BEGIN = "<｜tool▁call▁begin｜>"  # noqa: RUF001
_DEEPSEEK_CALL_END = "<｜tool▁call▁end｜>"  # noqa: RUF001
_DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"  # noqa: RUF001


class ToolCall(NamedTuple):
    """A call that the model made: the tool's name, and its parsed arguments."""

    name: str
    arguments: dict[str, Any]


@dataclass
class Cursor:
    """A position in a reply's text, with methods that parse what comes next and move past it.

    The methods that expect something raise `ValueError` if something else follows.

    Attributes:
        text: The reply.
        position: The index of the next character to read.
        is_cut_off: Whether the reply ended because it reached the limit on new tokens.
    """

    text: str
    position: int
    is_cut_off: bool

    def skip(self, pattern: str) -> re.Match[str] | None:
        """Move past a regular expression, and any white space before it, if it comes next.

        Returns:
            The match, or None if something else comes next. The position then stays as it was.
        """
        match = re.compile(rf"\s*(?:{pattern})").match(self.text, self.position)
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        """Move past a regular expression and return its match, or raise `ValueError`."""
        if match := self.skip(pattern):
            return match
        raise ValueError(f"expected {pattern}")

    def expect_closing(self, tag: str) -> None:
        """Move past the tag that closes a call, or raise `ValueError`.

        The end of the reply counts as that tag too, because a stop string may have removed it. That
        does not hold for a reply that was cut off at the limit on new tokens.
        """
        self.expect(re.escape(tag) + ("" if self.is_cut_off else r"|\Z"))

    def read_json(self) -> Any:
        """Parse and return the next JSON value. A closing tag inside its strings is just text."""
        self.skip("")
        try:
            value, self.position = json.JSONDecoder().raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            self.position = error.pos
            raise
        return value

    def read_raw_value(self, opening: str, closing: str, followed_by: str) -> str:
        """Return an argument's value that is written without escapes, and move past its end tag.

        The value may itself contain such tags. A closing tag ends it only if that tag pairs with no
        opening tag inside the value, and if `followed_by` comes next.

        Args:
            opening: The pattern of the tag that opens a value. The cursor is just past one.
            closing: The pattern of the tag that closes a value.
            followed_by: The pattern of what may come after an argument.

        Raises:
            ValueError: The value is never closed.
        """
        start = self.position
        depth = 0
        tags = re.compile(rf"(?P<opening>{opening})|{closing}(?P<end>(?=\s*(?:{followed_by})))?")
        for tag in tags.finditer(self.text, start):
            if tag["opening"]:
                depth += 1
            elif depth:
                depth -= 1
            elif tag["end"] is not None:
                self.position = tag.end()
                return self.text[start : tag.start()]
        self.position = len(self.text)  # Whatever looks like a call in there is part of the value.
        raise ValueError("an argument is never closed")


class CallLayout(NamedTuple):
    """The fixed text around each tool call's name and JSON arguments, in one model's format.

    `prelude.jinja` uses it to write calls for a template that cannot write them itself.
    """

    before_name: str
    before_arguments: str
    after_arguments: str
    between_calls: str = "\n"
    before_calls: str = ""
    after_calls: str = ""
    after_content: str = "\n"


class CallSyntax(NamedTuple):
    """One format for tool calls, with the function that parses it."""

    opening: str
    """This regular expression matches the text that starts a call, or a block of calls."""
    read: Callable[[Cursor, Tools], list[ToolCall]]
    """This function parses the calls that follow the opening.

    It returns an empty list if the text there is not meant as a call, and raises `ValueError` if it
    is a malformed one.
    """
    layout: CallLayout | None = None
    """This says how to write such calls. It is None if only a template can write them."""
    has_untyped_values: bool = False
    """This is True if values are written as plain text, so their types come from the schema."""

    def split(
        self, text: str, tools: Tools, is_cut_off: bool = False
    ) -> tuple[str, list[ToolCall]]:
        """Take the tool calls out of a reply's text. A malformed call stays in the text.

        Args:
            text: The reply, without its reasoning.
            tools: The schemas of the tools that the model was offered.
            is_cut_off: Whether the reply ended because it reached the limit on new tokens.

        Returns:
            The remaining text, and the calls in the order in which they were written.
        """
        opening = re.compile(self.opening)
        cursor = Cursor(text, 0, is_cut_off)
        kept = []
        kept_from = 0
        calls = []
        malformed = 0
        while malformed < MAX_MALFORMED_CALLS and (match := opening.search(text, cursor.position)):
            cursor.position = match.end()
            try:
                found = self.read(cursor, tools)
            except (ValueError, RecursionError):
                malformed += 1
                cursor.position = max(cursor.position, match.start() + 1)
                continue
            if found:
                kept.append(text[kept_from : match.start()])
                kept_from = cursor.position
                calls += found
        return "".join([*kept, text[kept_from:]]), calls


def checked_call(name: Any, arguments: Any) -> ToolCall:
    """Build a `ToolCall` from parsed JSON, and check that it can be sent to a client.

    Args:
        name: The tool's name.
        arguments: A dict, or JSON text that holds an object.

    Raises:
        ValueError: Either has the wrong type, or holds something that JSON or UTF-8 cannot.
    """
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("a call has a name, and its arguments are an object")
    # Python reads NaN and half of a surrogate pair, which are not valid in JSON or UTF-8.
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
    return ToolCall(name, arguments)


def _call_from_object(value: Any) -> ToolCall:
    """Read `{"name": ..., "arguments": ...}`. Models also write `parameters` for `arguments`."""
    if not isinstance(value, dict):
        raise ValueError("a call is an object")
    key = "arguments" if "arguments" in value else "parameters"
    if key not in value and value.keys() - {"name", "id", "type"}:
        raise ValueError("the call's arguments are under a key that we do not know")
    return checked_call(value.get("name"), value.get(key, {}))


def _read_hermes(cursor: Cursor, _: Tools) -> list[ToolCall]:
    """Read the `<tool_call>{"name": ..., "arguments": ...}</tool_call>` of Qwen2.5 and Qwen3."""
    call = _call_from_object(cursor.read_json())
    cursor.expect_closing("</tool_call>")
    return [call]


def _read_qwen_xml(cursor: Cursor, tools: Tools) -> list[ToolCall]:
    """Read Qwen3.5's `<function=NAME><parameter=KEY>VALUE</parameter></function>`."""
    name = cursor.expect(r"<function=([^<>\n]+)>")[1]
    key_tag = r"<parameter=([^<>\n]+)>"
    texts = {}
    while key := cursor.skip(key_tag):
        value = cursor.read_raw_value(key_tag, "</parameter>", "<parameter=|</function>")
        texts[key[1]] = value.removeprefix("\n").removesuffix("\n")
    cursor.expect("</function>")
    cursor.expect_closing("</tool_call>")
    return [checked_call(name, typed_arguments(name, texts, tools))]


def _read_glm(cursor: Cursor, tools: Tools) -> list[ToolCall]:
    """Read GLM's `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""
    name = cursor.expect(r"[\w.:/-]+")[0].strip()
    texts = {}
    while key := cursor.skip(r"<arg_key>([^<]+)</arg_key>\s*<arg_value>"):
        value = cursor.read_raw_value("<arg_value>", "</arg_value>", "<arg_key>|</tool_call>")
        texts[key[1].strip()] = value
    cursor.expect("</tool_call>")  # Nothing else shows that the last argument has been written.
    return [checked_call(name, typed_arguments(name, texts, tools))]


def _read_deepseek_v3(cursor: Cursor, _: Tools) -> list[ToolCall]:
    """Read the calls of DeepSeek-V3 and R1, which put the arguments in a fenced block."""
    header = rf"function{_DEEPSEEK_SEPARATOR}([^\s`<]+)\s*```json"
    return _read_deepseek_block(cursor, header, "```")


def _read_deepseek_v3_1(cursor: Cursor, _: Tools) -> list[ToolCall]:
    """Read the calls of DeepSeek-V3.1, which have only a separator between name and arguments."""
    return _read_deepseek_block(cursor, rf"([^\s<]+){_DEEPSEEK_SEPARATOR}", "")


def _read_deepseek_block(cursor: Cursor, header: str, footer: str) -> list[ToolCall]:
    calls = []
    while opening := cursor.skip(_DEEPSEEK_CALL_BEGIN + header):
        calls.append(checked_call(opening[1], cursor.read_json()))
        cursor.expect(footer)
        cursor.expect(_DEEPSEEK_CALL_END)
    cursor.expect_closing(_DEEPSEEK_END)
    return calls


def _read_mistral(cursor: Cursor, _: Tools) -> list[ToolCall]:
    """Read the `[TOOL_CALLS]NAME[ARGS]{...}` of Mistral's later models."""
    name = cursor.expect(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")[1]
    return [checked_call(name, cursor.read_json())]


def _read_mistral_list(cursor: Cursor, _: Tools) -> list[ToolCall]:
    """Read the `[TOOL_CALLS][{"name": ..., "arguments": ...}]` of Mistral 7B v0.3 and Mixtral."""
    return [_call_from_object(value) for value in cursor.read_json()]


def _read_bare_json(cursor: Cursor, _: Tools) -> list[ToolCall]:
    """Read the `{"name": ..., "parameters": ...}` of Llama 3 and Gemma 3, or a list of them.

    No token marks these calls. A JSON value that is not a call is skipped entirely, even if it has
    a call nested inside. Gemma often puts a Markdown code fence around its calls.
    """
    is_fenced = cursor.skip(r"```\w*")
    value = cursor.read_json()
    objects = value if isinstance(value, list) else [value]
    if not all(map(_looks_like_a_call, objects)):
        return []
    if is_fenced:
        while cursor.skip(r"[;,]?\s*(?=\{)"):
            objects.append(cursor.read_json())
        cursor.skip("```")
    else:
        cursor.skip(r'[;,]\s*(?=\{\s*")')
    return [_call_from_object(value) for value in objects]


def _looks_like_a_call(value: Any) -> bool:
    """Return whether a JSON value is a call. A tool's schema looks alike, but has a description."""
    if not isinstance(value, dict) or "description" in value:
        return False
    return "name" in value and ("parameters" in value or "arguments" in value)


BARE_JSON = CallSyntax(
    r'(?:<\|python_tag\|>\s*)?(?=(?:```\w*\n\s*)?(?:\[\s*)?\{\s*")',
    _read_bare_json,
    CallLayout('{"name": "', '", "parameters": ', "}"),
)
# A template gets the first syntax that reads its calls. Bare JSON is last, as others contain it.
SYNTAXES = (
    CallSyntax(
        r"<tool_call>(?=\s*\{)",
        _read_hermes,
        CallLayout('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    ),
    CallSyntax(r"<tool_call>(?=\s*<function=)", _read_qwen_xml, has_untyped_values=True),
    CallSyntax(r"<tool_call>", _read_glm, has_untyped_values=True),
    CallSyntax(
        _DEEPSEEK_BEGIN,
        _read_deepseek_v3,
        CallLayout(
            before_name=f"{_DEEPSEEK_CALL_BEGIN}function{_DEEPSEEK_SEPARATOR}",
            before_arguments="\n```json\n",
            after_arguments=f"\n```{_DEEPSEEK_CALL_END}",
            before_calls=_DEEPSEEK_BEGIN,
            after_calls=_DEEPSEEK_END,
            after_content="",
        ),
    ),
    CallSyntax(
        _DEEPSEEK_BEGIN,
        _read_deepseek_v3_1,
        CallLayout(
            before_name=_DEEPSEEK_CALL_BEGIN,
            before_arguments=_DEEPSEEK_SEPARATOR,
            after_arguments=_DEEPSEEK_CALL_END,
            between_calls="",
            before_calls=_DEEPSEEK_BEGIN,
            after_calls=_DEEPSEEK_END,
            after_content="",
        ),
    ),
    CallSyntax(r"\[TOOL_CALLS\]", _read_mistral),
    CallSyntax(r"\[TOOL_CALLS\](?=\s*\[)", _read_mistral_list),
    BARE_JSON,
)
