"""A Hugging Face folder's weights, found as Transformers finds them."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from megatron_rl.checkpoint.tensors import StoredTensors
from megatron_rl.model.storage import InStack, Storage
from megatron_rl.model.weights import HF_EMBEDDING, HF_HEAD, Block, Named, Weight
from megatron_rl.runtime.errors import UserError, read_settings

log = logging.getLogger(__name__)

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
ROWS_COMPARED_AT_ONCE = 4096


class Safetensors:
    """Reads the blocks of our table from a folder, under whichever names that has."""

    def __init__(self, folder: Path, storage: Storage) -> None:
        self._folder, self._storage = folder, storage
        self._config = read_settings(folder / "config.json")
        block = (self._config.get("quantization_config") or {}).get("weight_block_size")
        self._tensors = StoredTensors(self._files(), block)
        self._shapes = self._tensors.shapes

    def has_own_head(self) -> bool:
        """Whether an output layer is stored that differs from the embedding."""
        embedding, head = map(self._stored_name, (HF_EMBEDDING, HF_HEAD))
        if embedding is None or head is None:
            return False
        if (shape := self._shapes[embedding]) != self._shapes[head]:
            return True
        for first in range(0, shape[0], ROWS_COMPARED_AT_ONCE):
            rows = slice(first, min(first + ROWS_COMPARED_AT_ONCE, shape[0]))
            one, other = (self._tensors.read(name, rows).float() for name in (embedding, head))
            if not one.equal(other):
                return True
        return False

    def has_single_experts(self) -> bool:
        """In the language model, and not in stacks."""
        is_untrained = re.compile(self._storage.untrained).match
        return any(".experts.0." in name and not is_untrained(name) for name in self._shapes)

    def check(self, table: Iterable[Weight]) -> None:
        """Refuse what is missing or misshapen, and name what is left over."""
        used = {self._find(name, weight)[0] for weight in table for name in weight.parts}
        used |= {*self._untrained_names(), *self._storage.spellings(HF_HEAD)}
        unused = sorted(self._shapes.keys() - used)
        if unused := [name for name in unused if not name.endswith("rotary_emb.inv_freq")]:
            log.warning(
                f"{self._folder} holds {len(unused)} tensors that its config has no place for, "
                f"which are left out as in Transformers: {', '.join(unused[:3])}"
                + ", ..."
                * (len(unused) > 3)
            )

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return self._tensors.dtype_of(self._find(next(iter(weight.parts)), weight)[0])

    def read(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            for name, region, view in block.pieces():
                stored, place = self._find(name, block.weight)
                if place is None:
                    view.copy_(self._tensors.read(stored, *region))
                else:
                    expert = self._tensors.read(stored, place.expert)
                    view.copy_(self._storage.view(expert, place.part, place.parts)[region])

    def untrained(self) -> Named:
        """A vision tower and multi-token heads, under the names that they have here."""
        return ((name, self._tensors.whole(name)) for name in self._untrained_names())

    def _untrained_names(self) -> list[str]:
        return sorted(filter(re.compile(self._storage.untrained).match, self._shapes))

    def _files(self) -> list[Path]:
        folder, named = self._folder, self._config.get("transformers_weights")
        found = [
            name
            for name in ([named] if named else [SINGLE_FILE, INDEX])
            if (folder / name).exists()
        ]
        if not found:
            raise UserError(
                f"{folder} has no {named or f'{SINGLE_FILE} or {INDEX}'}. Pickled weights are not "
                "read: load the model with Transformers and call `save_pretrained`"
            )
        if len(found) > 1 and any(folder.glob("model-*-of-*.safetensors")):
            log.warning(f"{folder} holds two models: as in Transformers, {SINGLE_FILE} is read")
        if not found[0].endswith(".index.json"):
            return [folder / found[0]]
        shards = read_settings(folder / found[0]).get("weight_map", {}).values()
        return [folder / name for name in sorted(set(shards))]

    def _stored_name(self, name: str) -> str | None:
        return next((each for each in self._storage.spellings(name) if each in self._shapes), None)

    def _find(self, name: str, weight: Weight) -> tuple[str, InStack | None]:
        expected, found = [weight.parts[name], *weight.columns], self._stored_name(name)
        if found is None and name == HF_EMBEDDING and self._config.get("tie_word_embeddings"):
            found = self._stored_name(HF_HEAD)
        place = None if found else self._storage.in_stack(name)
        if place:
            found = self._stored_name(place.name)
            expected = [weight.stack[-1], *self._storage.shape_in_stack(expected, place.parts)]
        if found is None:
            similar = [each for each in self._shapes if each.endswith(name.removeprefix("model."))]
            raise UserError(
                f"{self._folder} has no tensor {name}, which its config implies"
                + "".join(f"; it has {each}" for each in similar[:1])
            )
        self._tensors.dtype_of(found)  # refuses one that we cannot read
        if self._shapes[found] != expected:
            raise UserError(
                f"{self._folder}: {found} has the shape {self._shapes[found]}, "
                f"and the config implies {expected}"
            )
        return found, place
