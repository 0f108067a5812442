"""The top-level values of a JSON text, or the items of its array, one in memory at a time.

So JSON Lines, an array and pretty-printed objects all read alike. `json` does the parsing.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from megatron_rl.runtime.errors import OnProblem, UserError, reported

MAX_ROW_CHARACTERS = 2**28
READ_CHARACTERS = 2**20

# With the byte-order mark, which files joined by `cat` have at each seam.
_BLANK = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


def check_text(text: str, origin: str) -> None:
    """For text that was decoded with `surrogateescape`."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise UserError(f"{origin}: the row has over {MAX_ROW_CHARACTERS:,} characters")
    if not text.isascii() and re.search("[\udc80-\udcff]", text):
        raise UserError(f"{origin}: not UTF-8 text; save it as UTF-8")


class JsonValues:
    """Iterates over pairs of a value and where it stands."""

    def __init__(self, text: TextIO, name: str, on_problem: OnProblem = None) -> None:
        self._text, self._name, self._on_problem = text, name, on_problem
        self._buffer, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[tuple[Any, str]]:
        while first := self._peek():
            if first == "[":
                yield from self._items()
            else:
                origin = f"{self._name}:{self._line}"
                with reported(self._on_problem):
                    yield self._value(origin), origin
                    self._skip(",")
                    continue
                self._skip_line()

    def _items(self) -> Iterator[tuple[Any, str]]:
        self._skip("[")
        number = 0
        while not self._skip("]"):
            number += 1
            origin = f"{self._name}:{self._line}, row {number}"
            yield self._value(origin), origin
            if not self._skip(",") and self._peek() != "]":
                raise UserError(
                    f"{origin}: not valid JSON: no `,` or `]` follows; is the file cut short?"
                )

    def _value(self, origin: str) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self._buffer) - 16 or error.msg.startswith(
                    "Unterminated"
                )
                if cut_short and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    check_text(self._buffer[self._at :], origin)
                if cut_short and self._read():
                    continue
                near = self._buffer[max(error.pos - 20, self._at) : error.pos + 20]
                raise UserError(f"{origin}: not valid JSON: {error.msg}, near {near!r}") from error
            except (RecursionError, ValueError) as error:
                raise UserError(f"{origin}: cannot be parsed: {error}") from error
            check_text(self._buffer[self._at : end], origin)
            self._advance(end)
            return value

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self._advance(_BLANK.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read():
                return self._buffer[self._at : self._at + 1]

    def _skip(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _skip_line(self) -> None:
        while (end := self._buffer.find("\n", self._at)) < 0:
            self._at = len(self._buffer)
            if not self._read():
                return
        self._advance(end)

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _read(self) -> bool:
        """Doubles what is held, so that a long row is parsed only a few times."""
        held = self._buffer[self._at :]
        more = self._text.read(max(min(len(held), MAX_ROW_CHARACTERS - len(held)), READ_CHARACTERS))
        if more:
            self._buffer, self._at = held + more, 0
        return bool(more)
