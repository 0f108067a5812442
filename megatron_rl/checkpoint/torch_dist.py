"""Megatron's `torch_dist` format: torch's distributed checkpoint, under Megatron-LM's keys.

The files are made here, a block at a time. Megatron's own writer holds all of a rank's data at
once, in a forked process that it can wait on for ever, and its reader unpickles anything.
"""

import io
import json
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Size, Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from megatron_rl.model.weights import EMBEDDING, OUTPUT_LAYER, Block, Weight
from megatron_rl.runtime.errors import UserError

METADATA = ".metadata"
MASTER_PREFIX = "optimizer.state.param."


class Entry(NamedTuple):
    """One thing written, for the index."""

    name: MetadataIndex
    storage: _StorageInfo
    description: TensorStorageMetadata | BytesStorageMetadata


def write_blocks(folder: Path, rank: int, blocks: Iterable[Block]) -> list[Entry]:
    """Write one rank's file. No collective is involved."""
    with (folder / data_file(rank)).open("wb") as file:
        entries = [entry for block in blocks for entry in _write_block(file, block)]
        file.flush()
        os.fsync(file.fileno())
    return entries


def data_file(rank: int) -> str:
    """The name that torch's own writer would give this rank's file."""
    return f"__{rank}_0.distcp"


def _write_block(file: BinaryIO, block: Block) -> Iterator[Entry]:
    weight = block.weight
    data = block.data[(None,) * len(weight.index)]
    # torch.save writes a view's whole storage.
    data = data.to("cpu", copy=data.nbytes != data.untyped_storage().nbytes())
    chunk = ChunkStorageMetadata(Size(weight.index + block.start), data.shape)
    description = TensorStorageMetadata(
        TensorProperties(data.dtype), Size(weight.stack + weight.shape), [chunk]
    )
    yield Entry(
        MetadataIndex(block.prefix + weight.key, chunk.offsets), _append(file, data), description
    )
    module, _, kind = weight.key.rpartition(".")
    if kind == "weight" and ".linear_" in module and not block.prefix and not any(block.start):
        # A stock linear layer expects an `_extra_state` object, which only FP8 fills.
        place = weight.index or [0], weight.stack or [1]
        index, stack = (".".join(map(str, numbers)) for numbers in place)
        key = f"{module}._extra_state/shard_{index}_{stack}"
        yield Entry(MetadataIndex(key), _append(file, [None]), BytesStorageMetadata())


def _append(file: BinaryIO, value: Any) -> _StorageInfo:
    # Through a buffer, since torch.save turns a full disk into an error about zip offsets.
    buffer, start = io.BytesIO(), file.tell()
    torch.save(value, buffer)
    return _StorageInfo(Path(file.name).name, start, file.write(buffer.getbuffer()))


def write_index(folder: Path, entries: Iterable[Entry]) -> None:
    """The small files that make every rank's data one checkpoint."""
    descriptions: dict[str, Any] = {}
    storage = {}
    for index, place, description in entries:
        assert index not in storage, f"{index} was written twice"
        storage[index] = place
        known = descriptions.setdefault(index.fqn, description)
        if known is not description and isinstance(description, TensorStorageMetadata):
            known.chunks += description.chunks
    for key, known in descriptions.items():
        if isinstance(known, TensorStorageMetadata):
            assert sum(chunk.sizes.numel() for chunk in known.chunks) == known.size.numel(), key
    (folder / METADATA).write_bytes(pickle.dumps(Metadata(descriptions, storage_data=storage)))
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    versions = {f"{name}_version": 1 for name in backends}
    (folder / "metadata.json").write_text(json.dumps(backends | versions))
    torch.save({}, common := io.BytesIO())
    (folder / "common.pt").write_bytes(common.getvalue())


class TorchDistCheckpoint:
    """Reads any rectangle of a checkpoint, whatever layout wrote it."""

    def __init__(self, folder: Path, trusted: bool = False) -> None:
        self._folder = folder
        try:
            with (folder / METADATA).open("rb") as file:
                index = (pickle.Unpickler if trusted else _IndexUnpickler)(file).load()
        except (OSError, EOFError, ImportError, pickle.UnpicklingError) as error:
            raise UserError(f"cannot read {folder / METADATA}: {error}") from error
        self._descriptions, self._storage = index.state_dict_metadata, index.storage_data
        self._chunks: dict[tuple[str, tuple[int, ...]], list[ChunkStorageMetadata]] = {}

    def has(self, block: Block) -> bool:
        return block.prefix + block.weight.key in self._descriptions

    def most_precise(self, block: Block) -> Block:
        """Point a float32 block at the master weights, if those are stored, and else at the model.

        Only a bfloat16 run stores master weights apart from the model's own.
        """
        plain = replace(block, prefix=block.prefix.removesuffix(MASTER_PREFIX))
        master = replace(block, prefix=plain.prefix + MASTER_PREFIX)
        return master if block.data.dtype == torch.float32 and self.has(master) else plain

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return self._descriptions[self._locate(weight, "")[0]].properties.dtype

    def read(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            key, index = self._locate(block.weight, block.prefix)
            wanted = (*(slice(i, i + 1) for i in index), *block.region)
            target, filled = block.data[(None,) * len(index)], 0
            for chunk in self._chunks_near(key, index):
                if overlap := _overlap(wanted, chunk):
                    within_target, within_chunk = overlap
                    target[within_target] = self._load(key, chunk)[within_chunk]
                    filled += target[within_target].numel()
            if filled != target.numel():
                raise UserError(f"{self._folder} lacks a part of {key}")

    def _locate(self, weight: Weight, prefix: str) -> tuple[str, tuple[int, ...]]:
        """The key, and the indices within it. Megatron-LM can also give each layer a key."""
        key, skip = prefix + weight.key, 0
        if key not in self._descriptions:
            key, skip = self._other_key(weight, prefix)
        expected, found = weight.stack[skip:] + weight.shape, tuple(self._descriptions[key].size)
        padded = weight.key in (EMBEDDING, OUTPUT_LAYER) and found[0] > expected[0]
        if found[padded:] != expected[padded:]:
            raise UserError(
                f"{self._folder}: {key} has the shape {list(found)}, "
                f"and the model's config implies {list(expected)}"
            )
        return key, weight.index[skip:]

    def _other_key(self, weight: Weight, prefix: str) -> tuple[str, int]:
        # Without Transformer Engine, Megatron names a MoE layer's norm as a dense layer's.
        for key in (
            weight.key,
            weight.key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
        ):
            per_layer = (
                key.replace("layers.", f"layers.{weight.index[0]}.") if weight.index else key
            )
            for candidate, skip in ((prefix + key, 0), (prefix + per_layer, 1)):
                if candidate in self._descriptions:
                    return candidate, skip
        raise UserError(
            f"{self._folder} has no {prefix}{weight.key}, which the model's config implies"
        )

    def _chunks_near(self, key: str, index: tuple[int, ...]) -> Sequence[ChunkStorageMetadata]:
        """One layer's or one expert's chunks, so that reading all of them is not quadratic."""
        if (key, index) not in self._chunks:
            for chunk in self._descriptions[key].chunks:
                self._chunks.setdefault((key, tuple(chunk.offsets[: len(index)])), []).append(chunk)
        return self._chunks.setdefault((key, index), [])

    def _load(self, key: str, chunk: ChunkStorageMetadata) -> Tensor:
        place = self._storage[MetadataIndex(key, chunk.offsets)]
        path = self._folder / place.relative_path
        try:
            with path.open("rb") as file:
                file.seek(place.offset)
                data = io.BytesIO(file.read(place.length))
            return torch.load(data, map_location="cpu", weights_only=True).reshape(chunk.sizes)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise UserError(f"cannot read {key} from {path}: {error}") from error


class MasterWeights:
    """Reads a checkpoint's float32 master weights in place of the model's rounded ones."""

    def __init__(self, checkpoint: TorchDistCheckpoint) -> None:
        self._checkpoint = checkpoint

    def has(self, weight: Weight) -> bool:
        """Whether this weight is stored in float32, as a master weight or in the model itself."""
        master = Block(weight, (), torch.empty(0), MASTER_PREFIX)
        return self._checkpoint.has(master) or self._checkpoint.dtype_of(weight) == torch.float32

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return torch.float32

    def read(self, blocks: Iterable[Block]) -> None:
        self._checkpoint.read(map(self._checkpoint.most_precise, blocks))


def _overlap(
    wanted: Sequence[slice], chunk: ChunkStorageMetadata
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """What the two have in common, counted from the start of each."""
    within_wanted, within_chunk = [], []
    for span, offset, size in zip(wanted, chunk.offsets, chunk.sizes, strict=True):
        start, stop = max(span.start, offset), min(span.stop, offset + size)
        if start >= stop:
            return None
        within_wanted.append(slice(start - span.start, stop - span.start))
        within_chunk.append(slice(start - offset, stop - offset))
    return tuple(within_wanted), tuple(within_chunk)


class _IndexUnpickler(pickle.Unpickler):
    """Builds only the plain records of which an index is made."""

    ALLOWED = frozenset(
        [
            *(
                f"torch.distributed.checkpoint.metadata.{name}"
                for name in (
                    "BytesStorageMetadata",
                    "ChunkStorageMetadata",
                    "Metadata",
                    "MetadataIndex",
                    "TensorProperties",
                    "TensorStorageMetadata",
                    "_MEM_FORMAT_ENCODING",
                )
            ),
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            "torch.serialization._get_layout",
            *(f"torch.{name}" for name in ("Size", "float16", "bfloat16", "float32", "float64")),
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it would run {module}.{name}, which no index needs")
        return super().find_class(module, name)
