"""Attention for a Transformers model whose one row holds pieces of many sequences."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from megatron_rl.inference.embedded.blocks import TRUNK, Block, Piece, blocks_of
from megatron_rl.inference.embedded.kv_cache import KVCache
from megatron_rl.model.architecture import Architecture

IMPLEMENTATION = "megatron_rl_cached"


class _Bucket(NamedTuple):
    """Blocks of about one size, which attend in one call."""

    places: Tensor
    """[blocks, queries]: where each query lies in the row."""
    slots: Tensor
    """[blocks, keys]."""
    masks: dict[int | None, Tensor]
    """[blocks, 1, query heads of a KV head x queries, keys], additive, by the window's size."""


class Pass:
    """Where one forward pass's tokens lie in the row and in the cache."""

    def __init__(
        self, pieces: Sequence[Piece], cache: KVCache, model: Architecture, dtype: torch.dtype
    ) -> None:
        self._dtype = dtype
        self._cache, self._shapes, self._device = cache, model.attentions, cache.routes.device
        self.written = self._tensor(np.concatenate([slots[-count:] for slots, count in pieces]))
        alike: dict[tuple[int, int], list[Block]] = defaultdict(list)
        for block in blocks_of(pieces):
            alike[(len(block.places) - 1).bit_length(), len(block.slots).bit_length()].append(block)
        self._buckets = list(map(self._bucket, alike.values()))

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        """Each is [tokens, heads, d], and `sinks` is [heads]."""
        keys, values = self._cache.layers[layer]
        # All are written first, so a piece can read a prefix that this same pass computes.
        keys.index_copy_(0, self.written, key)
        values.index_copy_(0, self.written, value)
        output, kv_heads = query.new_empty(*query.shape[:2], value.shape[2]), key.shape[1]
        for places, slots, masks in self._buckets:
            # The heads that share a KV head become further queries, so no key is repeated:
            # [blocks, queries, heads, d] to [blocks, KV heads, sharers x queries, d].
            queries = _picked(query, places).unflatten(1, (kv_heads, -1)).flatten(2, 3)
            seen_keys, seen_values = _picked(keys, slots), _picked(values, slots)
            mask = masks[self._shapes[layer].window]
            if sinks is not None:  # one more key and value, of 0s, whose logit the mask gives
                seen_keys, seen_values = (F.pad(x, (0, 0, 0, 1)) for x in (seen_keys, seen_values))
                mask = _with_sinks(mask, sinks.view(kv_heads, -1), places.shape[1])
            attended = F.scaled_dot_product_attention(
                queries, seen_keys, seen_values, mask, scale=scale
            )
            by_head = attended.unflatten(2, (-1, places.shape[1])).flatten(1, 2)
            output[places] = by_head.transpose(1, 2)
        return output

    def _bucket(self, blocks: Sequence[Block]) -> _Bucket:
        places, depth, branch, slots, key_depth, key_branch = (
            self._tensor(_stacked(column)) for column in zip(*blocks, strict=True)
        )
        keys = self._tensor(np.array([len(block.slots) for block in blocks]))
        is_key = torch.arange(slots.shape[1], device=self._device) < keys[:, None]
        shapes = self._shapes.values()
        sharers = max(each.heads // each.kv_heads for each in shapes)
        depth, branch = (each.tile(sharers)[:, None, :, None] for each in (depth, branch))
        key_depth, key_branch, seen = (
            each[:, None, None] for each in (key_depth, key_branch, is_key)
        )
        seen = seen & (key_depth <= depth) & ((key_branch == TRUNK) | (key_branch == branch))
        masks = {}
        for window in {each.window for each in shapes}:
            allowed = seen if window is None else seen & (key_depth > depth - window)
            masks[window] = torch.where(allowed, 0.0, -torch.inf).to(self._dtype)
        return _Bucket(places, slots, masks)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _picked(heads: Tensor, rows: Tensor) -> Tensor:
    """[tokens, heads, d] at [blocks, n], as [blocks, heads, n, d]."""
    return heads.index_select(0, rows.view(-1)).view(*rows.shape, *heads.shape[1:]).transpose(1, 2)


def _stacked(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Padding repeats a row's last: an unwritten slot may hold a NaN, which no mask hides."""
    stacked = np.empty((len(rows), max(map(len, rows))), rows[0].dtype)
    for padded, row in zip(stacked, rows, strict=True):
        padded[: len(row)], padded[len(row) :] = row, row[-1]
    return stacked


def _with_sinks(mask: Tensor, sinks: Tensor, queries: int) -> Tensor:
    """One for each KV head. `sinks` is [KV heads, the heads that share one]."""
    mask = F.pad(mask, (0, 1)).repeat(1, len(sinks), 1, 1)
    mask[..., -1] = sinks.repeat_interleave(queries, dim=1)
    return mask


def _attention(
    module: Any, *inputs: Tensor, scaling: float, cached_pass: Pass, s_aux: Any = None, **_: Any
) -> tuple[Tensor, None]:
    """Transformers gives [1, heads, tokens, d], and takes [1, tokens, heads, d]."""
    query, key, value = (each[0].transpose(0, 1) for each in inputs[:3])
    return cached_pass.attend(module.layer_idx, query, key, value, scaling, s_aux)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
