"""Rollout files as a sequence of groups."""

import bisect
import glob
import itertools
import logging
import pickle
import re
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from megatron_rl.data.foreign import standard_rows
from megatron_rl.data.rows import check_row, group_key, near_misses, sample_from_row
from megatron_rl.data.sample import Group
from megatron_rl.data.tables import Row, read_rows
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.runtime.errors import OnProblem, UserError, reported

log = logging.getLogger(__name__)

_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".pt"}


class RolloutFiles:
    """The groups of a rollout file, folder or glob, in order of first appearance.

    Every row is checked once at the start. `tokenizer` is the folder of one, for rows with text.
    """

    def __init__(
        self,
        pattern: str | Path,
        tokenizer: Tokenizer | str | Path | None = None,
        reward_key: str | None = None,
        on_problem: OnProblem = None,
    ) -> None:
        self._paths = _expand(Path(pattern).expanduser())
        self._tokenizer = (
            Tokenizer(Path(tokenizer)) if isinstance(tokenizer, str | Path) else tokenizer
        )
        self._reward_key, self._on_problem = reward_key, on_problem
        self._starts = [
            0,
            *itertools.accumulate(_count_groups(p, self._rows(p)) for p in self._paths),
        ]
        self._current: _IndexedFile | None = None
        with reported(on_problem):
            if not len(self):
                raise UserError(f"{pattern} holds no rollouts")

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Group]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Group:
        file = bisect.bisect_right(self._starts, index) - 1
        if self._current is None or self._current.path != self._paths[file]:
            self._current = _IndexedFile(self._paths[file], self._rows(self._paths[file]))
        rows = self._current.group(index - self._starts[file])
        group = []
        for row in rows:
            with reported(self._on_problem):
                group.append(sample_from_row(row, self._tokenizer))
        return group

    def _rows(self, path: Path) -> Iterator[Row]:
        for found in read_rows(path, self._on_problem):
            with reported(self._on_problem):
                for row in standard_rows(found, self._reward_key):
                    check_row(row)
                    yield row


class _IndexedFile:
    """Rows spooled to a temporary file: any format can be read by group, none sits in memory."""

    def __init__(self, path: Path, rows: Iterator[Row]) -> None:
        self.path = path
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        offsets: dict[str, list[int]] = {}
        for row in rows:
            offsets.setdefault(group_key(row), []).append(self._spool.tell())
            pickle.dump(row, self._spool)
        self._offsets = list(offsets.values())

    def group(self, index: int) -> Iterator[Row]:
        for offset in self._offsets[index]:
            self._spool.seek(offset)
            yield pickle.load(self._spool)


def _count_groups(path: Path, rows: Iterator[Row]) -> int:
    keys, columns = set(), set[str]()
    for row in rows:
        keys.add(group_key(row))
        columns.update(row.fields)
    for name, meant in near_misses(columns).items():
        log.warning(f"{path}: the column `{name}` is kept as metadata; did you mean `{meant}`?")
    return len(keys)


def _expand(pattern: Path) -> list[Path]:
    if pattern.is_dir():
        paths = [path for path in pattern.glob("[!.]*") if _SUFFIXES & set(path.suffixes)]
    elif pattern.exists():
        paths = [pattern]
    else:
        paths = [Path(match) for match in glob.glob(str(pattern), recursive=True)]
    if not paths:
        raise UserError(f"no rollout file found at {pattern}")
    # step_2 comes before step_10.
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))
