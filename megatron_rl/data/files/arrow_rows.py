"""The rows of Parquet files and Hugging Face datasets, as they were before Arrow stored them."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from megatron_rl.data.files.text import Row, TakeRow
from megatron_rl.data.messages import CHAT_COLUMNS
from megatron_rl.runtime.errors import UserError, import_extra

MOST_ROWS_A_BATCH, BYTES_A_BATCH = 256, 2**20

_FILE_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".pt"}
_TEXT_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv"}
_CHATS = ("prompt", "messages", "completion", "conversations", "conversation")


def read_batches(batches: Iterable[Any], name: str, take: TakeRow) -> None:
    """Of rollouts or examples."""
    for number, fields in enumerate(
        (row for batch in batches for row in rows_of(batch, *_CHATS)), 1
    ):
        take(Row(fields, f"{name}, row {number}"))


def is_dataset_name(name: str) -> bool:
    """A folder that `save_to_disk` wrote, or what could be a dataset on the hub."""
    path = Path(name).expanduser()
    if path.exists():
        return (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    is_hub_name = re.fullmatch(r"[\w-]+/[\w.-]+(:[\w.-]+)?", name) and not path.parent.exists()
    return bool(is_hub_name) and not _FILE_SUFFIXES & set(path.suffixes)


def parquet_batches(path: Path) -> Iterator[Any]:
    """Small enough to be read again for one row's sake."""
    parquet = import_extra("pyarrow.parquet", "data", "reading Parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            widest = max([0, *(each.total_byte_size // (each.num_rows or 1) for each in groups)])
            rows = min(BYTES_A_BATCH // (widest + 1) + 1, MOST_ROWS_A_BATCH)
            yield from file.iter_batches(rows, use_threads=False)
    except (ValueError, OSError) as error:
        raise UserError(f"cannot read {path} as Parquet; is it cut short? {error}") from error


def dataset_batches(name: str, split: str) -> list[Any]:
    """Of a folder, or `owner/name` or `owner/name:subset` on the hub. They are mapped from disk."""
    datasets, path = (
        import_extra("datasets", "data", f"the dataset {name}"),
        Path(name).expanduser(),
    )
    try:
        if path.is_dir() and is_dataset_name(name):
            dataset = datasets.load_from_disk(str(path))
        else:
            dataset = datasets.load_dataset(*([str(path)] if path.is_dir() else name.split(":")))
    except Exception as error:  # the library's errors have no common base
        raise UserError(f"cannot load the dataset {name}: {error.__cause__ or error}") from error
    return batches_of(split_of(dataset, name, split))


def text_files_of_split(folder: Path, split: str) -> list[Path]:
    """Return the CSV or JSON files of a folder's split, or no files if it holds another format.

    `datasets` decides which files belong to the split. It must not read them, because it guesses
    each column's type: the answer `007` would become 7, `NA` null, and `2024-01-01` a timestamp.
    """
    if not folder.is_dir() or is_dataset_name(str(folder)):
        return []
    datasets = import_extra("datasets", "data", f"the dataset {folder}")
    try:
        files_by_split = datasets.load_dataset_builder(str(folder)).config.data_files
    except Exception as error:  # the library's errors have no common base
        raise UserError(f"cannot load the dataset {folder}: {error.__cause__ or error}") from error
    by_name = {str(name): files for name, files in files_by_split.items()}
    paths = [Path(file) for file in split_of(by_name, str(folder), split)]
    suffixes = {Path(path.name.lower().removesuffix(".gz")).suffix for path in paths}
    return paths if suffixes <= _TEXT_SUFFIXES else []


def is_dataset(rows: Any) -> bool:
    """Whoever has one has imported the library."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(rows, datasets.Dataset | datasets.DatasetDict)


def split_of(dataset: Any, name: str, split: str) -> Any:
    """A `Dataset` itself, or the one that a `DatasetDict` has for this purpose."""
    if isinstance(dataset, dict):
        wanted = ["train"] if split == "train" else ["validation", "test"]
        found = [each for each in wanted if each in dataset]
        if not found and (split != "train" or len(dataset) > 1):
            raise UserError(
                f"{name} has no split `{wanted[-1]}`, only {', '.join(dataset)}: name a file"
            )
        dataset = dataset[found[0] if found else next(iter(dataset))]
    return dataset


def batches_of(dataset: Any) -> list[Any]:
    """Not from its table, which knows nothing of `select`, `shuffle` and `filter`."""
    return list(dataset.with_format("arrow").iter(MOST_ROWS_A_BATCH))


def rows_of(batch: Any, *chat_keys: str) -> list[dict[str, Any]]:
    """An Arrow batch as dicts. Chats, in `chat_keys`, lose the null fields that Arrow added."""
    rows = batch.to_pylist()
    for field in batch.schema:
        is_chat = field.name.lower() in (*map(str.lower, chat_keys), *CHAT_COLUMNS)
        if is_chat or "arrow.json" in str(field.type):
            for row in rows:
                row[field.name] = _as_written(row[field.name], field.type, is_chat)
    return rows


def _as_written(value: Any, kind: Any, drop_nulls: bool) -> Any:
    """Arrow keeps free-form values as JSON text, and gives each object the keys of all others.

    Those are null, and a template would print them. Rewards get them, as they do in TRL.
    """
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {
            name: _as_written(inner, kind.field(name).type, drop_nulls)
            for name, inner in value.items()
            if inner is not None or not drop_nulls
        }
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(inner, kind.value_type, drop_nulls) for inner in value]
    return value
