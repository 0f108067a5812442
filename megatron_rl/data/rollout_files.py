"""Rollout files as a sequence of groups."""

import bisect
import functools
import glob
import itertools
import logging
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.config.prompts import GivenRows
from megatron_rl.data.arrow_rows import (
    batches_of,
    dataset_batches,
    is_dataset,
    is_dataset_name,
    read_batches,
    split_of,
    text_files_of_split,
)
from megatron_rl.data.examples import as_trajectory, is_example, samples_of_example
from megatron_rl.data.foreign import standard_rows
from megatron_rl.data.rows import as_version_1, check_row, label, near_misses, sample_from_row
from megatron_rl.data.sample import Group, Sample
from megatron_rl.data.saved_rows import GroupKeys, restore_history
from megatron_rl.data.spool import Spool
from megatron_rl.data.tables import read_list, read_rows
from megatron_rl.data.text import Row, TakeRow
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.runtime.errors import OnProblem, UserError, reported
from megatron_rl.runtime.seeds import shuffled_order

log = logging.getLogger(__name__)

_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".pt"}
_COLUMNS_WITHOUT_REWARD = (
    *("messages", "completion", "response", "response_ids"),
    *("conversations", "conversation", "output"),
)


@dataclass(frozen=True)
class _Dataset:
    name: str
    read: Callable[[TakeRow], None]

    def __str__(self) -> str:
        return self.name


Table = Path | _Dataset


class RolloutFiles:
    """The groups of a rollout file, folder, glob or dataset, in order of first appearance.

    Every row is checked once at the start. `tokenizer` is the folder of one, for rows with text.
    Without `needs_rewards`, a row may lack its reward, and may be an example as SFT takes them.
    """

    def __init__(
        self,
        pattern: str | Path | GivenRows,
        tokenizer: Tokenizer | str | Path | None = None,
        reward_key: str | None = None,
        on_problem: OnProblem = None,
        *,
        needs_rewards: bool = True,
    ) -> None:
        self._tables: Sequence[Table]
        if isinstance(pattern, GivenRows) or _names_a_dataset(str(pattern), needs_rewards):
            self.paths = text_files_of_split(Path(str(pattern)).expanduser(), "train")
            self._tables = self.paths or [_dataset(pattern)]
        else:
            self.paths = self._tables = _expand(Path(pattern).expanduser())
        self._tokenizer = (
            Tokenizer(Path(tokenizer)) if isinstance(tokenizer, str | Path) else tokenizer
        )
        self._reward_key, self._on_problem = reward_key, on_problem
        self._needs_rewards, self.has_rewards = needs_rewards, False
        self._starts = [0, *itertools.accumulate(map(self._count_groups, self._tables))]
        self._indexed: int | None = None
        with reported(on_problem):
            if not len(self):
                raise UserError(f"{pattern} holds no rollouts")

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Group]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Group:
        file = bisect.bisect_right(self._starts, index) - 1
        if self._indexed != file:
            self._index(file)
        group: Group = []
        last_turns: dict[Hashable, Sample] = {}
        for number in self._groups[index - self._starts[file]]:
            row = self._spool[number]
            with reported(self._on_problem):
                if self._is_example(row):
                    group += samples_of_example(row, self._tokenizer)
                    continue
                sample = sample_from_row(as_version_1(row), self._tokenizer)
                restore_history(sample, row, last_turns.get(sample.trajectory_id))
                last_turns[sample.trajectory_id] = sample
                group.append(sample)
        return group

    def at(self, position: int, seed: int | None) -> Group:
        """The group at a position in endless passes over the data.

        With a seed, each pass shuffles each file by itself, so that only one need be open.
        """
        epoch, index = divmod(position, len(self))
        if seed is not None:
            file = bisect.bisect_right(self._starts, index) - 1
            start, stop = self._starts[file : file + 2]
            index = start + int(shuffled_order(stop - start, seed, epoch, file)[index - start])
        return self[index]

    def _is_example(self, row: Row) -> bool:
        return not self._needs_rewards and is_example(row)

    def _count_groups(self, path: Table) -> int:
        keys, columns = set[object](), set[str]()

        def note(row: Row, key: object) -> None:
            keys.add(key)
            columns.update(row.fields)
            self.has_rewards |= label(row.fields.get("reward")) is not None

        self._read(path, note)
        for name, meant in near_misses(columns - {"new_prompt_ids"}).items():
            log.warning(f"{path}: the column `{name}` is kept as metadata; did you mean `{meant}`?")
        return len(keys)

    def _index(self, file: int) -> None:
        path, groups = self._tables[file], dict[object, list[int]]()
        spool = Spool(str(path))

        def keep(row: Row, key: object) -> None:
            groups.setdefault(key, []).append(len(spool))
            spool.append(row)

        self._read(path, keep)
        if len(groups) < self._starts[file + 1] - self._starts[file]:
            raise UserError(f"{path} has lost rows since it was first read")
        self._spool, self._groups, self._indexed = spool, list(groups.values()), file

    def _read(self, path: Table, take: Callable[[Row, object], None]) -> None:
        """Each row, with what tells its group from the file's others."""
        keys, numbers = GroupKeys(), itertools.count(1)

        def check_and_take(found: Row) -> None:
            with reported(self._on_problem):
                for row in standard_rows(found, self._reward_key):
                    if self._is_example(row):
                        row = as_trajectory(row, next(numbers))
                    else:
                        check_row(as_version_1(row), self._needs_rewards)
                    take(row, keys.of(row))

        if isinstance(path, _Dataset):
            path.read(check_and_take)
        else:
            columns = ("reward",) if self._needs_rewards else _COLUMNS_WITHOUT_REWARD
            read_rows(path, check_and_take, columns, self._on_problem)


def _names_a_dataset(name: str, needs_rewards: bool) -> bool:
    """A folder of examples may hold splits, of which only the training one is to be read."""
    folder = Path(name).expanduser()
    if needs_rewards or not folder.is_dir() or is_dataset_name(name):
        return is_dataset_name(name)
    names = [path.name.lower() for path in _files_in(folder)]
    has_splits = any(re.match(r"(test|val|validation|dev|eval)\b", each) for each in names)
    return has_splits or (not names and any(folder.iterdir()))


def _dataset(source: str | Path | GivenRows) -> _Dataset:
    name = str(source)
    if not isinstance(source, GivenRows):
        return _Dataset(name, functools.partial(read_batches, dataset_batches(name, "train"), name))
    rows = split_of(source.rows, name, "train") if is_dataset(source.rows) else source.rows
    if is_dataset(rows) and rows.format["type"] != "custom":  # a transform runs as rows are read
        return _Dataset(name, functools.partial(read_batches, batches_of(rows), name))
    return _Dataset(name, functools.partial(read_list, rows, name))


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("[!.]*") if _SUFFIXES & set(path.suffixes)]


def _expand(pattern: Path) -> list[Path]:
    if pattern.is_dir():
        paths = _files_in(pattern)
    elif pattern.exists():
        paths = [pattern]
    else:
        paths = [Path(match) for match in glob.glob(str(pattern), recursive=True)]
    if not paths:
        raise UserError(f"no rollout file found at {pattern}")
    # step_2 comes before step_10.
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))
