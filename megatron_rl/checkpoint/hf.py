"""Hugging Face folders, read by slices and written shard by shard."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.model.weights import Block, Weight
from megatron_rl.runtime.errors import UserError

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 2 * 10**9
OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".distcp")


class Safetensors:
    """A folder's weights. A file is mapped only while it is read, so memory stays small."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if (folder / SINGLE_FILE).exists():
            files = [SINGLE_FILE]
        elif (folder / INDEX).exists():
            files = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        else:
            raise UserError(
                f"{folder} has no {SINGLE_FILE} or {INDEX}. Pickled weights are not read: "
                "load the model with Transformers and call `save_pretrained`"
            )
        self._files: dict[str, Path] = {}
        for name in files:
            try:
                with safe_open(folder / name, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), folder / name)
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot read {folder / name}: {error}") from error

    def dtype_of(self, weight: Weight) -> torch.dtype:
        name = next(iter(weight.parts))
        with safe_open(self._file_of(name), "pt") as file:
            return file.get_slice(name)[:1].dtype

    def read(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            weight, (rows, *columns) = block.weight, block.region
            for run in weight.runs():
                first, stop = max(run.row, rows.start), min(run.row + run.rows, rows.stop)
                if first >= stop:
                    continue
                with safe_open(self._file_of(run.hf_name), "pt") as file:
                    stored = file.get_slice(run.hf_name)
                    expected = [weight.parts[run.hf_name], *weight.columns]
                    if stored.get_shape() != expected:
                        raise UserError(
                            f"{self._folder}: {run.hf_name} has the shape {stored.get_shape()}, "
                            f"and the config implies {expected}"
                        )
                    shift = run.hf_row - run.row
                    piece = stored[(slice(first + shift, stop + shift), *columns)]
                    block.data[first - rows.start : stop - rows.start] = piece

    def _file_of(self, name: str) -> Path:
        if name not in self._files:
            raise UserError(f"{self._folder} has no tensor {name}, which its config implies")
        return self._files[name]


def write_model(
    folder: Path,
    tensors: Iterable[tuple[str, Tensor]],
    hf_assets: Path,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write a model that `from_pretrained` loads, holding one shard at a time."""
    shards, size, dtypes = [], 0, set()
    for number, shard in enumerate(_shards(tensors, shard_bytes)):
        try:
            save_file(shard, folder / f"{number}.safetensors", metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        shards.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        dtypes |= {str(tensor.dtype).removeprefix("torch.") for tensor in shard.values()}
        shard.clear()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"{number}.safetensors").rename(
            folder / (file if len(shards) > 1 else SINGLE_FILE)
        )
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    copy_hf_assets(hf_assets, folder)
    if len(dtypes) == 1:
        _record_dtype(folder / "config.json", dtypes.pop())


def _shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        # safetensors refuses tensors that share memory, as the parts of one weight do.
        is_part = tensor.nbytes != tensor.untyped_storage().nbytes()
        shard[name] = tensor.to("cpu", copy=is_part).contiguous()
        size += tensor.nbytes
    yield shard


def _record_dtype(path: Path, dtype: str) -> None:
    """Transformers loads in the config's dtype, which would round float32 weights away."""
    config = json.loads(path.read_bytes())
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    if any(config.get(key) != dtype for key in keys):
        path.write_text(json.dumps(config | dict.fromkeys(keys, dtype), indent=2) + "\n")


def copy_hf_assets(source: Path, destination: Path) -> None:
    """Everything but weights and hidden files: config, tokenizer, templates, licence."""
    # Listed first, since the destination may lie inside the source.
    for path in list(_hf_assets(source)):
        copy = destination / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def _hf_assets(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith(".") or _is_weights(path):
            continue
        if path.is_file():
            yield path
        # A sub-folder with weights in it is another model, a checkpoint or a run.
        elif not any(map(_is_weights, path.rglob("*"))):
            yield from _hf_assets(path)


def _is_weights(path: Path) -> bool:
    return Path(path.name.removesuffix(".index.json")).suffix in (".safetensors", *OTHER_WEIGHTS)
