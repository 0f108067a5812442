"""Rows from the files that people have: JSON Lines, JSON, CSV, gzip, Parquet, torch dumps."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import pickle
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from megatron_rl.data.json_values import MAX_ROW_CHARACTERS, JsonValues, check_text
from megatron_rl.runtime.errors import OnProblem, UserError, import_extra, reported

DELIMITERS, SNIFFED_LINES = ",;\t|", 20


class Row(NamedTuple):
    fields: dict[str, Any]
    origin: str
    """The file and the line or row, for messages."""


def read_rows(path: Path, on_problem: OnProblem = None, column: str = "reward") -> Iterator[Row]:
    """Stream a file's rows. Its content decides the format; only CSV goes by the name.

    `column` is one that a CSV header must have, which tells it from any title above.
    """
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            yield from _parquet_rows(path)
        elif magic == b"PK\x03\x04":
            yield from _torch_dump_rows(path)
        elif {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}:
            with _text(path, magic) as text:
                yield from _csv_rows(_lines(text, path), path, column)
        else:
            with _text(path, magic) as text:
                for found in JsonValues(text, str(path), on_problem):
                    with reported(on_problem):
                        yield _row(*found)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {reason}") from error


@contextlib.contextmanager
def _text(path: Path, magic: bytes) -> Iterator[TextIO]:
    with gzip.open(path) if magic.startswith(b"\x1f\x8b") else path.open("rb") as file:
        utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        file.seek(0)
        with io.TextIOWrapper(file, "utf-16" if utf16 else "utf-8-sig", "surrogateescape") as text:
            yield text


def _lines(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        check_text(line, f"{path}:{number}")
        # Files joined with `cat` have a byte-order mark at each seam.
        yield line.removeprefix("\ufeff")


def _torch_dump_rows(path: Path) -> Iterator[Row]:
    """slime and miles save a step with `torch.save`. Only plain data is unpickled."""
    import torch

    try:
        samples = torch.load(path, map_location="cpu", weights_only=True)["samples"]
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{path} holds more than plain data ({named[1] if named else 'an object'}), and "
            "reading it could run any code. If you trust it, load it yourself and save JSON"
        ) from error
    except (RuntimeError, KeyError, TypeError, IndexError) as error:
        raise UserError(
            f"{path} is a zip archive but no slime or miles dump. Save a spreadsheet as CSV"
        ) from error
    for number, sample in enumerate(samples, 1):
        yield _row(sample, f"{path}, sample {number}")


def _row(value: Any, origin: str) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{origin}: a row must be a JSON object, not {type(value).__name__}")
    return Row(value, origin)


def _csv_rows(lines: Iterator[str], path: Path, column: str) -> Iterator[Row]:
    head = list(itertools.islice(lines, SNIFFED_LINES))
    start, delimiter = _find_header(head, column)
    head[:start] = ["\n"] * start
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(
        itertools.chain(head, lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    records = ((f"{path}:{reader.line_num}", cells) for cells in reader if "".join(cells).strip())
    try:
        yield from _under_header(records)
    except csv.Error as error:
        raise UserError(f"{path}:{reader.line_num}: not valid CSV: {error}") from error


def _find_header(lines: list[str], column: str) -> tuple[int, str]:
    """Its line and its delimiter. The rows below are prose, and full of every candidate."""
    named = (n for n, line in enumerate(lines) if column.lower() in _cells(line.lower()))
    start = next(named, 0)
    return start, max(DELIMITERS, key="".join(lines[start : start + 1]).count)


def _cells(line: str) -> list[str]:
    return [cell.strip().strip('"') for cell in re.split(f"[{DELIMITERS}]", line)]


def _under_header(records: Iterable[tuple[str, list[str]]]) -> Iterator[Row]:
    header: list[str] = []
    for origin, cells in records:
        if not header:
            header = [cell.strip() for cell in cells]
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise UserError(f"{origin}: the header has `{repeated[0]}` twice")
        elif len(cells) != len(header):
            raise UserError(f"{origin}: {len(cells)} cells under a header of {len(header)}")
        elif cells != header:
            yield Row(
                {name: cell for name, cell in zip(header, cells, strict=True) if name}, origin
            )


def _parquet_rows(path: Path) -> Iterator[Row]:
    parquet = import_extra("pyarrow.parquet", "data", "reading Parquet")
    try:
        batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
        rows = (fields for batch in batches for fields in batch.to_pylist())
        yield from (Row(fields, f"{path}, row {index}") for index, fields in enumerate(rows, 1))
    except ValueError as error:
        raise UserError(f"cannot read {path} as Parquet: {error}") from error
