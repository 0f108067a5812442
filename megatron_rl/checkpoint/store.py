"""A run's checkpoints: saved whole or not at all, pruned last, checked before use."""

import logging
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint import atomic
from megatron_rl.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest
from megatron_rl.checkpoint.rank_files import RankFile, complete_checkpoint
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.checkpoint.torch_dist import TorchDistCheckpoint
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.weights import EMBEDDING, OUTPUT_LAYER, Block
from megatron_rl.parallel.control import Control
from megatron_rl.runtime.errors import UserError, writing

log = logging.getLogger(__name__)


class CheckpointStore:
    """Every method is a collective. All ranks must see the same folder."""

    def __init__(self, folder: Path, keep: int, source: ModelSource, control: Control) -> None:
        self._folder, self._keep, self._source, self._control = folder, keep, source, control

    def save(
        self,
        step: int,
        blocks: Sequence[Block],
        model: Architecture,
        progress: dict[str, Any],
        side_files: SideFiles,
    ) -> None:
        control, folder = self._control, self._folder / f"step_{step}"

        def begin() -> Path:
            with writing(folder):
                for abandoned in self._folder.glob(".step_*.partial"):
                    shutil.rmtree(abandoned)
                return atomic.begin(folder)

        def write() -> RankFile:
            with writing(folder):
                return RankFile.write(partial, control.rank, blocks)

        def commit() -> None:
            with writing(folder):
                complete_checkpoint(partial, files, side_files, self._source, model, progress)
                atomic.commit(folder)
                for old in list(filter(self._may_prune, saved_steps(self._folder)))[: -self._keep]:
                    atomic.discard(old)

        partial = control.on_rank_zero(begin)
        try:
            # Rank 0 writes the one index, so it must know where each rank put its blocks.
            files = control.gather(control.on_all_ranks(write))
            control.on_rank_zero(commit)
        finally:
            if control.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)

    def newest(self) -> Path | None:
        """The newest whole checkpoint. Damaged ones after it are renamed, never deleted."""
        damaged: dict[Path, str] = {}
        for folder in reversed(self._control.on_rank_zero(lambda: saved_steps(self._folder))):
            if problem := self._damage(folder):
                damaged[folder] = problem
                continue
            self._control.on_rank_zero(lambda whole=folder: _set_aside(damaged, whole))  # type: ignore[misc]
            return folder
        if damaged:
            raise UserError(
                f"no checkpoint in {self._folder} is whole: {'; '.join(damaged.values())}. "
                "Restore one, or move the folder away to start again"
            )
        return None

    def load(self, folder: Path, blocks: Sequence[Block]) -> None:
        def read() -> None:
            checkpoint = TorchDistCheckpoint(folder)
            stored = (_tied_if_stored_so(block, checkpoint) for block in blocks)
            checkpoint.read(checkpoint.most_precise(block) for block in stored)

        self._control.on_all_ranks(read)

    def _may_prune(self, folder: Path) -> bool:
        """Only what we wrote, and not the model that a resume starts from."""
        is_ours = (folder / MANIFEST).exists() and not folder.is_symlink()
        return is_ours and folder.resolve() != self._source.folder.resolve()

    def _damage(self, folder: Path) -> str | None:
        control = self._control

        def check() -> str | None:
            try:
                Manifest.read(folder).verify(folder, control.rank, control.size)
            except DamagedCheckpoint as error:
                return str(error)
            return None

        # Each rank checks some of the files, and all must then choose the same checkpoint.
        return next(filter(None, control.all_gather(control.on_all_ranks(check))), None)


def _tied_if_stored_so(block: Block, checkpoint: TorchDistCheckpoint) -> Block:
    """Earlier releases tied an output layer wherever the config said so."""
    is_head = block.weight.key == OUTPUT_LAYER and not block.prefix.startswith("critic.")
    if is_head and not checkpoint.has(replace(block, prefix="")):
        return replace(block, weight=replace(block.weight, key=EMBEDDING))
    return block


def saved_steps(folder: Path) -> list[Path]:
    """The oldest first."""
    found = (path for path in folder.glob("*") if re.fullmatch(r"step_\d+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))


def _set_aside(damaged: dict[Path, str], whole: Path) -> None:
    for folder, problem in damaged.items():
        renamed = folder.rename(folder.with_name(f"{folder.name}.damaged-{int(time.time())}"))
        log.warning(f"{problem}; that checkpoint is now {renamed.name}, and {whole.name} is used")
