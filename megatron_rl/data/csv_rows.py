"""The rows of a CSV or TSV file. Cells stay strings, exactly as they are written."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from megatron_rl.data.text import (
    BYTE_ORDER_MARK,
    MAX_ROW_CHARACTERS,
    Row,
    TakeRow,
    check_text,
    lines_of,
)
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
                raise UserError(f"{origin}: {len(cells)} cells under a header of {len(header)}")
            elif cells != written:  # which `cat` repeats
                named = zip(header, cells, strict=True)
                take(Row({heading: cell for heading, cell in named if heading}, origin))
    except csv.Error as error:
        raise UserError(f"{name}:{reader.line_num}: not valid CSV: {error}") from error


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
    return not {cell.strip().lower() for cell in cells}.isdisjoint(map(str.lower, columns))


def _header(cells: list[str], origin: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{origin}: the header has `{repeated[0]}` twice")
    return header
