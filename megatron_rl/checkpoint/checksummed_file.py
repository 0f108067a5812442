"""Write a large file of a checkpoint, and compute its checksum from the bytes as they pass."""

import os
import zlib
from pathlib import Path
from typing import Any, Self

import torch

from megatron_rl.runtime.activity import note_progress

# One write or one fsync of a huge file could take so long that it would count as a stall.
BYTES_PER_WRITE = 2**24
BYTES_BETWEEN_FLUSHES = 2**30


class ChecksummedFile:
    """A new file that is on the disk when its `with` block ends, and that knows its CRC-32.

    Writing copies no data and does not hold the GIL, so another thread can train meanwhile.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self.checksum = 0
        self._flushed_size = 0

    def __enter__(self) -> Self:
        self._file = self.path.open("wb")
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._file:
            if error is None:
                self._flush()

    def write(self, data: bytes | memoryview) -> None:
        """Append bytes to the file."""
        view = memoryview(data)
        for start in range(0, len(view), BYTES_PER_WRITE):
            piece = view[start : start + BYTES_PER_WRITE]
            self.checksum = zlib.crc32(piece, self.checksum)
            self.size += self._file.write(piece)
            if self.size - self._flushed_size > BYTES_BETWEEN_FLUSHES:
                self._flush()

    def write_object(self, value: Any) -> None:
        """Append what `torch.save` makes of a value. A full disk raises `OSError`."""
        stream: Any = _StreamForTorch(self)
        torch.save(value, stream)
        if stream.error is not None:
            raise stream.error

    def _flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._flushed_size = self.size
        note_progress()


class _StreamForTorch:
    """Keeps a write's error from `torch.save`, which would replace it with a zip error."""

    def __init__(self, file: ChecksummedFile) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: memoryview) -> None:
        if self.error is None:
            try:
                self._file.write(data)
            except OSError as error:
                # The traceback's frames would keep views of memory that torch is about to free.
                self.error = error.with_traceback(None)

    def flush(self) -> None:
        pass
