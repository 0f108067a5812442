"""Find the parts of a conversation that a chat template left out of its text.

Two checks are needed. A search for a part's text finds what a template cut out of it, but a short
text such as "3" may be found by chance. So the conversation is also rendered with a unique mark in
the place of each part, which shows the parts that the template does not write at all.
"""

import json
import operator
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from megatron_rl.chat.renderer import MARK, Ending, Renderer
from megatron_rl.chat.turn_tokens import BREAK
from megatron_rl.data.messages import REASONING_FIELDS, ChatOptions, Messages

THINK = "<think>"
END_OF_THINK = "</think>"

Kind = Literal["message", "text beside a call", "reasoning", "tool call", "tool"]

_NUMBERED_MARK = re.compile(rf"{MARK}(\d+)X")
_MOST_SHAPES_KEPT = 1024
_CHARACTERS_NEARBY = 4096


class Part(NamedTuple):
    """Something in a conversation that the model must see."""

    kind: Kind
    message: int | None
    """The index of its message. A tool's schema has none."""
    texts: list[str]
    """What must stand in the rendered text."""
    marks: list[int]
    """The numbers of the marks that replace it in the second rendering."""

    def quote(self) -> str:
        return f"{self.texts[0].replace(BREAK, '') if self.texts else ''!r:.60}"


class Loss(NamedTuple):
    """A part that did not arrive."""

    part: Part
    is_whole: bool
    """Whether the template never writes the part. If false, it wrote it with changes."""


class ArrivalCheck:
    """Checks the renderings of one template."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._marks_by_shape: dict[int, set[int]] = {}

    def lost_from_prompt(
        self, messages: Messages, options: ChatOptions, ending: Ending, text: str, origin: str
    ) -> Iterator[Loss]:
        """Yield the parts of the messages and tools that the rendered `text` lacks."""
        marked = _Marked(messages, options)
        written = self._written_marks(marked, ending, origin)
        position = 0
        for part in marked.parts:
            if not written.issuperset(part.marks):
                yield Loss(part, is_whole=True)
            elif part.kind != "reasoning":
                # Parts mostly come in order, so starting at the last one keeps this linear.
                places = [_find(piece, text, position) for piece in part.texts]
                if -1 in places:
                    yield Loss(part, is_whole=False)
                else:
                    position = max(
                        map(operator.add, places, map(len, part.texts)), default=position
                    )

    def lost_from_reply(
        self, messages: Messages, options: ChatOptions, origin: str
    ) -> Iterator[Part]:
        """Yield the parts of the last message that the template never writes."""
        marked = _Marked(messages, options)
        written = self._written_marks(marked, "closed turn", origin)
        for part in marked.parts:
            if part.message == len(messages) - 1 and not written.issuperset(part.marks):
                yield part

    def _written_marks(self, marked: "_Marked", ending: Ending, origin: str) -> set[int]:
        """Render the marked conversation. Most rows share a shape, so the result is cached."""
        shape = hash(
            repr((marked.messages, marked.options.tools, marked.options.variables, ending))
        )
        if shape not in self._marks_by_shape:
            text = self._renderer.apply(marked.messages, marked.options, ending, origin)
            if len(self._marks_by_shape) >= _MOST_SHAPES_KEPT:
                self._marks_by_shape.clear()
            self._marks_by_shape[shape] = set(map(int, _NUMBERED_MARK.findall(text)))
        return self._marks_by_shape[shape]


def absent_from(text: str, messages: Messages) -> Iterator[Part]:
    """Yield the parts of these messages whose text is not in `text` as often as they hold it."""
    needed = Counter[str]()
    for part in _Marked(messages, ChatOptions()).parts:
        needed.update(part.texts)
        if any(
            sum(map(text.count, set(_spellings(piece)))) < needed[piece]
            for piece in set(part.texts)
        ):
            yield part


class _Marked:
    """A conversation's parts, and a copy of it in which marks stand for them."""

    def __init__(self, messages: Messages, options: ChatOptions) -> None:
        self.parts: list[Part] = []
        self._count = 0
        tools = [self._tool(tool) for tool in options.tools or ()]
        self.options = options._replace(tools=tools or None)
        self.messages = [self._message(message, index) for index, message in enumerate(messages)]

    def _add(self, kind: Kind, index: int | None, texts: Any, count: int = 1) -> list[str]:
        """Record a part, and return `count` new marks for it."""
        numbers = list(range(self._count, self._count + count))
        self._count += count
        self.parts.append(Part(kind, index, list(_strings_in(texts)), numbers))
        return [f"{MARK}{number}X" for number in numbers]

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function")
        is_nested = isinstance(function, dict)
        schema = function if isinstance(function, dict) else tool
        if not isinstance(schema.get("name"), str):
            self._add("tool", None, list(tool.values()), count=0)
            return tool
        (mark,) = self._add("tool", None, [schema["name"], schema.get("description")])
        return tool | {"function": schema | {"name": mark}} if is_nested else tool | {"name": mark}

    def _message(self, message: dict[str, Any], index: int) -> dict[str, Any]:
        marked = dict(message)
        content = _texts_of_parts(message["content"])
        if "reasoning_content" in message:
            (mark,) = self._add("reasoning", index, message["reasoning_content"])
            marked |= dict.fromkeys(REASONING_FIELDS, mark)
        if message["role"] == "assistant" and isinstance(content, str):
            reasoning, _, content = content.rpartition(END_OF_THINK)
            self._add("reasoning", index, re.split("</?think>", reasoning), count=0)
        if "tool_calls" not in message:
            (marked["content"],) = self._add("message", index, content)
            return marked
        marked["content"] = ""
        if any(_strings_in(content)):
            (marked["content"],) = self._add("text beside a call", index, content)
        marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        function = call.get("function")
        if not isinstance(function, dict):
            self._add("tool call", index, call, count=0)
            return call
        arguments = function.get("arguments")
        name, value = self._add("tool call", index, [function.get("name"), arguments], count=2)
        replaced = json.dumps({"a": value}) if isinstance(arguments, str) else {"a": value}
        return call | {"function": function | {"name": name, "arguments": replaced}}


def _texts_of_parts(content: Any) -> Any:
    """Return the list of texts if the content is in parts, and otherwise the content."""
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" for part in content
    )
    return [part["text"] for part in content] if is_parts else content


def _strings_in(value: Any) -> Iterator[str]:
    """Yield the strings and keys of a JSON value, without the white space that templates trim."""
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, dict):
        yield from _strings_in(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings_in(item)


def _spellings(text: str) -> Iterator[str]:
    """Yield the text as it is, and then as it stands inside a JSON or Python string."""
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]


def _find(piece: str, text: str, position: int) -> int:
    """Return a place of `piece` in `text`, if possible soon after `position`, or -1."""
    nearby = position + 2 * len(piece) + _CHARACTERS_NEARBY
    for start, end in ((position, nearby), (0, len(text))):
        for spelling in _spellings(piece):
            if (place := text.find(spelling, start, end)) >= 0:
                return place
    return -1
