"""Writing a checkpoint: a file from each rank, and then all that makes those one model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from megatron_rl.checkpoint import torch_dist
from megatron_rl.checkpoint.hf import SHARD_BYTES, describe_weights, in_shards, save_tensors
from megatron_rl.checkpoint.manifest import HF_ASSETS, Manifest, checksums
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.checkpoint.source import UNTRAINED, ModelSource
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.weights import OUTPUT_LAYER, Block


@dataclass(frozen=True)
class RankFile:
    """What one rank contributed to a checkpoint."""

    entries: list[torch_dist.Entry]
    checksums: dict[str, int]

    @classmethod
    def write(cls, folder: Path, rank: int, blocks: Iterable[Block]) -> Self:
        entries = torch_dist.write_blocks(folder, rank, blocks)
        return cls(entries, checksums(folder, [folder / torch_dist.data_file(rank)]))


def complete_checkpoint(
    folder: Path,
    files: Sequence[RankFile],
    side_files: SideFiles,
    source: ModelSource,
    model: Architecture,
    progress: dict[str, object],
) -> None:
    """Add all that makes the ranks' files a `ModelSource`."""
    torch_dist.write_index(folder, (entry for file in files for entry in file.entries))
    side_files.write(folder / HF_ASSETS)
    untrained = () if "lora" in progress else source.untrained(model)
    for number, shard in enumerate(filter(None, in_shards(untrained, SHARD_BYTES))):
        (folder / UNTRAINED).mkdir(exist_ok=True)
        save_tensors(shard, folder / UNTRAINED / f"{number}.safetensors")
        shard.clear()
    has_head = any(entry.name.fqn == OUTPUT_LAYER for file in files for entry in file.entries)
    describe_weights(folder / HF_ASSETS, has_head)
    sums = checksums(folder, (path for path in folder.rglob("*") if path.suffix != ".distcp"))
    sums |= {name: crc for file in files for name, crc in file.checksums.items()}
    Manifest(sums, progress, model.storage.is_unstacked).write(folder)
