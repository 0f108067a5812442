"""Writing a Hugging Face folder, shard by shard."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.checkpoint.hf_weights import INDEX, SINGLE_FILE
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.model.weights import HF_HEAD

SHARD_BYTES = 2 * 10**9


def write_model(
    folder: Path,
    tensors: Iterable[tuple[str, Tensor]],
    side_files: SideFiles,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write a model that `from_pretrained` loads, holding one shard at a time."""
    shards, size, dtype = [], 0, None
    for number, shard in enumerate(in_shards(tensors, shard_bytes)):
        save_tensors(shard, folder / f"{number}.safetensors")
        shards.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        dtype = dtype or next(iter(shard.values())).dtype  # the embedding's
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
    side_files.write(folder)
    has_head = any(name.endswith(HF_HEAD) for name in weight_map)
    describe_weights(folder, has_head, str(dtype).removeprefix("torch."))


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write one safetensors file. A full disk raises `OSError`, as it does for other files."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error


def in_shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Gather a stream on the host, `limit` bytes at a time. A larger tensor goes alone."""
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


def describe_weights(folder: Path, has_head: bool, dtype: str | None = None) -> None:
    """Make the copied config true of the weights beside it, and leave it alone if it is.

    Transformers loads in the config's dtype, which would round float32 weights away. Servers
    ignore an output layer that the config calls tied.
    """
    copied = json.loads((folder / "config.json").read_bytes())

    def true_of_them(fields: dict[str, Any], is_whole: bool) -> dict[str, Any]:
        stale = "transformers_weights", "quantization_config"
        fields = {key: value for key, value in fields.items() if key not in stale}
        if dtype is not None:
            keys = [key for key in ("dtype", "torch_dtype") if key in fields]
            fields |= dict.fromkeys(keys or ["dtype"] * is_whole, dtype)
        if has_head and fields.get("tie_word_embeddings"):
            fields["tie_word_embeddings"] = False
        if fields.get("text_config"):
            fields["text_config"] = true_of_them(fields["text_config"], False)
        return fields

    config = true_of_them(copied, True)
    if config != copied:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
