"""A folder or a file appears under its name only when it is whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from megatron_rl.runtime.errors import writing


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """`begin` and `commit`, for one writer. A failure leaves nothing behind."""
    try:
        with writing(folder):
            yield begin(folder)
            commit(folder)
    finally:
        shutil.rmtree(partial_name(folder), ignore_errors=True)


def begin(folder: Path) -> Path:
    """A new, empty folder to write in, beside the one that it will become."""
    partial = partial_name(folder)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def commit(folder: Path) -> None:
    """Flush what was written, and put it in the place of any earlier folder."""
    partial, earlier = partial_name(folder), folder.with_name(f".{folder.name}.replaced")
    for path in [*partial.rglob("*"), partial]:
        _flush(path)
    if folder.exists():
        shutil.rmtree(earlier, ignore_errors=True)
        folder.rename(earlier)
    partial.rename(folder)
    _flush(folder.parent)
    shutil.rmtree(earlier, ignore_errors=True)


def discard(folder: Path) -> None:
    """Take the name away first, so that a half-deleted folder is never mistaken for whole."""
    partial = partial_name(folder)
    shutil.rmtree(partial, ignore_errors=True)
    folder.rename(partial)
    shutil.rmtree(partial)


def replace_file(path: Path, text: str) -> None:
    """Write text so that a reader finds the old file or the new one, and never a part."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_name(path).write_text(text, "utf-8", "replace")
        partial_name(path).replace(path)


def partial_name(folder: Path) -> Path:
    """The hidden name beside it, under which it is written or deleted."""
    return folder.with_name(f".{folder.name}.partial")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
