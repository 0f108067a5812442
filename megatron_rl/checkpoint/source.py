"""The model that `model.path` names: on the hub, in a folder, or converted."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import huggingface_hub
import huggingface_hub.errors
import torch

from megatron_rl.checkpoint import torch_dist
from megatron_rl.checkpoint.hf_weights import Safetensors
from megatron_rl.checkpoint.manifest import HF_ASSETS, MANIFEST, Manifest
from megatron_rl.checkpoint.side_files import OTHER_WEIGHTS
from megatron_rl.checkpoint.tensors import StoredTensors
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.weights import Block, Named, Weight
from megatron_rl.runtime.errors import UserError

log = logging.getLogger(__name__)

UNTRAINED = "untrained"


class Weights(Protocol):
    """Stored weights in any format, from which a rank reads just its own blocks."""

    def dtype_of(self, weight: Weight) -> torch.dtype: ...

    def read(self, blocks: Iterable[Block]) -> None:
        """Fill each block's data, reading no more than that."""


def whole_blocks(
    weights: Weights, model: Architecture, dtype: torch.dtype | None = None
) -> Iterator[Block]:
    """Yield one whole weight at a time: as a run in `dtype` holds it, or else as it is stored."""
    for weight in model.weights:
        block = Block.whole(weight, weight.dtype_in(dtype) if dtype else weights.dtype_of(weight))
        weights.read([block])
        yield block


def hf_tensors(weights: Weights, model: Architecture, dtype: torch.dtype | None = None) -> Named:
    """Yield the weights of `whole_blocks` under Hugging Face's names."""
    for block in whole_blocks(weights, model, dtype):
        yield from block.weight.split(block.data)


def commit_of(name: str) -> str | None:
    """That of a hub model's `config.json`. None for a folder, or if it has no such file."""
    if not Path(name).expanduser().is_dir():
        with _asking_the_hub(name), contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
    return None


@contextlib.contextmanager
def _asking_the_hub(name: str) -> Iterator[None]:
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) or name.startswith("."):
        raise UserError(f"there is no folder {name}")
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's errors have no common base
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"the model `{name}` is not a folder, and the hub did not give it: {reason}"
        ) from error


@dataclass(frozen=True)
class ModelSource:
    """A model's folder on this machine, in Hugging Face's format or as a checkpoint of ours."""

    folder: Path

    @classmethod
    def find(
        cls, name: str, download: bool = True, weights: bool = True, commit: str | None = None
    ) -> Self:
        """`commit` is what `commit_of` gave, for ranks that must all load the same."""
        if (path := Path(name).expanduser()).is_dir():
            return cls(path)
        skipped = [f"*{suffix}" for suffix in OTHER_WEIGHTS] + ["consolidated*", "onnx/*", "runs/*"]
        with _asking_the_hub(name):
            folder = huggingface_hub.snapshot_download(
                name,
                revision=commit or (commit_of(name) if download else None),
                ignore_patterns=skipped if weights else [*skipped, "*.safetensors"],
                local_files_only=not download,
            )
        return cls(Path(folder))

    @property
    def is_megatron(self) -> bool:
        return (self.folder / MANIFEST).exists()

    @property
    def hf_assets(self) -> Path:
        """The folder with the Hugging Face config and tokenizer."""
        if not self.is_megatron and (self.folder / torch_dist.METADATA).exists():
            raise UserError(
                f"{self.folder} is a Megatron checkpoint that megatron_rl did not write: "
                "pass it through `megatron-rl convert --to megatron` first"
            )
        return self.folder / HF_ASSETS if self.is_megatron else self.folder

    def architecture(self) -> Architecture:
        """As Transformers would load it, for which the weights have a say, if they are there."""
        folder = self.hf_assets
        if (folder / "adapter_config.json").exists():
            raise UserError(
                f"{folder} holds a PEFT adapter (adapter_config.json), and model.path must be "
                "the model beneath it: name the adapter in model.lora.path"
            )
        if (folder / "metrics.jsonl").exists() and not (folder / "config.json").exists():
            raise UserError(
                f"{folder} is a run's folder: name the model within it, {folder / 'hf'} "
                f"or one of {folder / 'checkpoints'}"
            )
        for adapter in folder.glob("*/adapter_config.json"):
            log.warning(f"the adapter in {adapter.parent} is not applied")
        model = Architecture.read(folder)
        if self.is_megatron:
            return model.unstacked() if Manifest.read(self.folder).unstacked_experts else model
        if not any(folder.glob("*.safetensors")):
            return model
        stored = Safetensors(folder, model.storage)
        if model.storage.stacks_experts and stored.has_single_experts():
            model = model.unstacked()
        if model.tied and stored.has_own_head():
            log.warning(
                f"{folder} has tie_word_embeddings: true, and an lm_head.weight that differs from "
                "the embedding: as in Transformers, the two are not tied"
            )
            model = model.untied()
        stored.check(model.weights)
        return model

    def weights(self, model: Architecture, rank: int = 0, ranks: int = 1) -> Weights:
        """The ranks share the work of checking the checksums."""
        if not self.is_megatron:
            return Safetensors(self.folder, model.storage)
        manifest = Manifest.read(self.folder)
        if "lora" in manifest.progress:
            raise UserError(
                f"{self.folder} holds only an adapter: `megatron-rl convert --to hf` merges it "
                "with its model"
            )
        manifest.verify(self.folder, rank, ranks)
        return torch_dist.TorchDistCheckpoint(self.folder)

    def untrained(self, model: Architecture) -> Named:
        """What only passes through, such as a vision tower."""
        if self.is_megatron:
            tensors = StoredTensors(sorted((self.folder / UNTRAINED).glob("*.safetensors")))
            yield from ((name, tensors.whole(name)) for name in tensors.shapes)
        elif any(self.folder.glob("*.safetensors")):
            yield from Safetensors(self.folder, model.storage).untrained()

    def as_published(self, tensors: Named, model: Architecture) -> Named:
        """The whole of this model, with these in place of its language model's."""
        yield from model.storage.published(tensors, model.route_shape.experts)
        yield from self.untrained(model)
