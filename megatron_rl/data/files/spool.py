"""A temporary Arrow file that gives random access to rows without holding them in memory."""

import bisect
import contextlib
import functools
import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from megatron_rl.runtime.errors import RunError

# Arrow reads a whole record batch to reach one item, so batches are kept small.
BYTES_PER_BATCH = 2**15
# A file may interleave its groups, so consecutive groups often need the same few batches.
CACHED_BATCHES = 16


class Spool:
    """A list of Python objects, stored in a temporary Arrow IPC file.

    Append all items, call `finish`, and then read them by index. Each item is pickled into one
    binary column. Typed columns would change the rows: a user's column may mix numbers and
    strings, and Arrow gives every object the keys of all the others. The file has no name, so
    nothing is left behind even if the process is killed.

    Args:
        name: The name of the user's file, for error messages.
        dumps: The function that pickles an item.

    Raises:
        RunError: The temporary folder is full or cannot be written. `append` and `finish` can
            raise this too.
    """

    def __init__(self, name: str, dumps: Callable[[Any], bytes] = pickle.dumps) -> None:
        import pyarrow

        self._name = name
        self._dumps = dumps
        self._length = 0
        self._batch_starts: list[int] = []
        self._unwritten: list[bytes] = []
        self._unwritten_bytes = 0
        self._schema = pyarrow.schema([("item", pyarrow.large_binary())])
        with self._explain_disk_errors(), tempfile.TemporaryFile() as file:
            self._sink = pyarrow.OSFile(f"/dev/fd/{file.fileno()}", "wb")
            self._writer = pyarrow.ipc.new_file(self._sink, self._schema)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self._batch_starts, index) - 1
        column = self._read_batch(number)
        return pickle.loads(column[index - self._batch_starts[number]].as_buffer())

    def append(self, item: Any) -> int:
        """Add an item to the end of the list, and return its pickled size in bytes."""
        pickled = self._dumps(item)
        self._unwritten.append(pickled)
        self._unwritten_bytes += len(pickled)
        self._length += 1
        if self._unwritten_bytes >= BYTES_PER_BATCH:
            self._write_batch()
        return len(pickled)

    def finish(self) -> None:
        """Complete the file, after which items can be read and no more can be appended."""
        import pyarrow

        self._write_batch()
        with self._explain_disk_errors(), self._sink:
            self._writer.close()
            # Every page of a memory map that was read would count as the process's memory.
            source = pyarrow.OSFile(f"/dev/fd/{self._sink.fileno()}")
        # Arrow reads the footer on another thread, which could otherwise be last to hold the file.
        weakref.finalize(self, source.close)
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        reader = pyarrow.ipc.open_file(source, options=options)
        self._read_batch = functools.lru_cache(CACHED_BATCHES)(
            lambda number: reader.get_batch(number).column(0)
        )

    def _write_batch(self) -> None:
        import pyarrow

        items = self._unwritten
        # `pyarrow.array` would build the same column, but first takes half a second to load pandas.
        offsets = np.array([0, *itertools.accumulate(map(len, items))], np.int64)
        buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(b"".join(items))]
        column = pyarrow.Array.from_buffers(pyarrow.large_binary(), len(items), buffers)
        with self._explain_disk_errors():
            self._writer.write_batch(pyarrow.RecordBatch.from_arrays([column], schema=self._schema))
        self._batch_starts.append(self._length - len(items))
        self._unwritten = []
        self._unwritten_bytes = 0

    @contextlib.contextmanager
    def _explain_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise RunError(
                f"cannot index {self._name} in the temporary folder: {reason}. "
                "Set TMPDIR to a folder with room for an uncompressed copy of the data"
            ) from error
