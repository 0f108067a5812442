"""Opening a text file, and the limits on one row of it."""

import contextlib
import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from megatron_rl.runtime.errors import UserError

MAX_ROW_CHARACTERS, MAX_NESTING = 2**28, 100

# Files joined with `cat` have one at each seam.
BYTE_ORDER_MARK = "\ufeff"


class Row(NamedTuple):
    """One record of a user's file."""

    fields: dict[str, Any]
    origin: str
    """The file and the line or row, for messages."""


TakeRow = Callable[[Row], None]
"""Readers hand over one row at a time, so that no file sits in memory."""


@contextlib.contextmanager
def open_text(path: Path, gzipped: bool) -> Iterator[TextIO]:
    """Bytes that are not text are kept, so that `check_text` can name their row."""
    with gzip.open(path) if gzipped else path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
            yield text


def lines_of(text: TextIO) -> Iterator[str]:
    """A line over the limit is cut just past it, for `check_text` to refuse."""
    return iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")


def check_size(characters: int, origin: str) -> None:
    """Refuse a row so long that it is more likely a file without line breaks."""
    if characters > MAX_ROW_CHARACTERS:
        raise UserError(f"{origin}: the row has over {MAX_ROW_CHARACTERS:,} characters")


def check_text(text: str, origin: str) -> None:
    """Refuse what is too long, or has bytes that `open_text` could not decode."""
    check_size(len(text), origin)
    if not text.isascii() and re.search("[\udc80-\udcff]", text):
        raise UserError(f"{origin}: not UTF-8 text; save it as UTF-8")
