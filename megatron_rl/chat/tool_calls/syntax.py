"""The ways in which model families write tool calls, each with a function that reads it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_rl.chat.tool_calls.argument_types import Tools, typed_arguments

# A failed attempt can cost a pass over the whole text, and a degenerate reply has thousands.
MAX_MALFORMED_CALLS = 16

_DEEPSEEK_BEGIN = "<｜tool▁calls▁begin｜>"  # noqa: RUF001
_DEEPSEEK_END = "<｜tool▁calls▁end｜>"  # noqa: RUF001
_DEEPSEEK_CALL_BEGIN = "<｜tool▁call▁begin｜>"  # noqa: RUF001
_DEEPSEEK_CALL_END = "<｜tool▁call▁end｜>"  # noqa: RUF001
_DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"  # noqa: RUF001


class ToolCall(NamedTuple):
    """A function that the model asks for, with its arguments parsed."""

    name: str
    arguments: dict[str, Any]


@dataclass
class Cursor:
    """A position in a reply. Its methods raise `ValueError` if something unexpected follows."""

    text: str
    position: int
    is_cut_off: bool

    def skip(self, pattern: str) -> re.Match[str] | None:
        """Move past the pattern, and any whitespace before it, if it comes next."""
        match = re.compile(rf"\s*(?:{pattern})").match(self.text, self.position)
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        """Move past the pattern, which must come next."""
        if match := self.skip(pattern):
            return match
        raise ValueError(f"expected {pattern}")

    def expect_closing(self, tag: str) -> None:
        """Move past a call's last tag. A reply may end without it, as a stop string can cut it."""
        self.expect(re.escape(tag) + ("" if self.is_cut_off else r"|\Z"))

    def read_json(self) -> Any:
        """Read one JSON value. A closing tag inside one of its strings is just text."""
        self.skip("")
        try:
            value, self.position = json.JSONDecoder().raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            self.position = error.pos
            raise
        return value

    def read_raw_value(self, opening: str, closing: str, followed_by: str) -> str:
        """Read an argument that is written without escapes, through its closing tag.

        The value may contain its own tags. A closing tag ends it only if it pairs with no opening
        tag inside the value, and if `followed_by` comes next.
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
    """The text around the names and the JSON arguments of a message's calls, for writing them."""

    before_name: str
    before_arguments: str
    after_arguments: str
    between_calls: str = "\n"
    before_calls: str = ""
    after_calls: str = ""
    after_content: str = "\n"


class CallSyntax(NamedTuple):
    """One way to write tool calls."""

    opening: str
    """A pattern for the text that starts a call, or a block of calls."""
    read: Callable[[Cursor, Tools], list[ToolCall]]
    """Reads the calls after the opening. It returns none if the text there is not meant as one."""
    layout: CallLayout | None = None
    """How to write such calls for a template that cannot."""
    has_untyped_values: bool = False
    """Whether values are plain text, which only the tool's schema gives a type."""

    def split(
        self, text: str, tools: Tools, is_cut_off: bool = False
    ) -> tuple[str, list[ToolCall]]:
        """Return the text without its calls, and the calls. A malformed call stays in the text."""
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
    """Build a call from parsed JSON, or raise `ValueError` if no client could be sent it."""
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

    No token marks these calls, so other JSON is skipped whole, with whatever it contains. Gemma
    often puts a Markdown fence around its calls.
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
    """Tell a call from other JSON. A tool's own schema differs in having a description."""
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
