"""Write folders and files so that they appear under their name only when they are complete."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from megatron_rl.runtime.activity import note_progress
from megatron_rl.runtime.errors import writing


@contextlib.contextmanager
def new_folder(folder: Path, is_durable: bool = True) -> Iterator[Path]:
    """Yield a hidden folder to write in, which becomes `folder` if the block ends without error.

    Unless it `is_durable`, its files are not flushed to disk, and may not survive a power cut.
    """
    try:
        with writing(folder):
            yield begin(folder)
            commit(folder, is_durable)
    finally:
        shutil.rmtree(partial_name(folder), ignore_errors=True)


def begin(folder: Path) -> Path:
    """Create and return an empty hidden folder, which `commit` later renames to `folder`."""
    partial = partial_name(folder)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def commit(folder: Path, is_durable: bool = True) -> None:
    """Flush the hidden folder from `begin` to disk, and rename it over any earlier `folder`."""
    partial = partial_name(folder)
    earlier = _replaced_name(folder)
    for path in [*partial.rglob("*"), partial] if is_durable else ():
        flush(path)
    if folder.exists():
        shutil.rmtree(earlier, ignore_errors=True)
        folder.rename(earlier)
    partial.rename(folder)
    flush(folder.parent)
    shutil.rmtree(earlier, ignore_errors=True)


def recover(folder: Path) -> None:
    """Put a folder back if a kill came within `commit`, after it had made way for its successor."""
    if not folder.exists() and _replaced_name(folder).exists():
        _replaced_name(folder).rename(folder)


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so a half-deleted one is never taken as complete."""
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
    """Return the hidden name under which a folder or a file is written or deleted."""
    return folder.with_name(f".{folder.name}.partial")


def _replaced_name(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def flush(path: Path) -> None:
    """Wait until what this machine has written to a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    note_progress()
