"""Rollout files as a sequence of groups."""

import bisect
import functools
import glob
import itertools
import logging
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config.prompts import GivenRows
from megatron_rl.data.files.arrow_rows import (
    batches_of,
    dataset_batches,
    is_dataset,
    is_dataset_name,
    read_batches,
    split_of,
    text_files_of_split,
)
from megatron_rl.data.files.spool import Spool
from megatron_rl.data.files.tables import read_list, read_rows
from megatron_rl.data.files.text import Row, TakeRow
from megatron_rl.data.left_out import LeftOutRows, Unusable, describe_left_out, reason_of
from megatron_rl.data.sample import Group, Sample
from megatron_rl.runtime.errors import OnProblem, UserError, report, reported, warn_once
from megatron_rl.runtime.seeds import shuffled_order
from megatron_rl.sources.foreign_rows import standard_rows
from megatron_rl.sources.rollout_rows import (
    as_version_1,
    check_row,
    label,
    near_misses,
    sample_from_row,
)
from megatron_rl.sources.saved_rows import GroupKeys, restore_history
from megatron_rl.sources.sft_examples import (
    as_trajectory,
    check_trainable,
    has_tools,
    is_example,
    lacks_its_text,
    samples_of_example,
)
from megatron_rl.sources.sft_trial import try_groups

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

    Such rows are left out, and counted in `left_out`, if they cannot be trained as written or have
    more than `max_tokens`. If that holds for most rows, the start raises. Small data is all tried
    at the start, and its length counts only usable groups. In larger data, a group whose rows are
    all left out is empty when indexed, and is skipped when iterating.
    """

    def __init__(
        self,
        pattern: str | Path | GivenRows,
        tokenizer: Tokenizer | str | Path | None = None,
        reward_key: str | None = None,
        on_problem: OnProblem = None,
        *,
        needs_rewards: bool = True,
        max_tokens: int | None = None,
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
        self._name = str(pattern)
        self._max_tokens = max_tokens
        self._has_tools = False
        self._sizes = list(map(self._count_groups, self._tables))
        if self._has_tools and self._tokenizer is not None:
            self._tokenizer = self._tokenizer.showing_tools()
        self._usable: list[Sequence[int]] = [range(size) for size in self._sizes]
        """Lists each file's groups by number, except those already found to be unusable."""
        self._starts = [0, *itertools.accumulate(self._sizes)]
        self._indexed: int | None = None
        self._may_have_empty_groups = False
        self.left_out = LeftOutRows()
        if not len(self):
            report(UserError(f"{pattern} holds no rollouts"), on_problem)
        elif not needs_rewards:
            self._try_groups()

    @property
    def extended_template(self) -> str | None:
        """The template that renders the examples, if the run's own would ignore their tools."""
        return self._tokenizer.extended_template if self._tokenizer else None

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Group]:
        groups = (self[index] for index in range(len(self)))
        return (group for group in groups if group or self._needs_rewards)

    def __getitem__(self, index: int) -> Group:
        group, errors = self._load(*self._place_of(index))
        for error in errors:
            warn_once(f"leaving out rows: {reason_of(error)}", str(error))
        return group

    def shorten_to(self, max_tokens: int) -> None:
        """Leave out the rows that are too long for a teacher with a shorter context."""
        if not self._needs_rewards and max_tokens < (self._max_tokens or math.inf):
            self._max_tokens = max_tokens
            self._try_groups()

    def take(self, start: int, count: int, seed: int | None) -> tuple[list[Group], int]:
        """Return the next groups from a position, within one pass, and the position after them.

        The next usable group takes the place of one that is left out. Those that are left out
        after the last one are passed over too, so that no step is planned for them alone.
        """
        end = start + len(self) - start % len(self)
        groups: list[Group] = []
        for position in range(start, end):
            if len(groups) == count and not self._may_have_empty_groups:
                return groups, position
            if group := self.at(position, seed):
                if len(groups) == count:
                    return groups, position
                groups.append(group)
        return groups, end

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

    def _place_of(self, index: int) -> tuple[int, int]:
        """Return the number of a group's file, and the group's number within that file."""
        file = bisect.bisect_right(self._starts, index) - 1
        return file, self._usable[file][index - self._starts[file]]

    def _load(self, file: int, number: int) -> tuple[Group, list[UserError]]:
        """Return a group's usable samples, and an error for each trajectory that is left out."""
        if self._indexed != file:
            self._index(file)
        samples: list[tuple[Hashable, Sample]] = []
        errors: dict[Hashable, UserError] = {}
        last_turns: dict[Hashable, Sample] = {}
        for place in self._groups[number]:
            row = self._spool[place]
            # The rows of one episode are left out together.
            episode: Hashable = label(row.fields.get("trajectory_id")) or place
            with reported(self._on_problem):
                try:
                    samples += [(episode, sample) for sample in self._samples(row, last_turns)]
                except UserError as error:
                    is_example = self._is_example(row) and self._tokenizer is not None
                    if self._needs_rewards or not (is_example or isinstance(error, Unusable)):
                        raise
                    errors.setdefault(episode, error)
        for episode, problem in errors.items():
            self.left_out.add((file, number, episode), problem)
        group = [sample for episode, sample in samples if episode not in errors]
        return group, list(errors.values())

    def _samples(self, row: Row, last_turns: dict[Hashable, Sample]) -> list[Sample]:
        if self._is_example(row):
            if self._tokenizer is None:
                raise UserError(f"{row.origin}: text needs a tokenizer (for inspect: --config)")
            samples = samples_of_example(row, self._tokenizer, self._max_tokens)
        else:
            sample = sample_from_row(as_version_1(row), self._tokenizer)
            restore_history(sample, row, last_turns.get(sample.trajectory_id))
            last_turns[sample.trajectory_id] = sample
            samples = [sample]
        if not self._needs_rewards:
            check_trainable(row, samples, self._max_tokens)
        return samples

    def _try_groups(self) -> None:
        """Render the groups, or a sample of them, and refuse the data if most rows are unusable."""
        trial = try_groups(len(self), lambda index: self._load(*self._place_of(index)))
        self._may_have_empty_groups = not trial.is_complete
        if not trial.rows_left_out:
            return
        share = f"{trial.rows_left_out:,} of {trial.rows:,} rows"
        share += "" if trial.is_complete else " that were tried"
        lines = "\n".join(describe_left_out(self.left_out.by_reason))
        if trial.is_mostly_left_out:
            problem = f"most of {self._name} cannot be trained as written, {share}:\n{lines}"
            report(UserError(problem), self._on_problem)
        elif self._on_problem is None:  # `inspect` lists them in its own report
            log.warning(f"leaving out {share} of {self._name}:\n{lines}")
        if trial.is_complete:
            empty = set(map(self._place_of, trial.empty_groups))
            self._usable = [
                [number for number in numbers if (file, number) not in empty]
                for file, numbers in enumerate(self._usable)
            ]
            self._starts = [0, *itertools.accumulate(map(len, self._usable))]

    def _is_example(self, row: Row) -> bool:
        return not self._needs_rewards and (is_example(row) or lacks_its_text(row))

    def _count_groups(self, path: Table) -> int:
        keys, columns = set[object](), set[str]()

        def note(row: Row, key: object) -> None:
            keys.add(key)
            columns.update(row.fields)
            self.has_rewards |= label(row.fields.get("reward")) is not None
            self._has_tools |= self._is_example(row) and has_tools(row)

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
        if len(groups) < self._sizes[file]:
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
