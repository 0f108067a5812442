"""Rows from the files that people have: JSON Lines, JSON, CSV (each also gzipped) and Parquet."""

import codecs
import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_rl.errors import UserError, import_extra


class Row(NamedTuple):
    fields: dict[str, Any]
    origin: str
    """The file and the line or row, for messages."""


def read_rows(path: Path) -> Iterator[Row]:
    """Stream a file's rows. Its content decides the format; only CSV goes by the name."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            yield from _parquet_rows(path)
        elif {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}:
            yield from _csv_rows(_lines(path, magic), path)
        else:
            yield from _json_rows(_lines(path, magic), path)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {reason}") from error


def _lines(path: Path, magic: bytes) -> Iterator[str]:
    with gzip.open(path) if magic.startswith(b"\x1f\x8b") else path.open("rb") as file:
        utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        file.seek(0)
        encoding = "utf-16" if utf16 else "utf-8-sig"
        for number, line in enumerate(io.TextIOWrapper(file, encoding, "surrogateescape"), 1):
            try:
                line.encode()
            except UnicodeEncodeError:
                raise UserError(f"{path}:{number}: not UTF-8 text; save it as UTF-8") from None
            # Files joined with `cat` have a byte-order mark at each seam.
            yield line.removeprefix("\ufeff")


def _json_rows(lines: Iterator[str], path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("["):
            rows = _parse_json("".join([line, *lines]), path, number)
            yield from (_row(row, f"{path}, row {index}") for index, row in enumerate(rows, 1))
        elif line.strip():
            yield _row(_parse_json(line.rstrip(), path, number), f"{path}:{number}")


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}:{first_line + error.lineno - 1}"
        raise UserError(f"{where}: not valid JSON: {error.msg} (column {error.colno})") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}:{first_line}: cannot be parsed: {error}") from error


def _row(value: Any, origin: str) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{origin}: a row must be a JSON object, not {type(value).__name__}")
    return Row(value, origin)


def _csv_rows(lines: Iterator[str], path: Path) -> Iterator[Row]:
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    delimiter = max(",;\t|", key="".join(head).count)
    # The default limit, 128 kB a field, is below a long prompt.
    csv.field_size_limit(2**30)
    reader = csv.reader(itertools.chain(head, lines), delimiter=delimiter, strict=True)
    records = ((f"{path}:{reader.line_num}", cells) for cells in reader if "".join(cells).strip())
    try:
        yield from _under_header(records)
    except csv.Error as error:
        raise UserError(f"{path}:{reader.line_num}: not valid CSV: {error}") from error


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
