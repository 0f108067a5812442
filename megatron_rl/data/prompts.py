"""Prompts from a file or a dataset, tokenised once at the start."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_rl.data import destinations
from megatron_rl.data.tables import Row, read_rows
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.runtime.errors import UserError, import_extra

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    content: str | list[dict[str, Any]]
    ids: np.ndarray
    columns: dict[str, Any]
    """The row's other fields."""
    origin: str


def load_prompts(
    name: str,
    key: str,
    tokenizer: Tokenizer,
    max_tokens: int,
    split: str,
    system_prompt: str | None = None,
) -> list[Prompt]:
    """Prompts over `max_tokens` are left out here, so that none can end the run midway."""
    prompts, too_long = [], []
    for fields, origin in _rows(name, split, key):
        if key not in fields:  # a spreadsheet may spell its headings in capitals
            fields = {column.lower(): value for column, value in fields.items()} | fields
        if key not in fields:
            raise UserError(
                f"{origin}: no `{key}` among {', '.join(fields)}; data.prompt_key names the column"
            )
        content = _from_cell(fields.pop(key))
        if isinstance(verl := fields.get("reward_model"), dict) and "ground_truth" in verl:
            fields = dict.fromkeys(("answer", "ground_truth"), verl["ground_truth"]) | fields
        if system_prompt is not None and content and isinstance(content, str):
            content = [
                {"role": "system", "content": system_prompt},
                {"role": "user", "content": content},
            ]
        ids = np.array(tokenizer.encode_prompt(content, origin), dtype=np.int32)
        if not content or not len(ids):
            raise UserError(f"{origin}: the prompt is empty")
        if len(ids) > max_tokens:
            too_long.append(origin)
        else:
            prompts.append(Prompt(content, ids, fields, origin))
    if not prompts:
        cause = f"all {len(too_long)} are over {max_tokens} tokens" if too_long else "it is empty"
        raise UserError(f"{name} has no usable prompt: {cause}")
    if too_long:
        log.warning(
            f"left out {len(too_long)} of {len(too_long) + len(prompts)} prompts for having "
            f"over {max_tokens} tokens (first: {too_long[0]})"
        )
    return prompts


def _from_cell(content: Any) -> Any:
    """Undo what tables do to chat messages: CSV makes them JSON, and Parquet adds null fields."""
    if isinstance(content, str) and content.lstrip().startswith("[") and '"role"' in content:
        with contextlib.suppress(ValueError, RecursionError):
            content = json.loads(content)
    if isinstance(content, list) and all(isinstance(message, dict) for message in content):
        return [{k: v for k, v in message.items() if v is not None} for message in content]
    return content


def _rows(name: str, split: str, key: str) -> Iterator[Row]:
    if name == destinations.NAME:
        return destinations.rows(held_out=split != "train")
    path = Path(name).expanduser()
    if path.is_file():
        return read_rows(path, column=key)
    looks_like_hub_name = (
        re.fullmatch(r"[\w-]+/[\w.-]+(:[\w.-]+)?", name) and not path.parent.exists()
    )
    is_file_name = {".jsonl", ".json", ".csv", ".tsv", ".parquet"} & set(path.suffixes)
    if not path.is_dir() and (is_file_name or not looks_like_hub_name):
        raise UserError(f"there is no prompt file {name}")
    rows = _dataset(name, path, split)
    return (Row(fields, f"{name}, row {number}") for number, fields in enumerate(rows, 1))


def _dataset(name: str, path: Path, split: str) -> Any:
    """A folder, or `owner/name` or `owner/name:subset` on the hub."""
    datasets = import_extra("datasets", "data", f"the dataset {name}")
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            dataset = datasets.load_from_disk(str(path))
        else:
            dataset = datasets.load_dataset(*([str(path)] if path.is_dir() else name.split(":")))
    except Exception as error:  # the library's errors have no common base
        raise UserError(f"cannot load the dataset {name}: {error}") from error
    if not isinstance(dataset, dict):
        return dataset
    wanted = ["train"] if split == "train" else ["validation", "test"]
    found = [each for each in wanted if each in dataset]
    if not found and (split != "train" or len(dataset) > 1):
        raise UserError(
            f"{name} has no split `{wanted[-1]}`, only {', '.join(dataset)}: name a file"
        )
    return dataset[found[0] if found else next(iter(dataset))]
