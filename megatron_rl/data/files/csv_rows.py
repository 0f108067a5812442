"""The rows of a CSV or TSV file. Cells stay strings, but for those that spell a chat."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from megatron_rl.data.columns import respellings
from megatron_rl.data.files.text import (
    BYTE_ORDER_MARK,
    MAX_ROW_CHARACTERS,
    Row,
    TakeRow,
    check_text,
    lines_of,
)
from megatron_rl.data.messages import is_written_chat, parse_cell
from megatron_rl.runtime.errors import UserError

# A comma is the likeliest to be part of a heading, so it loses a tie.
DELIMITERS, MOST_LINES_ABOVE_HEADER = "\t;|,", 20


def read_csv(
    text: TextIO, name: str, take: TakeRow, columns: Sequence[str], delimiter: str
) -> None:
    """The header is the first line with one of `columns`. `delimiter` serves if it has no other."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(text, name)
    head = list(itertools.islice(lines, MOST_LINES_ABOVE_HEADER + 1))
    start = next((n for n, line in enumerate(head) if _names(line, columns, delimiter)), 0)
    head[:start] = ["\n"] * start
    dialect = _dialect("".join(head[start : start + 1]), delimiter)
    reader = csv.reader(itertools.chain(head, lines), strict=True, **dialect)
    header: list[str] = []
    try:
        for cells in reader:
            origin = f"{name}:{reader.line_num}"
            if not any(map(str.strip, cells)):
                continue
            if not header:
                header, written = _header(cells, origin), cells
            elif len(cells) != len(header):
                raise UserError(
                    f"{origin}: {len(cells)} cells under a header of {len(header)}, "
                    f"in the row that starts with {cells[0]!r:.40}"
                    + ". Put a cell in double quotes if it holds the delimiter"
                    * (len(cells) > len(header))
                )
            elif cells != written:  # which `cat` repeats
                named = zip(header, cells, strict=True)
                take(Row({heading: cell for heading, cell in named if heading}, origin))
    except csv.Error as error:
        raise UserError(f"{name}:{reader.line_num}: not valid CSV: {error}") from error


def with_parsed_chats(row: Row, prompt_key: str) -> Row:
    """Parse the messages in a row's prompt, since a CSV cell cannot hold a list in any other way.

    The completion is parsed only after a chat, because a string prompt may well ask for JSON.
    """
    known = (prompt_key, "completion")
    heading_of = {name: name for name in known}
    heading_of |= {name: heading for heading, name in respellings(row.fields, known).items()}
    fields = dict(row.fields)
    for name in (prompt_key, "completion"):
        heading = heading_of[name]
        if not is_written_chat(fields.get(heading)):
            break
        fields[heading] = parse_cell(fields[heading], f"the {name}", row.origin)
    return Row(fields, row.origin)


def _lines(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(lines_of(text), 1):
        check_text(line, f"{name}:{number}")
        yield line.removeprefix(BYTE_ORDER_MARK)


def _dialect(header: str, delimiter: str) -> dict[str, Any]:
    """From the header alone, since the rows below are prose, and full of every delimiter.

    So a cell's leading spaces count, unless the header too has a space after each delimiter.
    """
    with contextlib.suppress(csv.Error):  # a single column
        sniffer = csv.Sniffer()
        sniffer.preferred = sorted(DELIMITERS, key=header.count, reverse=True)
        found = sniffer.sniff(header[:4096], DELIMITERS)
        return {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}
    return {"delimiter": delimiter}


def _names(line: str, columns: Sequence[str], delimiter: str) -> bool:
    (cells,) = csv.reader([line], **_dialect(line, delimiter))
    headings = dict.fromkeys(cells)
    return bool(headings.keys() & set(columns) or respellings(headings, tuple(columns)))


def _header(cells: list[str], origin: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{origin}: the header has `{repeated[0]}` twice")
    return header
