"""Read the rows of a CSV or TSV file. Cells stay strings, unless they hold chat messages."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from megatron_rl.data.files.columns import match_headings
from megatron_rl.data.files.text import (
    BYTE_ORDER_MARK,
    MAX_ROW_CHARACTERS,
    Row,
    RowCallback,
    check_text,
)
from megatron_rl.data.messages import is_serialized_chat, parse_cell
from megatron_rl.runtime.errors import UserError

# The comma comes last, and so loses a tie, because it is the likeliest to be part of a heading.
DELIMITERS = "\t;|,"
MAX_LINES_ABOVE_HEADER = 20


def read_csv(
    text: TextIO, name: str, on_row: RowCallback, columns: Sequence[str], delimiter: str
) -> None:
    """Call `on_row` with each row of a CSV or TSV file, skipping blank rows and any title.

    Args:
        text: The open file.
        name: The file's name, for the rows' origins and for error messages.
        on_row: Called with each row, in order. All of a row's values are strings.
        columns: Headings that identify the header. It is the first line that has one of them, or
            else the first line that is not blank.
        delimiter: The delimiter to assume if the header has only one column.

    Raises:
        UserError: The file is not valid CSV, a heading is repeated, or a row has more or fewer
            cells than the header.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _read_checked_lines(text, name)
    head = list(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1))
    start = next((i for i, line in enumerate(head) if _is_header(line, columns, delimiter)), 0)
    # The title is blanked and not removed, so that the reader's line numbers stay right.
    head[:start] = ["\n"] * start
    dialect = _detect_dialect(head[start] if head else "", delimiter)
    reader = csv.reader(itertools.chain(head, lines), strict=True, **dialect)
    header: list[str] = []
    header_cells: list[str] = []
    try:
        for cells in reader:
            origin = f"{name}:{reader.line_num}"
            if not any(map(str.strip, cells)):
                continue
            if not header:
                header = _parse_header(cells, origin)
                header_cells = cells
            elif len(cells) != len(header):
                raise _cell_count_error(cells, header, origin)
            elif cells != header_cells:  # Files that were joined with `cat` repeat their header.
                pairs = zip(header, cells, strict=True)
                on_row(Row({heading: cell for heading, cell in pairs if heading}, origin))
    except csv.Error as error:
        raise UserError(f"{name}:{reader.line_num}: not valid CSV: {error}") from error


def parse_chat_cells(row: Row, prompt_key: str, is_pair: bool = False) -> Row:
    """Return a CSV row with its prompt and responses parsed, if they hold chat messages as text.

    A CSV cell cannot hold a list in any other way. The completion is parsed only if the prompt is
    a chat, because a string prompt may well ask for an answer in JSON.

    Args:
        row: A row from `read_csv`.
        prompt_key: The name of the prompt's column.
        is_pair: Whether the row is read for DPO. `chosen` and `rejected` are then parsed too, if
            both are chats.
    """
    names = (prompt_key, "completion", "chosen", "rejected")
    headings = {name: heading for heading, name in match_headings(row.fields, names).items()}
    fields = dict(row.fields)

    def holds_chat(name: str) -> bool:
        return is_serialized_chat(fields.get(headings.get(name, name)))

    chats = list(itertools.takewhile(holds_chat, names[:2]))
    if is_pair and all(map(holds_chat, names[2:])):
        chats += names[2:]
    for name in chats:
        heading = headings.get(name, name)
        fields[heading] = parse_cell(fields[heading], f"the {name}", row.origin)
    return Row(fields, row.origin)


def _read_checked_lines(text: TextIO, name: str) -> Iterator[str]:
    # A line over the limit is read only just past it, which is enough for `check_text` to refuse.
    lines = iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        check_text(line, f"{name}:{number}")
        yield line.removeprefix(BYTE_ORDER_MARK)


def _detect_dialect(header: str, default_delimiter: str) -> dict[str, Any]:
    """Return the arguments for `csv.reader` that a header line calls for.

    Only the header is examined, because the rows below it are prose and hold every delimiter. A
    cell's leading spaces are therefore kept, unless the header has a space after each delimiter.
    """
    with contextlib.suppress(csv.Error):  # The sniffer raises if there is only one column.
        sniffer = csv.Sniffer()
        sniffer.preferred = sorted(DELIMITERS, key=header.count, reverse=True)
        dialect = sniffer.sniff(header[:4096], DELIMITERS)
        return {"delimiter": dialect.delimiter, "skipinitialspace": dialect.skipinitialspace}
    return {"delimiter": default_delimiter}


def _is_header(line: str, columns: Sequence[str], default_delimiter: str) -> bool:
    (cells,) = csv.reader([line], **_detect_dialect(line, default_delimiter))
    headings = dict.fromkeys(cells)
    return bool(headings.keys() & set(columns) or match_headings(headings, tuple(columns)))


def _parse_header(cells: list[str], origin: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{origin}: the header has `{repeated[0]}` twice; rename one of them")
    return header


def _cell_count_error(cells: list[str], header: list[str], origin: str) -> UserError:
    message = (
        f"{origin}: the header has {len(header)} cells, "
        f"but the row that starts with {cells[0]!r:.40} has {len(cells)}"
    )
    if len(cells) > len(header):
        message += ". Put a cell in double quotes if it holds the delimiter"
    return UserError(message)
