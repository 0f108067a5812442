"""The `Row` type that all file readers produce, and the helpers that text formats share."""

import contextlib
import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from megatron_rl.runtime.errors import UserError

MAX_ROW_CHARACTERS = 2**28

# Files that were joined with `cat` can have a byte-order mark wherever one of them began.
BYTE_ORDER_MARK = "\ufeff"

# The "surrogateescape" error handler turns each undecodable byte into one of these characters.
_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    """One record of a user's data, such as a line of a JSON Lines file or a row of a table."""

    fields: dict[str, Any]
    """The fields map each column's name to its value."""
    origin: str
    """The origin locates the row in error messages, as in `prompts.jsonl:12`."""


RowCallback = Callable[[Row], None]
"""A reader calls this function with one row at a time, so that no file is held in memory."""


@contextlib.contextmanager
def open_text(path: Path, gzipped: bool) -> Iterator[TextIO]:
    """Open a UTF-8, UTF-16 or UTF-32 text file for reading, and decompress it if `gzipped`.

    Undecodable UTF-8 bytes do not raise here. They stay in the text as surrogate characters, so
    that `check_text` can later name the row that holds them.
    """
    with gzip.open(path) if gzipped else path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
            yield text


def has_undecodable_bytes(text: str) -> bool:
    """Return whether text that was read through `open_text` holds bytes that are not UTF-8."""
    return not text.isascii() and _UNDECODABLE_BYTE.search(text) is not None


def check_size(characters: int, origin: str) -> None:
    """Raise a `UserError` that names `origin` if a row has over `MAX_ROW_CHARACTERS` characters."""
    if characters > MAX_ROW_CHARACTERS:
        raise UserError(
            f"{origin}: the row has over {MAX_ROW_CHARACTERS:,} characters. "
            "Check that the file has one record in each row"
        )


def check_text(text: str, origin: str) -> None:
    """Raise a `UserError` that names `origin` if a row's text is too long or is not UTF-8."""
    check_size(len(text), origin)
    if has_undecodable_bytes(text):
        raise UserError(f"{origin}: not UTF-8 text; save the file as UTF-8")
