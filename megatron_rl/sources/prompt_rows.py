"""The rows that `data.path` names, each looked at once and then read by its number."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from megatron_rl.config.prompts import GivenRows, Source
from megatron_rl.data.columns import CONTEXT_COLUMNS, respellings
from megatron_rl.data.files.arrow_rows import (
    batches_of,
    dataset_batches,
    is_dataset,
    is_dataset_name,
    parquet_batches,
    rows_of,
    split_of,
    text_files_of_split,
)
from megatron_rl.data.files.spool import Spool
from megatron_rl.data.files.tables import PARQUET, read_list, read_rows, starts_with
from megatron_rl.data.files.text import Row
from megatron_rl.runtime.errors import UserError
from megatron_rl.sources import quickstart_prompts as destinations

GOLD_COLUMNS = ("answer", "solution", "ground_truth")
# Of each gold column, about this many different values are kept for the rewards to try.
GOLD_EXAMPLES = 1000
# Rows are stored and looked at in batches, each small enough to be read for one row's sake.
BYTES_A_BATCH = 2**16


@dataclass
class GoldAnswers:
    """What one column of right answers holds, over all rows."""

    kinds: Counter[str] = field(default_factory=Counter)
    """How many are `empty`, `nested` or `plain`."""
    first: dict[str, str] = field(default_factory=dict)
    """Where each kind is first found."""
    examples: dict[str, str] = field(default_factory=dict)
    """Texts that are not whole numbers, each with where it is first found."""

    def add(self, values: Sequence[Any], origin_of: Callable[[int], str]) -> None:
        """Those of the next rows."""
        start = self.kinds.total()
        are_texts = set(map(type, values)) == {str} and all(map(str.strip, values))
        kinds = ["plain"] * len(values) if are_texts else list(map(kind_of_answer, values))
        for kind in set(kinds):
            if not self.kinds[kind]:
                self.first[kind] = origin_of(start + kinds.index(kind))
            self.kinds[kind] += kinds.count(kind)
        if len(self.examples) >= GOLD_EXAMPLES or (are_texts and all(map(str.isdigit, values))):
            return
        for index, value in enumerate(values):
            is_text = type(value) is str and kinds[index] == "plain" and not value.isdigit()
            if is_text and value not in self.examples:
                self.examples[value] = origin_of(start + index)


def kind_of_answer(value: Any) -> str:
    """A list of numbers is `plain`, as a vector or an interval is."""
    if isinstance(value, str):
        return "plain" if value.strip() else "empty"
    if value is None or value != value or value == []:
        return "empty"
    is_list = isinstance(value, list) and not all(isinstance(each, int | float) for each in value)
    return "nested" if is_list or isinstance(value, dict) else "plain"


class PromptRows:
    """Every row has every column, with None where the file has none."""

    def __init__(self, source: Source, split: str, key: str) -> None:
        self._name, self._key = str(source), key
        known = (key, *GOLD_COLUMNS, *CONTEXT_COLUMNS, "instruction", "input")
        self._known = tuple(dict.fromkeys(known))
        self.columns: dict[str, None] = {}
        """All but the prompt's, in order."""
        self.gold: dict[str, GoldAnswers] = {}
        self._batches: Any = Spool(self._name)
        """Each is Arrow's, or a list of rows."""
        self._starts = [0]
        self._pending, self._batch_rows = list[tuple[dict[str, Any], str]](), 1
        if isinstance(source, GivenRows):
            self._take_given(source.rows, split)
        else:
            self._read(source, split)
        self._store_pending()
        self.columns.pop(key, None)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        number = bisect.bisect_right(self._starts, index) - 1
        batch, within = self._batches[number], index - self._starts[number]
        if isinstance(batch, list):
            fields, origin = batch[within]
        else:
            origin = f"{self._name}, row {index + 1}"
            fields = self._with_key(rows_of(batch.slice(within, 1), self._key)[0], origin)
        return Row(self.columns | _with_verls_answer(fields), origin)

    def _read(self, name: str, split: str) -> None:
        path = Path(name).expanduser()
        if name == destinations.NAME:
            for row in destinations.rows(held_out=split != "train"):
                self._add_row(row)
        elif files := text_files_of_split(path, split):
            for file in files:
                read_rows(file, self._add_row, [self._key], prompt_key=self._key)
        elif not path.is_file():
            if not (path.is_dir() or is_dataset_name(name)):
                raise UserError(f"there is no prompt file {name}")
            self._take_dataset(dataset_batches(name, split))
        elif starts_with(path, PARQUET):
            for batch in parquet_batches(path):
                self._batches.append(batch)
                self._add_arrow_batch(batch)
        else:
            read_rows(path, self._add_row, [self._key], prompt_key=self._key)

    def _take_given(self, rows: Any, split: str) -> None:
        if is_dataset(rows):
            rows = split_of(rows, self._name, split)
            if rows.format["type"] != "custom":  # a transform runs only as rows are read
                self._take_dataset(batches_of(rows))
                return
        self._batches = Spool(self._name, cloudpickle.dumps)  # a cell may hold a function
        read_list(rows, self._name, self._add_row)

    def _take_dataset(self, batches: list[Any]) -> None:
        self._batches = batches
        for batch in batches:
            self._add_arrow_batch(batch)

    def _add_row(self, row: Row) -> None:
        self._pending.append((self._with_key(*row), row.origin))
        if len(self._pending) == self._batch_rows:
            self._store_pending()

    def _store_pending(self) -> None:
        if rows := self._pending:
            size = self._batches.append(rows)
            self._pending = []
            self._batch_rows = min(BYTES_A_BATCH * len(rows) // size + 1, 2 * len(rows))
            self._look_at([fields for fields, _ in rows])

    def _add_arrow_batch(self, batch: Any) -> None:
        """Only the columns of gold answers become Python's objects."""
        names = self._with_key({name: name for name in batch.column_names}, self._name)
        self.columns |= dict.fromkeys(names)
        wanted = [name for name in (*GOLD_COLUMNS, "reward_model") if name in names]
        columns = batch.select([names[name] for name in wanted]).rename_columns(wanted)
        self._look_at(rows_of(columns, self._key) if wanted else [{}] * len(batch))

    def _look_at(self, rows: list[dict[str, Any]]) -> None:
        before, rows = len(self), list(map(_with_verls_answer, rows))
        self._starts.append(before + len(rows))
        self.columns |= dict.fromkeys(itertools.chain(*rows))
        for column in filter(self.columns.__contains__, GOLD_COLUMNS):
            if column not in self.gold:  # and so no earlier row had it
                self.gold[column] = GoldAnswers()
                self.gold[column].add([None] * before, self._origin)
            self.gold[column].add([row.get(column) for row in rows], self._origin)

    def _origin(self, index: int) -> str:
        return self[index].origin

    def _with_key(self, fields: dict[str, Any], origin: str) -> dict[str, Any]:
        """Add our names for columns that are spelt otherwise, such as `PROMPT` or `Answer`.

        The file's own headings stay too, since a reward function may ask for either spelling.
        """
        names = respellings(fields, self._known)
        if self._key not in fields:
            if self._key not in names.values():
                raise UserError(
                    f"{origin}: no `{self._key}` among {', '.join(fields)}; "
                    "data.prompt_key names the column"
                )
            fields = {name.lower(): cell for name, cell in fields.items()} | fields
        if not names:
            return fields
        return {name: fields[heading] for heading, name in names.items()} | fields


def _with_verls_answer(fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(verl := fields.get("reward_model"), dict) and "ground_truth" in verl:
        return {"answer": verl["ground_truth"], "ground_truth": verl["ground_truth"], **fields}
    return fields
