"""A KV cache that is written in place. Transformers' own copies itself whole for each new token."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer


def kv_cache(layers: int, capacity: int) -> Cache:
    """With room for `capacity` tokens a row. Attention reads only those written so far."""
    return Cache(layers=[_Layer(capacity) for _ in range(layers)])


class _Layer(DynamicLayer):
    """`keys` and `values`, each [rows, heads, tokens, d], are views of the start of its room."""

    keys: Tensor
    values: Tensor

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        if start == 0:
            self.lazy_initialization(keys, values)
            rows, heads, _tokens, size = keys.shape
            self._room = keys.new_empty(2, rows, heads, self._capacity, size)
        stop = start + keys.shape[2]
        self.keys, self.values = self._room[..., :stop, :]
        self.keys[:, :, start:], self.values[:, :, start:] = keys, values
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        keys, values = self.keys[indices], self.values[indices]
        self.is_initialized = False
        self.update(keys, values)
