"""A Hugging Face folder's weights, found as Transformers finds them, and read by slices."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from megatron_rl.model.weights import HF_EMBEDDING, HF_HEAD, Block, Weight
from megatron_rl.runtime.errors import UserError, read_settings

log = logging.getLogger(__name__)

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
ROWS_COMPARED_AT_ONCE = 4096

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
# Each of an expert's matrices: the tensor that stacks it, its place there, and of how many.
_FUSED = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0, 2)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1, 2)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0, 1)),
}


class _Stored(NamedTuple):
    file: Path
    shape: list[int]
    dtype: str


class _Place(NamedTuple):
    """Where one of our table's tensors lies."""

    name: str
    expert: tuple[int, ...] = ()
    first_row: int = 0


class Safetensors:
    """A file is mapped only while it is read, so memory stays small."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._config = folder, read_settings(folder / "config.json")
        self._stored: dict[str, _Stored] = {}
        for path in self._files():
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        tensor = file.get_slice(name)
                        self._stored[name] = _Stored(path, tensor.get_shape(), tensor.get_dtype())
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"cannot read {path}; is it missing or cut short? {error}"
                ) from error

    def has_own_head(self) -> bool:
        """Whether an output layer is stored that differs from the embedding."""
        embedding = self._stored_name(HF_EMBEDDING)
        if embedding is None or HF_HEAD not in self._stored:
            return False
        one, other = self._stored[embedding], self._stored[HF_HEAD]
        if one.shape != other.shape:
            return True
        for first in range(0, one.shape[0], ROWS_COMPARED_AT_ONCE):
            rows = (slice(first, min(first + ROWS_COMPARED_AT_ONCE, one.shape[0])),)
            if not self._slice(embedding, rows).float().equal(self._slice(HF_HEAD, rows).float()):
                return True
        return False

    def check(self, table: Iterable[Weight]) -> None:
        """Refuse what is missing or misshapen, and name what is left over."""
        used = {self._find(name, weight).name for weight in table for name in weight.parts}
        unused = sorted(self._stored.keys() - used - {HF_HEAD})
        if unused := [name for name in unused if not name.endswith("rotary_emb.inv_freq")]:
            log.warning(
                f"{self._folder} holds {len(unused)} tensors that its config has no place for, "
                f"which are left out as in Transformers: {', '.join(unused[:3])}"
                + ", ..."
                * (len(unused) > 3)
            )

    def dtype_of(self, weight: Weight) -> torch.dtype:
        return self._slice(self._find(next(iter(weight.parts)), weight).name, (slice(0),)).dtype

    def read(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            weight, (rows, *columns) = block.weight, block.region
            for run in weight.runs():
                first, stop = max(run.row, rows.start), min(run.row + run.rows, rows.stop)
                if first >= stop:
                    continue
                place = self._find(run.hf_name, weight)
                shift = place.first_row + run.hf_row - run.row
                region = (*place.expert, slice(first + shift, stop + shift), *columns)
                block.data[first - rows.start : stop - rows.start] = self._slice(place.name, region)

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
        """A model saved without its head has no `model.`. Transformers 5 renames Mixtral's MLP."""
        renamed = name.replace(".block_sparse_moe.", ".mlp.")
        names = (name, renamed, name.removeprefix("model."), renamed.removeprefix("model."))
        return next((each for each in names if each in self._stored), None)

    def _find(self, name: str, weight: Weight) -> _Place:
        expected, found = [weight.parts[name], *weight.columns], self._stored_name(name)
        if found is None and name == HF_EMBEDDING and self._config.get("tie_word_embeddings"):
            found = self._stored_name(HF_HEAD)
        place = _Place(found) if found else None
        if place is None and (expert := _EXPERT.fullmatch(name)):
            stacked, part, parts = _FUSED[expert[3]]
            if found := self._stored_name(f"{expert[1]}.{stacked}"):
                place = _Place(found, (int(expert[2]),), part * expected[0])
                expected = [weight.stack[-1], parts * expected[0], *weight.columns]
        if place is None:
            similar = [each for each in self._stored if each.endswith(name.removeprefix("model."))]
            raise UserError(
                f"{self._folder} has no tensor {name}, which its config implies"
                + "".join(f"; it has {each}" for each in similar[:1])
            )
        stored = self._stored[place.name]
        if stored.dtype not in ("BF16", "F16", "F32", "F64"):
            raise UserError(f"{self._folder}: {place.name} is quantised, as {stored.dtype}")
        if stored.shape != expected:
            raise UserError(
                f"{self._folder}: {place.name} has the shape {stored.shape}, "
                f"and the config implies {expected}"
            )
        return place

    def _slice(self, name: str, region: tuple[Any, ...]) -> torch.Tensor:
        with safe_open(self._stored[name].file, "pt") as file:
            return file.get_slice(name)[region]
