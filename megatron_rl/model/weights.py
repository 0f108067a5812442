"""A weight under Megatron-LM's name and Hugging Face's, and pieces of it."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

EMBEDDING, OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"
HF_EMBEDDING, HF_HEAD = "model.embed_tokens.weight", "lm_head.weight"
HF_VALUE_HEAD = "score"

Named = Iterator[tuple[str, Tensor]]
"""A stream of tensors, so that a model is never whole in one place."""


class Run(NamedTuple):
    """Rows that are adjacent both in a Hugging Face tensor and in Megatron's."""

    hf_name: str
    hf_row: int
    rows: int


@dataclass(frozen=True, eq=False)
class Weight:
    """One whole matrix or vector of the model."""

    key: str
    """Megatron-LM's checkpoint key, under which experts, and layers that are alike, are stacked."""
    runs: tuple[Run, ...]
    """Its rows, in Megatron's order."""
    columns: tuple[int, ...] = ()
    index: tuple[int, ...] = ()
    """Its place in that stack."""
    stack: tuple[int, ...] = ()
    is_expert: bool = False
    is_fixed: bool = False
    """Never trained, and always in float32."""

    @classmethod
    def of(cls, key: str, parts: Mapping[str, int], *columns: int) -> Self:
        """Hugging Face's tensors one below another, by their numbers of rows."""
        return cls(key, tuple(Run(name, 0, rows) for name, rows in parts.items()), columns)

    @functools.cached_property
    def parts(self) -> dict[str, int]:
        """The Hugging Face tensors that it joins, with their numbers of rows."""
        parts: dict[str, int] = {}
        for run in self.runs:
            parts[run.hf_name] = parts.get(run.hf_name, 0) + run.rows
        return parts

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.parts.values()), *self.columns

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_value_head(self) -> bool:
        return next(iter(self.parts)).startswith(f"{HF_VALUE_HEAD}.")

    def dtype_in(self, model_dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.is_fixed else model_dtype

    def in_turns(self, turns: int) -> Self:
        """Each run gives an equal piece in each turn, as Q, K and V do for each KV head."""
        runs = (
            Run(name, first + turn * rows // turns, rows // turns)
            for turn in range(turns)
            for name, first, rows in self.runs
        )
        return replace(self, runs=tuple(runs))

    def within(self, key: str, hf_name: str, index: tuple[int, int] | None = None) -> Self:
        """As a part of a layer or of an expert. `index` is its place in a stack, and the size."""
        return replace(
            self,
            key=f"{key}.{self.key}",
            runs=tuple(Run(f"{hf_name}.{name}", first, rows) for name, first, rows in self.runs),
            index=(index[0], *self.index) if index else self.index,
            stack=(index[1], *self.stack) if index else self.stack,
        )

    def runs_in(self, rows: slice) -> Iterator[tuple[str, slice, slice]]:
        """What these rows hold: a tensor's name, its rows, and their place among these."""
        row = 0
        for run in self.runs:
            first, stop = max(row, rows.start), min(row + run.rows, rows.stop)
            if first < stop:
                shift = run.hf_row - row
                place = slice(first - rows.start, stop - rows.start)
                yield run.hf_name, slice(first + shift, stop + shift), place
            row += run.rows

    def split(self, whole: Tensor) -> Named:
        """The Hugging Face tensors."""
        pieces = dict(zip(self.runs, whole.split([run.rows for run in self.runs]), strict=True))
        for name in self.parts:
            own = [pieces[run] for run in sorted(self.runs) if run.hf_name == name]
            yield name, own[0] if len(own) == 1 else torch.cat(own)


def linear(key: str, parts: Mapping[str, int], inputs: int, bias: bool = False) -> list[Weight]:
    """The matrix of a linear layer that joins these of Hugging Face's, and perhaps its bias."""
    matrix = Weight.of(f"{key}.weight", {f"{name}.weight": n for name, n in parts.items()}, inputs)
    vector = Weight.of(f"{key}.bias", {f"{name}.bias": n for name, n in parts.items()})
    return [matrix, vector] if bias else [matrix]


@dataclass(frozen=True, eq=False)
class Block:
    """A rectangle of a weight, or of a tensor shaped like it."""

    weight: Weight
    start: tuple[int, ...]
    data: Tensor
    prefix: str = ""
    """Goes before the weight's key in a checkpoint."""

    @classmethod
    def whole(cls, weight: Weight, dtype: torch.dtype, device: torch.device | str = "cpu") -> Self:
        start = (0,) * len(weight.shape)
        return cls(weight, start, torch.empty(weight.shape, dtype=dtype, device=device))

    @property
    def region(self) -> tuple[slice, ...]:
        return tuple(slice(s, s + n) for s, n in zip(self.start, self.data.shape, strict=True))

    def pieces(self) -> Iterable[tuple[str, tuple[slice, ...], Tensor]]:
        """Each Hugging Face tensor that it overlaps, the region there, and the view to fill."""
        rows, *columns = self.region
        for name, hf_rows, place in self.weight.runs_in(rows):
            yield name, (hf_rows, *columns), self.data[place]

    def cover(self, first: int, flat: Tensor) -> Iterator[Self]:
        """The rectangles that hold elements `first` onward of this block, with `flat` as data.

        The distributed optimizer cuts at any element, so its piece of a matrix is a part of a
        row, whole rows, and a part of a row.
        """
        width = math.prod(self.data.shape[1:])
        while len(flat):
            row, column = divmod(first, width)
            rows, columns = len(flat) // width, width
            if column or not rows:
                rows, columns = 1, min(width - column, len(flat))
            # A convolution's weight has a third dimension, of size 1, between the two.
            start, shape = list(self.start), [1] * len(self.start)
            start[-1], shape[-1] = start[-1] + column, columns
            start[0], shape[0] = start[0] + row, rows
            size = rows * columns
            yield replace(self, start=tuple(start), data=flat[:size].view(shape))
            first, flat = first + size, flat[size:]
