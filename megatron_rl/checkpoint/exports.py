"""Write a run's Hugging Face exports without ever overwriting the user's files.

The file `.exports.json` lists the step of each export, with its files' sizes and modification
times. An export is replaced only if it still matches that list.
"""

import json
import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint import atomic
from megatron_rl.checkpoint.manifest import MANIFEST
from megatron_rl.runtime.errors import UserError, read_settings, writing

log = logging.getLogger(__name__)

MODEL = "hf"
ADAPTER = "adapter"
# An export outside the run's own folders lists its files in this one, which lies among them.
_OWN_RECORD = ".export.json"


def name_for_step(kind: str, step: int) -> str:
    """Return the folder, relative to `output_dir`, for a step's `hf` or `adapter` export."""
    return f"{kind}_steps/step_{step}"


def name_for_best(kind: str) -> str:
    """Return the folder, relative to `output_dir`, for the best step's `hf` or `adapter` export."""
    return f"{kind}_best"


class Exports:
    """The export folders of one run, such as `hf/` and `adapter/`.

    Args:
        output_dir: The run's folder.
        starts: The folders of the model and adapter that the run starts from. A resume needs them
            again, so no export may replace them.
    """

    def __init__(self, output_dir: Path, starts: Iterable[Path]) -> None:
        self._output_dir = output_dir
        self._starting_folders = [folder.resolve() for folder in starts]
        self._record_file = output_dir / ".exports.json"

    def has_final(self, kind: str, step: int, checkpoint: Path) -> bool:
        """Return whether a finished run already has its final export, which must then be kept.

        Args:
            kind: `MODEL` or `ADAPTER`.
            step: The run's last step.
            checkpoint: The checkpoint of that step.
        """
        written = self._read_record()
        final = self._output_dir / kind
        if self._holds_starting_model(kind):
            return name_for_step(kind, step) in written
        if kind in written:
            return final.exists() and written[kind]["step"] >= step
        # A run folder without a record has its final export if that is newer than the checkpoint.
        saved_at = (checkpoint / MANIFEST).stat().st_mtime_ns
        return any(changed_at >= saved_at for _, changed_at in _file_stats(final).values())

    def write(self, name: str, step: int, fill: Callable[[Path], None]) -> Path:
        """Write an export atomically, and add it to the record.

        If the target folder holds a later step or the run's starting model, the export goes to
        another folder instead. If the user has changed the target folder, it is first renamed to
        `NAME.kept-TIME`.

        Args:
            name: The target folder, relative to `output_dir`.
            step: The step whose weights are exported.
            fill: A function that writes the export's files into the folder that it is given.

        Returns:
            The folder that was written.
        """
        written = self._read_record()
        is_newer = written.get(name, {"step": step})["step"] > step
        if self._holds_starting_model(name) or (is_newer and (self._output_dir / name).exists()):
            reason = "has a later step's weights" if is_newer else "is what the run starts from"
            log.warning(f"{self._output_dir / name} {reason}, and stays as it is")
            other_name = name_for_step(name, step) if name in (MODEL, ADAPTER) else f"{name}.new"
            return self.write(other_name, step, fill)
        return self.replace(name, step, fill)

    def replace(
        self, name: str, step: int, fill: Callable[[Path], None], keeps_old: bool = False
    ) -> Path:
        """Do as `write` does, whichever step the target folder holds now.

        With `keeps_old`, that folder is renamed to `NAME.kept-TIME` even if it is unchanged.
        """
        written = self._read_record()
        folder = self._output_dir / name
        with atomic.new_folder(folder) as partial:
            fill(partial)
            if folder.exists() and _file_stats(folder) != written.get(name, {}).get("files"):
                _set_aside(folder)
            elif folder.exists() and keeps_old:
                _set_aside(folder, "is from an earlier start")
        with writing(self._record_file):
            entry = {"step": step, "files": _file_stats(folder)}
        atomic.replace_file(self._record_file, json.dumps(written | {name: entry}))
        return folder

    def _holds_starting_model(self, name: str) -> bool:
        folder = (self._output_dir / name).resolve()
        return any(start.is_relative_to(folder) for start in self._starting_folders)

    def _read_record(self) -> dict[str, Any]:
        return read_settings(self._record_file) if self._record_file.exists() else {}


def write_to_chosen_folder(
    folder: Path, fill: Callable[[Path], None], starts: Iterable[Path]
) -> None:
    """Write an export atomically to a folder that the user has named, anywhere on the disk.

    An earlier export of this function is replaced. If the user has changed it, it is first renamed
    to `NAME.kept-TIME`.

    Args:
        folder: The target folder, as a resolved path.
        fill: A function that writes the export's files into the folder that it is given.
        starts: The folders of the model and adapter that the run starts from.

    Raises:
        UserError: The folder holds other files, or the model that the run starts from.
    """
    record = folder / _OWN_RECORD
    if any(start.resolve().is_relative_to(folder) for start in starts):
        raise UserError(f"{folder} holds the model that training started from: export elsewhere")
    with writing(folder):
        is_used = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    if is_used and not record.exists():
        raise UserError(f"{folder} exists and is not an earlier export: name a new folder")
    with atomic.new_folder(folder) as partial:
        fill(partial)
        files = _file_stats(partial)
        (partial / _OWN_RECORD).write_text(json.dumps(files, sort_keys=True))
        if is_used:
            found = _file_stats(folder)
            del found[_OWN_RECORD]
            if json.dumps(found, sort_keys=True) != record.read_text():
                _set_aside(folder)


def _set_aside(folder: Path, reason: str = "may hold work of yours") -> None:
    milliseconds = time.time_ns() // 10**6
    kept = folder.rename(folder.with_name(f"{folder.name}.kept-{milliseconds}"))
    log.warning(f"{folder} {reason}, and is now {kept.name}")


def _file_stats(folder: Path) -> dict[str, list[int]]:
    """Return [size, modification time in ns] for every file, by its path within the folder."""
    stats = {path: path.lstat() for path in folder.rglob("*") if not path.is_dir()}
    return {
        str(path.relative_to(folder)): [stat.st_size, stat.st_mtime_ns]
        for path, stat in stats.items()
    }
