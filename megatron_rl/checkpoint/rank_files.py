"""Write a checkpoint: first one data file for each rank, and then the files that describe them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from megatron_rl.checkpoint import torch_dist
from megatron_rl.checkpoint.hf import SHARD_BYTES, in_shards, save_tensors, update_model_config
from megatron_rl.checkpoint.manifest import HF_ASSETS, Manifest, checksums
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.checkpoint.source import UNTRAINED, ModelSource
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.weights import OUTPUT_LAYER, Block


@dataclass(frozen=True)
class RankFile:
    """The index entries and the checksum of the data file that one rank wrote to a checkpoint."""

    entries: list[torch_dist.Entry]
    checksums: dict[str, int]

    @classmethod
    def write(cls, folder: Path, rank: int, blocks: Iterable[Block]) -> Self:
        """Write one rank's tensors to its data file in `folder`, and describe that file."""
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
    """Add the index, the config, the tokenizer and the manifest to the ranks' data files.

    Args:
        folder: The checkpoint, which already has every rank's data file.
        files: What each rank wrote.
        side_files: The model's config and tokenizer.
        source: The original model. Its tensors that we do not train, such as a vision tower, are
            copied, unless only an adapter is saved.
        model: The model's architecture.
        progress: The run's state, or nothing for a converted model.
    """
    torch_dist.write_index(folder, (entry for file in files for entry in file.entries))
    side_files.write(folder / HF_ASSETS)
    untrained = () if "lora" in progress else source.untrained(model)
    for number, shard in enumerate(filter(None, in_shards(untrained, SHARD_BYTES))):
        (folder / UNTRAINED).mkdir(exist_ok=True)
        save_tensors(shard, folder / UNTRAINED / f"{number}.safetensors")
        shard.clear()
    has_head = any(entry.name.fqn == OUTPUT_LAYER for file in files for entry in file.entries)
    update_model_config(folder / HF_ASSETS, has_head)
    sums = checksums(folder, (path for path in folder.rglob("*") if path.suffix != ".distcp"))
    sums |= {name: crc for file in files for name, crc in file.checksums.items()}
    Manifest(sums, progress, model.storage.is_unstacked).write(folder)
