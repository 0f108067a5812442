"""Rows in a temporary file: any format can then be read in any order, and none sits in memory."""

import array
import contextlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, Any

from megatron_rl.runtime.errors import RunError


class Spool:
    """A list that can only grow. The file has no name, so nothing is left behind."""

    def __init__(self, name: str, dumps: Callable[[Any], bytes] = pickle.dumps) -> None:
        """`name` is that of the user's file, for messages."""
        self._name, self._dumps, self._ends = name, dumps, array.array("q", [0])
        try:
            self._file = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
        except OSError as error:
            raise self._no_room(error) from error
        weakref.finalize(self, _discard, self._file)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, item: Any) -> int:
        """Returns its size in bytes."""
        try:
            size = self._file.write(self._dumps(item))
        except OSError as error:
            raise self._no_room(error) from error
        self._ends.append(self._ends[-1] + size)
        return size

    def __getitem__(self, index: int) -> Any:
        try:
            self._file.flush()
        except OSError as error:
            raise self._no_room(error) from error
        start, end = self._ends[index], self._ends[index + 1]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def _no_room(self, error: OSError) -> RunError:
        return RunError(
            f"cannot index {self._name} in the temporary folder: {error.strerror or error}. "
            "Set TMPDIR to a folder with room for an unpacked copy of it"
        )


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # closing writes what is buffered, which nobody needs
        file.close()
