"""Write a Hugging Face model folder, one safetensors shard at a time."""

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
    """Write a model folder that `from_pretrained` loads, with only one shard in memory at a time.

    Args:
        folder: The folder to write into, which must exist.
        tensors: The (name, tensor) pairs, under Hugging Face's names and with the embedding first.
        side_files: The config, the tokenizer and the other files that are not weights.
        shard_bytes: The largest size of a safetensors file, unless one tensor alone is larger.
    """
    shards = []
    size = 0
    dtype = None
    for number, shard in enumerate(in_shards(tensors, shard_bytes)):
        save_tensors(shard, folder / f"{number}.safetensors")
        shards.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        # The first tensor is the embedding, whose dtype is recorded as the model's.
        dtype = dtype or next(iter(shard.values())).dtype
        shard.clear()
    # The final file names contain the number of shards, which is known only now.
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
    update_model_config(folder, has_head, str(dtype).removeprefix("torch."))


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write one safetensors file. A full disk raises `OSError`, as it does for other files."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error


def in_shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Copy tensors to the CPU, and yield them by name in shards of at most `limit` bytes.

    A tensor that is larger than the limit gets a shard to itself.
    """
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard = {}
            size = 0
        # safetensors refuses tensors that share memory, as the parts of one weight do.
        is_part = tensor.nbytes != tensor.untyped_storage().nbytes()
        shard[name] = tensor.to("cpu", copy=is_part).contiguous()
        size += tensor.nbytes
    yield shard


def update_model_config(folder: Path, has_head: bool, dtype: str | None = None) -> None:
    """Update a folder's config.json to match its weights, and leave the file alone if it does.

    Transformers loads weights in the config's dtype, which could round float32 weights. Servers
    ignore an output layer that the config says is tied. Fields that describe the source's
    quantization or weight file are removed.

    Args:
        folder: The model folder.
        has_head: Whether the weights include a separate output layer.
        dtype: The name of the weights' dtype, such as `"bfloat16"`, or None to keep the config's.
    """
    copied = json.loads((folder / "config.json").read_bytes())

    def corrected(fields: dict[str, Any], is_top_level: bool) -> dict[str, Any]:
        stale = "transformers_weights", "quantization_config"
        fields = {key: value for key, value in fields.items() if key not in stale}
        if dtype is not None:
            keys = [key for key in ("dtype", "torch_dtype") if key in fields]
            if not keys and is_top_level:
                keys = ["dtype"]
            fields |= dict.fromkeys(keys, dtype)
        if has_head and fields.get("tie_word_embeddings"):
            fields["tie_word_embeddings"] = False
        if fields.get("text_config"):
            fields["text_config"] = corrected(fields["text_config"], is_top_level=False)
        return fields

    config = corrected(copied, is_top_level=True)
    if config != copied:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
