"""Read the rows of a JSON Lines file or a JSON array, one object at a time.

Python's `json` module parses every row. This module only moves a buffer through the file and skips
the punctuation between rows, so memory depends on the longest row and not on the file's size.
"""

import itertools
import json
import re
from typing import Any, TextIO

from megatron_rl.data.files.text import (
    BYTE_ORDER_MARK,
    MAX_ROW_CHARACTERS,
    Row,
    RowCallback,
    check_size,
    check_text,
    has_undecodable_bytes,
)
from megatron_rl.runtime.errors import OnProblem, UserError, report

BLOCK_CHARACTERS = 2**16
MAX_NESTING = 100

_DECODER = json.JSONDecoder()
_NOT_A_SEPARATOR = re.compile(f"[^ \t\r\n,{BYTE_ORDER_MARK}]")
# The later lines of an indented object start with white space or a closing bracket.
_LINE_BREAK_BEFORE_ROW = re.compile(r"\n(?=[^\s}\]])")
# An error this close to the buffer's end may be in a token that was cut, such as `-Infinity`.
_LONGEST_TOKEN = 12


def read_json(text: TextIO, name: str, on_row: RowCallback, on_problem: OnProblem) -> None:
    """Call `on_row` with each object of a JSON Lines file or a JSON array.

    An object may span lines or share a line with others, and may hold `NaN` and `Infinity`.
    Several arrays may follow one another, as they do in files that were joined with `cat`.

    Args:
        text: The open file.
        name: The file's name, for the rows' origins and for error messages.
        on_row: Called with each row, in order.
        on_problem: Called with the error of each malformed JSON Lines row, after which reading
            continues. If it is None, the error is raised.

    Raises:
        UserError: A row is not a valid JSON object, is too long, or is nested too deeply. In an
            array this always raises, because there is no safe place to continue from.
    """
    scanner = _Scanner(text)
    if scanner.skip_separators() == "[":
        _read_arrays(scanner, name, on_row)
    else:
        _read_lines(scanner, name, on_row, on_problem)


class _Scanner:
    """A position in a JSON file, with a buffer of the text that follows it."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer = ""
        self._position = 0
        self._has_undecodable_bytes = False
        self._last_row_length = 0
        self.line = 1
        """This is the number of the line that the position is on."""

    def skip_separators(self) -> str:
        """Move past white space and commas. Return the next character, or "" at the file's end."""
        while not (match := _NOT_A_SEPARATOR.search(self._buffer, self._position)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match[0]

    def skip_bracket(self) -> None:
        """Move past the bracket that `skip_separators` has just returned."""
        self._position += 1

    def skip_bad_row(self) -> None:
        """Move to the next line that can start a row, or to the end of the file."""
        while not (match := _LINE_BREAK_BEFORE_ROW.search(self._buffer, self._position)):
            # Keep the last character, which may be the line break that precedes the next row.
            self._move_to(max(len(self._buffer) - 1, self._position))
            if not self._read_more():
                self._move_to(len(self._buffer))
                return
        self._move_to(match.end())

    def parse_row(self, origin: str) -> Row:
        """Parse the object at the position and move past it, or raise a `UserError` and stay."""
        # Rows tend to be of similar lengths, so reading ahead avoids most parses of a partial row.
        if len(self._buffer) - self._position < 2 * self._last_row_length:
            self._read_more()
        value, end = self._decode(origin)
        length = end - self._position
        if self._has_undecodable_bytes or length > MAX_ROW_CHARACTERS:
            check_text(self._buffer[self._position : end], origin)
        if not isinstance(value, dict):
            raise UserError(f"{origin}: a row must be a JSON object, not {type(value).__name__}")
        # Each level takes a pair of brackets, so most rows need no walk through their values.
        if length > 2 * MAX_NESTING and self._count_opening_brackets(end) > MAX_NESTING:
            _check_nesting(value, origin)
        self._last_row_length = length
        self._move_to(end)
        return Row(value, origin)

    def _decode(self, origin: str) -> tuple[Any, int]:
        """Return the JSON value at the position, and the index in the buffer where it ends."""
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_incomplete = (
                    error.msg.startswith("Unterminated string")
                    or len(self._buffer) - error.pos <= _LONGEST_TOKEN
                )
                if is_incomplete:
                    check_size(len(self._buffer) - self._position, origin)
                    if self._read_more():
                        continue
                check_text(self._buffer[self._position : error.pos + 1], origin)
                near = self._buffer[max(error.pos - 20, self._position) : error.pos + 20]
                is_cut = is_incomplete and "\n" not in self._buffer[error.pos :]
                hint = "; is the file cut short?" if is_cut else ""
                raise UserError(
                    f"{origin}: not valid JSON: {error.msg}, near {near!r}{hint}"
                ) from error
            except RecursionError:
                raise _nesting_error(origin) from None
            except ValueError as error:  # Python refuses an integer with thousands of digits.
                raise UserError(f"{origin}: cannot be parsed: {error}") from error

    def _read_more(self) -> bool:
        """Append text from the file to the buffer, and return whether there was any.

        The unread text at least doubles, so that the attempts to parse a long row take linear time
        in total. Text before the position is dropped.
        """
        unread = len(self._buffer) - self._position
        size = max(BLOCK_CHARACTERS, unread, 4 * self._last_row_length)
        block = self._text.read(min(size, max(MAX_ROW_CHARACTERS + 1 - unread, 1)))
        if not block:
            return False
        self._buffer = self._buffer[self._position :] + block
        self._position = 0
        self._has_undecodable_bytes = has_undecodable_bytes(self._buffer)
        return True

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _count_opening_brackets(self, end: int) -> int:
        start = self._position
        return self._buffer.count("[", start, end) + self._buffer.count("{", start, end)


def _read_lines(scanner: _Scanner, name: str, on_row: RowCallback, on_problem: OnProblem) -> None:
    while scanner.skip_separators():
        try:
            row = scanner.parse_row(f"{name}:{scanner.line}")
        except UserError as error:
            report(error, on_problem)
            scanner.skip_bad_row()
        else:
            on_row(row)


def _read_arrays(scanner: _Scanner, name: str, on_row: RowCallback) -> None:
    number = 1
    while character := scanner.skip_separators():
        if character != "[":
            raise UserError(
                f"{name}:{scanner.line}: not valid JSON: {character!r} follows the end of the array"
            )
        scanner.skip_bracket()
        while (character := scanner.skip_separators()) != "]":
            origin = f"{name}, row {number}"
            if not character:
                raise UserError(
                    f"{origin}: not valid JSON: the array is never closed; is the file cut short?"
                )
            on_row(scanner.parse_row(origin))
            number += 1
        scanner.skip_bracket()


def _check_nesting(fields: dict[str, Any], origin: str) -> None:
    """Refuse a deeply nested row, on which pickling or rendering would overflow the stack."""
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        contents = (value.values() if type(value) is dict else value for value in level)
        level = [value for value in itertools.chain(*contents) if type(value) in (dict, list)]
        if not level:
            return
    raise _nesting_error(origin)


def _nesting_error(origin: str) -> UserError:
    return UserError(
        f"{origin}: the row is nested over {MAX_NESTING} levels deep. "
        "Flatten its deepest value, or store that value as a string"
    )
