"""The trainer's side of a weight sync: the choice of a transport, and those that use the disk.

`broadcast.py` is the other transport, and `updates.py` tells the servers when to pause, load and
resume.
"""

import shutil
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from megatron_rl.checkpoint import atomic
from megatron_rl.checkpoint.hf import complete_model
from megatron_rl.checkpoint.peft import write_adapter
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.config import Config
from megatron_rl.engine.publishing.publisher import Format
from megatron_rl.inference.sampler import WeightSource
from megatron_rl.inference.servers.broadcast import ByBroadcast
from megatron_rl.inference.servers.updates import Updates
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.runtime.activity import wait_for_result
from megatron_rl.runtime.background import Handle
from megatron_rl.runtime.errors import writing


class WeightSync(Protocol):
    """A way to get new weights from the trainer's ranks to the servers. Rank 0 drives it."""

    def send(self, version: int, source: WeightSource) -> None:
        """Send weights, so that all later requests use them and are labelled with `version`."""

    def finish(self) -> None:
        """Wait until the servers have taken what was sent."""


def weight_sync(
    config: Config,
    source: ModelSource,
    model: Architecture,
    lora: Lora | None,
    updates: Handle[Updates],
    nccl_library: str | None = None,
) -> WeightSync:
    """Create the kind of sync that `server.weight_sync` names.

    With `lora`, only that adapter is sent. `nccl_library` is the path of the NCCL library that
    the servers have loaded, if it is known.
    """
    format = Format(is_fp8=config.server.quantization == "fp8")
    if config.server.weight_sync == "collective":
        return ByBroadcast(config, format, updates, nccl_library)
    folder = config.output_dir.resolve() / "server_weights"
    if lora is not None:
        return AdapterThroughDisk(folder, updates, lora, model)
    return ThroughDisk(folder, updates, format, SideFiles.of(source.hf_assets, config))


class _SharedFolder:
    """A folder from which the servers load while training goes on."""

    def __init__(self, folder: Path, updates: Handle[Updates]) -> None:
        self._folder = folder
        self._updates = updates
        self._loading: Future[None] | None = None

    def finish(self) -> None:
        """Wait until the servers have loaded the last weights that were written."""
        if self._loading is not None:
            wait_for_result(self._loading)


class ThroughDisk(_SharedFolder):
    """Has all ranks write the model into a shared folder.

    The folder always holds a whole model, since a server that has slept or restarted needs all of
    it. But its frozen weights and its other files are written again only for a newcomer.
    """

    def __init__(
        self, folder: Path, updates: Handle[Updates], format: Format, side_files: SideFiles
    ) -> None:
        super().__init__(folder, updates)
        self._format = format
        self._side_files = side_files
        self._files: list[Path] = []

    def send(self, version: int, source: WeightSource) -> None:
        """Write the weights, and start the servers' loading without waiting for it."""
        is_intact = bool(self._files) and all(path.exists() for path in self._files)
        # A server may have been taken out because of a damaged file, so that one gets new files.
        if is_intact and not wait_for_result(self._updates.submit(Updates.has_newcomers)):
            self._replace_changed_files(source)
        else:
            self._write_all_files(source)
        self._loading = self._updates.submit(Updates.load_from_disk, version, str(self._folder))

    def _write_all_files(self, source: WeightSource) -> None:
        with atomic.new_folder(self._folder, is_durable=False) as partial:
            files = source.publisher.write_for_servers(partial, self._format, with_frozen=True)
            complete_model(partial, files, self._side_files)
            self.finish()  # The servers must have read the old files before they are replaced.
        self._files = list(self._folder.iterdir())

    def _replace_changed_files(self, source: WeightSource) -> None:
        with writing(self._folder):
            partial = atomic.begin(self._folder)
            try:
                files = source.publisher.write_for_servers(partial, self._format, with_frozen=False)
                self.finish()  # The servers must have read the old files before they are replaced.
                for file in files:
                    (partial / file.name).replace(self._folder / file.name)
            finally:
                shutil.rmtree(partial, ignore_errors=True)


class AdapterThroughDisk(_SharedFolder):
    """Has rank 0 write the LoRA adapter alone into a shared folder."""

    def __init__(
        self, folder: Path, updates: Handle[Updates], lora: Lora, model: Architecture
    ) -> None:
        super().__init__(folder, updates)
        self._lora = lora
        self._model = model

    def send(self, version: int, source: WeightSource) -> None:
        """Write the adapter, and start the servers' loading without waiting for it."""
        with atomic.new_folder(self._folder, is_durable=False) as partial:
            with source.adapter_weights() as factors:
                write_adapter(partial, factors, self._lora, self._model)
            self.finish()  # The servers must have read the old files before they are replaced.
        self._loading = self._updates.submit(Updates.load_adapter, version, str(self._folder))
