"""The rows of a JSON file: one on each line, or the items of an array."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import rapidjson

from megatron_rl.data.files.text import (
    BYTE_ORDER_MARK,
    MAX_NESTING,
    Row,
    TakeRow,
    check_size,
    check_text,
    lines_of,
)
from megatron_rl.runtime.errors import OnProblem, UserError, report

_BETWEEN_ROWS = " \t\n," + BYTE_ORDER_MARK
_DECODER = json.JSONDecoder()
BLOCK_CHARACTERS = 2**16


def read_json(text: TextIO, name: str, take: TakeRow, on_problem: OnProblem) -> None:
    """Both forms may hold NaN and Infinity, as Python writes them."""
    is_array = text.read(4096).lstrip().startswith("[")
    text.seek(0)
    if is_array:
        _Array(text, name, take).parse()
        return
    number = 1
    while block := text.read(BLOCK_CHARACTERS) + next(lines_of(text), ""):
        if (rows := _one_on_each_line(block)) is None:
            lines = itertools.chain(io.StringIO(block, newline="\n"), lines_of(text))
            _read_with_care(enumerate(lines, number), name, take, on_problem)
            return
        for fields in rows:
            take(Row(fields, f"{name}:{number}"))
            number += 1


def _one_on_each_line(block: str) -> list[dict[str, Any]] | None:
    """Many lines in one call of the parser, which is twice as fast. None if any is unusual."""
    lines = block.removesuffix("\n").split("\n")
    try:
        check_text(block, "")
        rows = json.loads(f"[{','.join(lines)}]")
        if len(rows) != len(lines):
            return None
        for line, fields in zip(lines, rows, strict=True):
            if line[:1] != "{" or line[-1] != "}":
                return None
            _check_nesting(fields, line.count("[") + line.count("{"), "")
    except (ValueError, RecursionError):
        return None
    return rows


def _read_with_care(
    lines: Iterator[tuple[int, str]], name: str, take: TakeRow, on_problem: OnProblem
) -> None:
    for line, origin in _whole_objects(lines, name):
        try:
            check_text(line, origin)
            # `cat` puts two rows on a line, where a file did not end with a line break.
            while line := line.lstrip(_BETWEEN_ROWS):
                value, end = _decode(line, origin)
                if not isinstance(value, dict):
                    raise _no_object(value, origin)
                _check_nesting(value, line.count("[") + line.count("{"), origin)
                take(Row(value, origin))
                line = line[end:]
        except UserError as error:
            report(error, on_problem)


def _whole_objects(lines: Iterator[tuple[int, str]], name: str) -> Iterator[tuple[str, str]]:
    """An object that its line leaves open goes on until a line starts with another."""
    held, origin = "", ""
    for number, line in lines:
        if held and not line.removeprefix(BYTE_ORDER_MARK).startswith("{"):
            held += line
            check_size(len(held), origin)
            continue
        if held:
            yield held, origin
        held, origin = "", f"{name}:{number}"
        if line.lstrip().startswith("{") and line.count("{") > line.count("}") and _is_open(line):
            held = line
        else:
            yield line, origin
    if held:
        yield held, origin


def _is_open(line: str) -> bool:
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return error.pos >= len(line.rstrip())
    except (ValueError, RecursionError):
        pass
    return False


def _decode(line: str, origin: str) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(line)
    except json.JSONDecodeError as error:
        near = line[max(error.pos - 20, 0) : error.pos + 20]
        hint = "" if line.endswith("\n") else "; is the file cut short?"
        raise UserError(f"{origin}: not valid JSON: {error.msg}, near {near!r}{hint}") from error
    except RecursionError:
        raise _too_deep(origin) from None
    except ValueError as error:
        raise UserError(f"{origin}: cannot be parsed: {error}") from error


class _Array(rapidjson.Decoder):
    """rapidjson reads from this, and calls it at each object's start and end."""

    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls, parse_mode=rapidjson.PM_TRAILING_COMMAS)

    def __init__(self, text: TextIO, name: str, take: TakeRow) -> None:
        self._text, self._name, self._take = text, name, take
        self._rows = self._depth = self._characters = self._containers = self._bytes = 0
        self._chunk, self._unread = b"", ""

    def parse(self) -> None:
        while self._parse_one():
            pass

    def _parse_one(self) -> bool:
        """Whether another array follows, as it does where `cat` has joined files."""
        self._bytes = 0
        try:
            others = [item for item in self(self) if item is not Row]  # type: ignore[arg-type]
        except rapidjson.JSONDecodeError as error:
            if found := re.search(r"offset (\d+): The document root must not be", str(error)):
                rest = self._chunk[int(found[1]) - self._bytes :]
                self._unread = rest.decode().lstrip(_BETWEEN_ROWS)
                if self._unread.startswith("["):
                    return True
            is_cut = not (found or "surrogate" in str(error) or self._text.read(1))
            hint = " Is the file cut short?" * is_cut
            raise UserError(f"{self._origin()}: not valid JSON: {error}{hint}") from error
        except RecursionError:
            raise _too_deep(self._origin()) from None
        if others:
            raise _no_object(others[0], self._name)
        return False

    def read(self, size: int) -> bytes:
        check_size(self._characters, self._origin())
        chunk, self._unread = self._unread or self._text.read(size), ""
        check_text(chunk, f"{self._origin()} or soon after")
        self._chunk = chunk.encode()
        self._characters, self._bytes = (
            self._characters + len(chunk),
            self._bytes + len(self._chunk),
        )
        return self._chunk

    def start_object(self) -> dict[str, Any]:
        self._depth, self._containers = self._depth + 1, self._containers + 1
        return {}

    def end_array(self, items: list[Any]) -> list[Any]:
        self._containers += 1
        return items

    def end_object(self, fields: dict[str, Any]) -> Any:
        """A row leaves only a mark in the array."""
        self._depth -= 1
        if self._depth:
            return fields
        row = Row(fields, self._origin())
        _check_nesting(fields, self._containers, row.origin)
        self._rows, self._characters, self._containers = self._rows + 1, 0, 0
        self._take(row)
        return Row

    def _origin(self) -> str:
        return f"{self._name}, row {self._rows + 1}"


def _check_nesting(fields: dict[str, Any], most_containers: int, origin: str) -> None:
    if most_containers <= MAX_NESTING:
        return
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        contents = (each.values() if type(each) is dict else each for each in level)
        level = [each for each in itertools.chain(*contents) if type(each) in (dict, list)]
        if not level:
            return
    raise _too_deep(origin)


def _too_deep(origin: str) -> UserError:
    return UserError(f"{origin}: the row is nested over {MAX_NESTING} levels deep")


def _no_object(value: Any, origin: str) -> UserError:
    return UserError(f"{origin}: a row must be a JSON object, not {type(value).__name__}")
