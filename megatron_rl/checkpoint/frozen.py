"""The model beneath an adapter, which a LoRA run's checkpoint names and does not hold."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_rl.checkpoint import torch_dist
from megatron_rl.checkpoint.manifest import Manifest
from megatron_rl.checkpoint.source import ModelSource, Weights, hf_tensors
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora import Lora, factor_weights, merged
from megatron_rl.model.weights import Block, Named
from megatron_rl.runtime.errors import UserError


def describe_frozen(
    source: ModelSource, weights: Weights, model: Architecture, lora: Lora
) -> dict[str, Any]:
    """The checksum is of the first and the last adapted matrix, which a merge would change."""
    table = lora.table(model)
    blocks = [Block.whole(each.base, torch.bfloat16) for each in table[:1] + table[-1:]]
    weights.read(blocks)
    checksum = zlib.crc32(
        b"".join(each.data.view(torch.uint8).numpy().tobytes() for each in blocks)
    )
    return {"folder": str(source.folder.resolve()), "checksum": checksum}


def refuse_other_frozen(checkpoint: Path, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Compare two results of `describe_frozen`: an adapter fits only the weights that it had."""
    if saved["checksum"] != now["checksum"]:
        raise UserError(
            f"{checkpoint} holds an adapter for the weights that were in {saved['folder']}, and "
            f"{now['folder']} now has others. A merged export would count the adapter twice"
        )


def merged_checkpoint(folder: Path, model_name: str | None) -> tuple[Named, Path]:
    """A whole model's tensors, and its config's folder. `model_name` finds one that has moved."""
    (manifest := Manifest.read(folder)).verify(folder)
    saved, lora = manifest.progress["frozen"], Lora(**manifest.progress["lora"])
    if model_name is None and not Path(saved["folder"]).is_dir():
        raise UserError(
            f"{folder} holds an adapter for {saved['folder']}, which is gone: name that model "
            "with --hf-config"
        )
    base = ModelSource.find(model_name or saved["folder"])
    model = base.architecture()
    weights, table = base.weights(model), lora.table(model)
    refuse_other_frozen(folder, saved, describe_frozen(base, weights, model, lora))

    checkpoint = torch_dist.TorchDistCheckpoint(folder)
    blocks = [Block.whole(weight, torch.float32) for weight in factor_weights(table)]
    checkpoint.read(blocks)
    factors = {name: part for block in blocks for name, part in block.weight.split(block.data)}
    # In the run's dtype, since a coarser one on disk would round the adapter away.
    dtype, stored = checkpoint.dtype_of(blocks[0].weight), hf_tensors(weights, model)
    widened = ((name, each.to(torch.promote_types(each.dtype, dtype))) for name, each in stored)
    return base.as_published(merged(widened, table, factors), model), base.hf_assets
