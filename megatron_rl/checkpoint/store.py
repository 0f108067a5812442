"""A run's `checkpoints/` folder.

A checkpoint gets its name only once it is complete, and older ones are deleted only after that. Its
checksums are verified before it is loaded.
"""

import functools
import logging
import re
import shutil
import time
from collections.abc import Iterable, Sequence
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
    """Saves, finds and loads a run's checkpoints. All ranks must call its methods together.

    Args:
        folder: The folder of the checkpoints, which every rank must be able to see.
        keep: How many of the newest checkpoints to keep.
        source: The model that the run starts from. It is never deleted, even if it lies in there.
        control: The job's ranks. Only one thread may use it, and so this store, at a time.
    """

    def __init__(self, folder: Path, keep: int, source: ModelSource, control: Control) -> None:
        self._folder = folder
        self._keep = keep
        self._source = source
        self._control = control

    def save(
        self,
        step: int,
        blocks: Iterable[Block],
        model: Architecture,
        progress: dict[str, Any],
        side_files: SideFiles,
    ) -> None:
        """Write the checkpoint `step_N`, and then delete the oldest ones.

        Args:
            step: The number of completed steps.
            blocks: The tensors that this rank saves.
            model: The policy's architecture.
            progress: The run's state, which the manifest stores as JSON.
            side_files: The config and the tokenizer that make the checkpoint a usable model.
        """
        control = self._control
        folder = self._folder / f"step_{step}"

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
        """Return the newest undamaged checkpoint, or None if there is no checkpoint at all.

        Damaged ones that are newer are renamed, and never deleted.

        Raises:
            UserError: There are checkpoints, and all of them are damaged.
        """
        damaged: dict[Path, str] = {}
        for folder in reversed(self._control.on_rank_zero(lambda: saved_steps(self._folder))):
            if problem := self._damage(folder):
                damaged[folder] = problem
                continue
            self._control.on_rank_zero(functools.partial(_set_aside, damaged, folder))
            return folder
        if damaged:
            raise UserError(
                f"no checkpoint in {self._folder} is whole: {'; '.join(damaged.values())}. "
                "Restore one, or move the folder away to start again"
            )
        return None

    def check_whole(self, folder: Path) -> None:
        """Raise a `UserError` if another run's checkpoint is damaged. It is never renamed."""
        if problem := self._damage(folder):
            raise UserError(f"{problem}: set checkpoint.resume_from to another step's folder")

    def load(self, folder: Path, blocks: Sequence[Block]) -> None:
        """Fill this rank's tensors from a checkpoint, which may be of another layout."""

        def read() -> None:
            checkpoint = TorchDistCheckpoint(folder)
            stored = (_tied_if_stored_so(block, checkpoint) for block in blocks)
            checkpoint.read(checkpoint.most_precise(block) for block in stored)

        self._control.on_all_ranks(read)

    def _may_prune(self, folder: Path) -> bool:
        """Return whether we wrote this folder, and it is not the run's `model.path`."""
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
    """Read the output layer from the embedding, if the checkpoint stored the two as one."""
    is_head = block.weight.key == OUTPUT_LAYER and not block.prefix.startswith("critic.")
    if is_head and not checkpoint.has(replace(block, prefix="")):
        return replace(block, weight=replace(block.weight, key=EMBEDDING))
    return block


def saved_steps(folder: Path) -> list[Path]:
    """Return the checkpoints in a folder, from the oldest to the newest."""
    found = (path for path in folder.glob("*") if re.fullmatch(r"step_\d+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))


def _set_aside(damaged: dict[Path, str], undamaged: Path) -> None:
    for folder, problem in damaged.items():
        renamed = folder.rename(folder.with_name(f"{folder.name}.damaged-{int(time.time())}"))
        log.warning(
            f"{problem}; that checkpoint is now {renamed.name}, and {undamaged.name} is used"
        )
