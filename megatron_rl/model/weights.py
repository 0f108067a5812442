"""Each weight under Megatron-LM's name and Hugging Face's, and pieces of it.

Loading, export, conversion, checkpoints and weight sync all read this one table.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from megatron_rl.model.architecture import Architecture

EMBEDDING, OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"
HF_EMBEDDING, HF_HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Run(NamedTuple):
    """Rows that are adjacent both in a Hugging Face tensor and in Megatron's."""

    hf_name: str
    hf_row: int
    row: int
    rows: int


@dataclass(frozen=True, eq=False)
class Weight:
    """One whole matrix or vector of the model."""

    key: str
    """Megatron-LM's checkpoint key, under which layers and experts are stacked."""
    parts: Mapping[str, int]
    """The Hugging Face tensors that it joins, with their numbers of rows."""
    columns: tuple[int, ...] = ()
    index: tuple[int, ...] = ()
    """Its layer and its expert."""
    stack: tuple[int, ...] = ()
    """How many of those there are."""
    interleave: int = 1
    """The parts take turns this many times: Q, K and V do once for each KV head."""

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.parts.values()), *self.columns

    def runs(self) -> Iterator[Run]:
        row = 0
        for turn in range(self.interleave):
            for name, rows in self.parts.items():
                count = rows // self.interleave
                yield Run(name, turn * count, row, count)
                row += count

    def split(self, whole: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The Hugging Face tensors."""
        turns = whole.unflatten(0, (self.interleave, -1))
        sizes = [rows // self.interleave for rows in self.parts.values()]
        for name, part in zip(self.parts, turns.split(sizes, dim=1), strict=True):
            yield name, part.flatten(0, 1)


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

    def cover(self, first: int, flat: Tensor) -> Iterator[Self]:
        """The rectangles that hold elements `first` onward of this block, with `flat` as data.

        The distributed optimizer cuts at any element, so its piece of a matrix is a part of a
        row, whole rows, and a part of a row.
        """
        width = math.prod(self.data.shape[1:])
        while len(flat):
            row, column = divmod(first, width)
            if column or len(flat) < width:
                shape = (1, min(width - column, len(flat)))
            else:
                shape = (len(flat) // width, width)
            start = tuple(s + step for s, step in zip(self.start, (row, column), strict=False))
            size = math.prod(shape)
            yield replace(self, start=start, data=flat[:size].view(shape[: len(start)]))
            first, flat = first + size, flat[size:]


def weight_table(model: Architecture) -> list[Weight]:
    hidden = (model.hidden,)
    table = [Weight(EMBEDDING, {HF_EMBEDDING: model.vocab}, hidden)]
    for layer in range(model.layers):
        table += [
            replace(
                weight,
                key=f"decoder.layers.{weight.key}",
                parts={f"model.layers.{layer}.{name}": n for name, n in weight.parts.items()},
                index=(layer, *weight.index),
                stack=(model.layers, *weight.stack),
            )
            for weight in (*_attention(model), *_mlp(model))
        ]
    table.append(Weight("decoder.final_layernorm.weight", {"model.norm.weight": model.hidden}))
    if model.value_head:
        table += _linear("output_layer", {"score": 1}, model.hidden, bias=True)
    elif not model.tied:
        table.append(Weight(OUTPUT_LAYER, {HF_HEAD: model.vocab}, hidden))
    return table


def parameter_count(model: Architecture) -> int:
    return sum(math.prod(weight.shape) for weight in weight_table(model))


def _attention(model: Architecture) -> Iterator[Weight]:
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    yield Weight(
        "self_attention.linear_qkv.layer_norm_weight", {"input_layernorm.weight": model.hidden}
    )
    for weight in _linear("self_attention.linear_qkv", qkv, model.hidden, model.qkv_bias):
        yield replace(weight, interleave=model.kv_heads)
    for name in "qk" if model.qk_norm else "":
        parts = {f"self_attn.{name}_norm.weight": model.head_dim}
        yield Weight(f"self_attention.{name}_layernorm.weight", parts)
    output = {"self_attn.o_proj": model.hidden}
    yield from _linear("self_attention.linear_proj", output, queries, model.attention_output_bias)


def _mlp(model: Architecture) -> Iterator[Weight]:
    name, norm = model.family.mlp_name, {"post_attention_layernorm.weight": model.hidden}
    if not model.experts:
        yield Weight("mlp.linear_fc1.layer_norm_weight", norm)
        yield from _gated_mlp("mlp", name, model)
        return
    yield Weight("pre_mlp_layernorm.weight", norm)
    yield Weight("mlp.router.weight", {f"{name}.gate.weight": model.experts}, (model.hidden,))
    for expert in range(model.experts):
        for weight in _gated_mlp("mlp.experts.experts", f"{name}.experts.{expert}", model):
            yield replace(weight, index=(expert,), stack=(model.experts,))


def _gated_mlp(key: str, hf_name: str, model: Architecture) -> Iterator[Weight]:
    gate, up, down = (f"{hf_name}.{part}" for part in model.family.gate_up_down)
    yield from _linear(
        f"{key}.linear_fc1", {gate: model.ffn, up: model.ffn}, model.hidden, model.mlp_bias
    )
    yield from _linear(f"{key}.linear_fc2", {down: model.hidden}, model.ffn, model.mlp_bias)


def _linear(key: str, parts: Mapping[str, int], inputs: int, bias: bool) -> Iterator[Weight]:
    yield Weight(f"{key}.weight", {f"{name}.weight": n for name, n in parts.items()}, (inputs,))
    if bias:
        yield Weight(f"{key}.bias", {f"{name}.bias": n for name, n in parts.items()})


def stored_views(state: Mapping[str, Tensor], model: Architecture) -> dict[str, Tensor]:
    """A live Transformers model's tensors under their names on disk, as views.

    In memory, Transformers stacks a layer's experts and joins gate and up.
    """
    views, (gate, up, down) = {}, model.family.gate_up_down
    for name, tensor in state.items():
        name = name.replace(".mlp.", f".{model.family.mlp_name}.")
        owner, _, last = name.rpartition(".")
        if not owner.endswith(".experts"):
            views[name] = tensor
            continue
        parts = (gate, up) if last == "gate_up_proj" else (down,)
        for expert, joined in enumerate(tensor.contiguous()):
            for part, view in zip(parts, joined.chunk(len(parts)), strict=True):
                views[f"{owner}.{expert}.{part}.weight"] = view
    return views
