"""Conversion between Hugging Face and Megatron, in one CPU process, a weight at a time."""

import contextlib
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch

from megatron_rl.checkpoint import atomic, torch_dist
from megatron_rl.checkpoint.frozen import merged_checkpoint
from megatron_rl.checkpoint.hf import SHARD_BYTES, write_model
from megatron_rl.checkpoint.manifest import Manifest
from megatron_rl.checkpoint.rank_files import RankFile, complete_checkpoint
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.checkpoint.source import ModelSource, Weights, hf_tensors, whole_blocks
from megatron_rl.checkpoint.store import saved_steps
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.weights import Block, Weight
from megatron_rl.runtime.errors import UserError, import_extra, read_settings

log = logging.getLogger(__name__)

Kind = Literal["hf", "megatron", "megatron-lm", "zero"]


def convert(
    source: str,
    destination: Path,
    to: Literal["hf", "megatron"],
    hf_config: str | None = None,
    trust: bool = False,
    shard_bytes: int = SHARD_BYTES,
    dtype: torch.dtype | None = None,
) -> None:
    """Write a model, a checkpoint or a run's newest checkpoint as a new folder.

    Args:
        source: A folder, or a model on the hub.
        destination: The folder to write, which must be new or empty.
        to: The format to write.
        hf_config: The model that supplies the config and tokenizer, if `source` does not. For a
            LoRA run it is the frozen model, if that has moved.
        trust: Whether the pickles of a foreign checkpoint may be read.
        shard_bytes: The size of the safetensors files.
        dtype: That of the weights, if it is not to stay as it is. float32 takes the master weights.
    """
    destination = destination.resolve()
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UserError(f"{destination} already exists: choose a new or empty folder")
    folder = _newest_checkpoint(ModelSource.find(source).folder)
    kind = _kind(folder)
    if kind in ("megatron-lm", "zero") and not trust:
        raise UserError(
            f"{folder} is a {'DeepSpeed ZeRO' if kind == 'zero' else 'Megatron-LM'} checkpoint. It "
            "holds pickles, which can run any code when read: pass --trust if you trust its author"
        )
    if (kind, to) == ("megatron", "hf") and "lora" in Manifest.read(folder).progress:
        tensors = merged_checkpoint(folder, hf_config, dtype)
        side_files = SideFiles.of(ModelSource(folder).hf_assets)
        with atomic.new_folder(destination) as partial:
            write_model(partial, tensors, side_files, shard_bytes)
        return
    hf_assets = _hf_assets(folder, kind, hf_config)
    model = (
        ModelSource(folder).architecture()
        if kind in ("hf", "megatron") and hf_config is None
        else Architecture.read(hf_assets)
    )
    weights = _open(folder, kind, model)
    if dtype == torch.float32 and isinstance(weights, torch_dist.TorchDistCheckpoint):
        weights = masters = torch_dist.MasterWeights(weights)
        if not masters.has(model.weights[0]):
            log.warning(f"{folder} has no master weights that we can read: its own are widened")
    side_files = SideFiles.of(hf_assets)
    whole = ModelSource(folder if kind in ("hf", "megatron") else hf_assets)
    with atomic.new_folder(destination) as partial:
        if to == "hf":
            tensors = whole.as_published(hf_tensors(weights, model, dtype), model)
            write_model(partial, tensors, side_files, shard_bytes)
        else:
            written = RankFile.write(partial, 0, whole_blocks(weights, model, dtype))
            complete_checkpoint(partial, [written], side_files, whole, model, {})


def _newest_checkpoint(folder: Path) -> Path:
    """Of a run of ours, or of Megatron-LM's save folder, which names it in a file."""
    if steps := saved_steps(folder / "checkpoints"):
        return steps[-1]
    if (pointer := folder / "latest_checkpointed_iteration.txt").exists():
        name = pointer.read_text().strip()
        return folder / (f"iter_{int(name):07d}" if name.isdigit() else name)
    return folder


def _kind(folder: Path) -> Kind:
    if ModelSource(folder).is_megatron:
        return "megatron"
    if (folder / "metadata.json").exists() and (folder / "common.pt").exists():
        backend = read_settings(folder / "metadata.json").get("sharded_backend")
        if backend != "torch_dist":
            raise UserError(
                f"{folder} is in Megatron's `{backend}` format; only torch_dist is read"
            )
    if (folder / torch_dist.METADATA).exists():
        return "megatron-lm"
    if any(folder.glob("*.safetensors")):
        return "hf"
    if (folder / "latest").is_file() or any(folder.glob("*_optim_states.pt")):
        return "zero"
    raise UserError(f"{folder} holds no safetensors, torch_dist checkpoint or ZeRO checkpoint")


def _hf_assets(folder: Path, kind: Kind, hf_config: str | None) -> Path:
    if hf_config is not None:
        name = str(Path(hf_config).parent) if Path(hf_config).is_file() else hf_config
        return ModelSource.find(name, weights=False).hf_assets
    if kind == "megatron-lm" or (kind == "zero" and not (folder / "config.json").exists()):
        raise UserError(f"{folder} has no Hugging Face config: name its model with --hf-config")
    return ModelSource(folder).hf_assets


def _open(folder: Path, kind: Kind, model: Architecture) -> Weights:
    if kind == "zero":
        return _Zero(folder, model)
    if kind == "megatron-lm":
        return torch_dist.TorchDistCheckpoint(folder, trusted=True)
    return ModelSource(folder).weights(model)


class _Zero:
    """The float32 master weights of a ZeRO checkpoint, through DeepSpeed's own reader."""

    def __init__(self, folder: Path, model: Architecture) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            reader = import_extra("deepspeed.utils.zero_to_fp32", "deepspeed", "a ZeRO checkpoint")
            root, tag = (
                (folder, None) if (folder / "latest").is_file() else (folder.parent, folder.name)
            )
            state = reader.get_fp32_state_dict_from_zero_checkpoint(str(root), tag, lazy_mode=True)
        self._folder, self._tensors = folder, model.storage.views(state)

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return torch.float32

    def read(self, blocks: Iterable[Block]) -> None:
        """Only whole weights."""
        for block in blocks:
            parts = {name: self._part(name, block.weight) for name in block.weight.parts}
            for name, region, view in block.pieces():
                view.copy_(parts[name][region])

    def _part(self, name: str, weight: Weight) -> Any:
        expected = (weight.parts[name], *weight.columns)
        if name not in self._tensors or tuple(self._tensors[name].shape) != expected:
            raise UserError(
                f"{self._folder} has no {name} of shape {list(expected)}, as the config implies"
            )
        return self._tensors[name].contiguous().detach()
