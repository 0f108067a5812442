"""Which reader a file needs: JSON or CSV, either perhaps gzipped, Parquet or a torch dump."""

import contextlib
import pickle
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_rl.data.files.arrow_rows import is_dataset, parquet_batches, read_batches
from megatron_rl.data.files.csv_rows import read_csv, with_parsed_chats
from megatron_rl.data.files.json_rows import read_json
from megatron_rl.data.files.text import Row, TakeRow, open_text
from megatron_rl.runtime.errors import OnProblem, UserError, reported

PARQUET, ZIP, GZIP = b"PAR1", b"PK\x03\x04", b"\x1f\x8b"


def read_rows(
    path: Path,
    take: TakeRow,
    columns: Sequence[str],
    on_problem: OnProblem = None,
    prompt_key: str = "prompt",
) -> None:
    """The file's content decides the format; only CSV goes by the name.

    A CSV header must have one of `columns`, which tells it from any title above.
    """

    def take_csv_row(row: Row) -> None:
        with reported(on_problem):
            take(with_parsed_chats(row, prompt_key))

    suffixes = {suffix.lower() for suffix in path.suffixes}
    if starts_with(path, PARQUET):
        read_batches(parquet_batches(path), str(path), take)
    elif starts_with(path, ZIP):
        _read_torch_dump(path, take)
    else:
        with _reading(path), open_text(path, starts_with(path, GZIP)) as text:
            if suffixes & {".csv", ".tsv"}:
                read_csv(
                    text, str(path), take_csv_row, columns, "\t" if ".tsv" in suffixes else ","
                )
            else:
                read_json(text, str(path), take, on_problem)


def read_list(rows: Any, name: str, take: TakeRow) -> None:
    """Rows that a script passed."""
    if isinstance(rows, str) or not (isinstance(rows, Sequence) or is_dataset(rows)):
        raise UserError(
            f"{name} must be a list of dicts or a `datasets.Dataset`, "
            f"and is a {type(rows).__name__}"
        )
    for number, fields in enumerate(rows, 1):
        if not isinstance(fields, Mapping):
            raise UserError(f"{name}, row {number} must be a dict, not {fields!r:.80}")
        take(Row(dict(fields), f"{name}, row {number}"))


def starts_with(path: Path, magic: bytes) -> bool:
    """Whether the file's first bytes are this format's mark, whatever its name says."""
    with _reading(path), path.open("rb") as file:
        return file.read(len(magic)) == magic


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {reason}") from error


def _read_torch_dump(path: Path, take: TakeRow) -> None:
    """slime and miles save a step with `torch.save`. Only plain data is unpickled."""
    import torch

    try:
        samples = list(torch.load(path, map_location="cpu", weights_only=True)["samples"])
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{path} holds more than plain data ({named[1] if named else 'an object'}), and "
            "reading it could run any code. If you trust it, load it yourself and save JSON"
        ) from error
    except (RuntimeError, KeyError, TypeError, IndexError, OSError) as error:
        raise UserError(
            f"{path} is a zip archive but no whole slime or miles dump. Save a spreadsheet as CSV"
        ) from error
    for number, sample in enumerate(samples, 1):
        if not isinstance(sample, dict):
            raise UserError(f"{path}, sample {number}: not a dictionary")
        take(Row(sample, f"{path}, sample {number}"))
