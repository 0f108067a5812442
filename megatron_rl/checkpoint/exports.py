"""A run's Hugging Face exports. One replaces only an older one that is still as we wrote it."""

import json
import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint import atomic
from megatron_rl.checkpoint.manifest import MANIFEST
from megatron_rl.runtime.errors import read_settings, writing

log = logging.getLogger(__name__)

MODEL, ADAPTER = "hf", "adapter"


def name_for_step(kind: str, step: int) -> str:
    """Where an export from within the run goes, relative to `output_dir`."""
    return f"{kind}_steps/step_{step}"


class Exports:
    """`starts` are the folders that the run starts from, which a resume needs again."""

    def __init__(self, output_dir: Path, starts: Iterable[Path]) -> None:
        self._output_dir, self._starts = output_dir, [each.resolve() for each in starts]
        self._ledger = output_dir / ".exports.json"

    def has_final(self, kind: str, step: int, checkpoint: Path) -> bool:
        """Whether a run that has nothing left to train must leave its export alone."""
        written, final = self._written(), self._output_dir / kind
        if self._holds_model(kind):
            return name_for_step(kind, step) in written
        if kind in written:
            return final.exists() and written[kind]["step"] >= step
        # The first release kept no ledger, and exported after it had saved.
        saved_at = (checkpoint / MANIFEST).stat().st_mtime_ns
        return any(changed_at >= saved_at for _, changed_at in _files(final).values())

    def write(self, name: str, step: int, fill: Callable[[Path], None]) -> Path:
        """Returns the folder, which has another name if that one must stay."""
        written = self._written()
        is_newer = written.get(name, {"step": step})["step"] > step
        if self._holds_model(name) or (is_newer and (self._output_dir / name).exists()):
            why = "has a later step's weights" if is_newer else "is what the run starts from"
            log.warning(f"{self._output_dir / name} {why}, and stays as it is")
            other = name_for_step(name, step) if name in (MODEL, ADAPTER) else f"{name}.new"
            return self.write(other, step, fill)
        folder = self._output_dir / name
        with atomic.new_folder(folder) as partial:
            fill(partial)
            if folder.exists() and _files(folder) != written.get(name, {}).get("files"):
                kept = folder.rename(
                    folder.with_name(f"{folder.name}.kept-{time.time_ns() // 10**6}")
                )
                log.warning(f"{folder} may hold work of yours, and is now {kept.name}")
        with writing(self._ledger):
            entry = {"step": step, "files": _files(folder)}
        atomic.replace_file(self._ledger, json.dumps(written | {name: entry}))
        return folder

    def _holds_model(self, name: str) -> bool:
        folder = (self._output_dir / name).resolve()
        return any(start.is_relative_to(folder) for start in self._starts)

    def _written(self) -> dict[str, Any]:
        return read_settings(self._ledger) if self._ledger.exists() else {}


def _files(folder: Path) -> dict[str, list[int]]:
    stats = {path: path.lstat() for path in folder.rglob("*") if not path.is_dir()}
    return {str(p.relative_to(folder)): [s.st_size, s.st_mtime_ns] for p, s in stats.items()}
