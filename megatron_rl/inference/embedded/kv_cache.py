"""Keys and values by the token, so that sequences which start alike share them."""

import bisect

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.data.sample import common_length
from megatron_rl.inference.embedded.states import States
from megatron_rl.model.architecture import Architecture


class KVCache:
    """A slot holds one token's keys and values, and is free when no sequence refers to it.

    Finished sequences are remembered until their room is needed, since a next turn extends one.
    """

    def __init__(
        self, model: Architecture, dtype: torch.dtype, device: torch.device, most_bytes: float
    ) -> None:
        attentions = model.attentions
        if len(attentions) < len(model.layers):
            most_bytes /= 2
        self.states = States(model, dtype, device, most_bytes)
        self.layers: dict[int, list[Tensor]] = {
            number: [
                torch.empty(0, each.kv_heads, width, dtype=dtype, device=device)
                for width in (each.head_dim, each.value_dim)
            ]
            for number, each in attentions.items()
        }
        """Keys and values, each [slots, heads, d]. They grow as they are needed."""
        shape = model.route_shape
        sizes = 0, shape.layers, shape.choices
        self.routes = torch.from_numpy(np.empty(sizes, shape.dtype)).to(device)
        """[slots, MoE layers, choices]: a shared prefix keeps the experts that it had."""
        numbers = sum(a.kv_heads * (a.head_dim + a.value_dim) for a in attentions.values())
        self._most_slots = int(most_bytes / dtype.itemsize / numbers)
        self._references = np.zeros(0, np.int32)
        self._free: list[int] = []
        self._remembered: dict[bytes, np.ndarray] = {}
        """Slots by their tokens, the least recently used first."""
        self._sorted: list[bytes] = []

    def reserve(self, prompt: np.ndarray, length: int, must: bool) -> tuple[np.ndarray, int] | None:
        """Slots for `length` tokens, and how many of them already belong to the prompt's start.

        None if there is no room. With `must`, the cache outgrows its limit instead.
        """
        # The last token is always computed, since its logits start the response.
        shared = self.states.resumable(self._longest_prefix(prompt[:-1]))
        self._references[shared] += 1
        needed = length - len(shared)
        slots = len(self._references)
        if len(self._free) < needed:
            self._grow(min(max(2 * slots, slots + needed), self._most_slots))
        while not self._has_room(needed) and self._remembered:
            self._forget(next(iter(self._remembered)))
        if not self._has_room(needed):
            if not must:
                self.release(shared)
                return None
            self._grow(len(self._references) + needed - len(self._free))
        own = np.array([self._free.pop() for _ in range(needed)], np.int64)
        self._references[own] = 1
        return np.concatenate([shared, own]), len(shared)

    def remember(self, tokens: np.ndarray, slots: np.ndarray) -> None:
        """Offer these to later sequences. They must be written no later than those are read."""
        if (key := _key(tokens)) not in self._remembered:
            self._remembered[key] = slots[: len(tokens)]
            self._references[slots[: len(tokens)]] += 1
            bisect.insort(self._sorted, key)

    def release(self, slots: np.ndarray) -> None:
        self._references[slots] -= 1
        freed = slots[self._references[slots] == 0].tolist()
        self._free += freed
        self.states.release(freed)

    def _has_room(self, slots: int) -> bool:
        return len(self._free) >= slots and self.states.has_room()

    def _longest_prefix(self, tokens: np.ndarray) -> np.ndarray:
        """In sorted order, the best match is a neighbour."""
        place = bisect.bisect(self._sorted, _key(tokens))
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        if not neighbours:
            return np.zeros(0, np.int64)
        length, key = max(
            (common_length(tokens, np.frombuffer(key, np.int32)), key) for key in neighbours
        )
        self._remembered[key] = self._remembered.pop(key)
        return self._remembered[key][:length]

    def _forget(self, key: bytes) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, key)]
        self.release(self._remembered.pop(key))

    def _grow(self, slots: int) -> None:
        if (before := len(self._references)) >= slots:
            return
        for pair in self.layers.values():  # one at a time, to keep the peak low
            for number, old in enumerate(pair):
                pair[number] = old.new_empty(slots, *old.shape[1:])
                pair[number][:before] = old
        self.routes = F.pad(self.routes, (0, 0, 0, 0, 0, slots - before))
        self._references = np.pad(self._references, (0, slots - before))
        self._free += reversed(range(before, slots))


def _key(tokens: np.ndarray) -> bytes:
    return tokens.astype(np.int32).tobytes()
