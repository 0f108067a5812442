"""What recurrent layers keep of a sequence, and how a pass goes on from it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from megatron_rl.model.architecture import Architecture
from megatron_rl.model.ops.convolution import convolve
from megatron_rl.model.ops.delta_rule import delta_rule
from megatron_rl.model.ops.segments import Sequences, sent

EMPTY = 0
"""The row of a sequence that has not begun."""


@runtime_checkable
class Recurrent(Protocol):
    """A `Mixer` that keeps a state of fixed size, where attention keeps each token's key."""

    @property
    def taps(self) -> int: ...

    def state_shapes(self) -> list[tuple[int, ...]]: ...

    def module_in(self, layer: Any) -> Any:
        """Its own within a layer of Transformers'."""

    def decode(self, module: Any, hidden: Tensor, going_on: "Continuation") -> Tensor: ...


class States:
    """A row holds every layer's state after some token. Each running sequence has one.

    Others can go on only from where a state was kept: before a prompt's last token, and at the end
    of a response. Those rows last for as long as that token's slot does.
    """

    def __init__(
        self, model: Architecture, dtype: torch.dtype, device: torch.device, most_bytes: float
    ) -> None:
        mixers = enumerate(layer.mixer for layer in model.layers)
        self.mixers = {number: mixer for number, mixer in mixers if isinstance(mixer, Recurrent)}
        self.layers = {
            number: [
                torch.zeros(1, *shape, dtype=own, device=device)
                for shape, own in zip(mixer.state_shapes(), (dtype, torch.float32), strict=True)
            ]
            for number, mixer in self.mixers.items()
        }
        self.taps = max((mixer.taps for mixer in self.mixers.values()), default=0)
        row_bytes = sum(part.nbytes for parts in self.layers.values() for part in parts)
        self._most_rows = most_bytes // row_bytes if row_bytes else math.inf
        self._rows = 1
        self._free: list[int] = []
        self.kept: dict[int, int] = {}
        """Rows by their token's slot."""
        self.awaited: set[int] = set()
        """Those of them that no pass has written yet."""

    def resumable(self, slots: np.ndarray) -> np.ndarray:
        """The longest start of these that a sequence can go on from."""
        if not self.mixers:
            return slots
        return slots[: np.flatnonzero(np.isin(slots, list(self.kept))).max(initial=-1) + 1]

    def has_room(self) -> bool:
        """For one more sequence, and the state of its prompt."""
        return self._rows - len(self._free) + 2 <= self._most_rows

    def new_row(self) -> int:
        if not self._free:
            rows = int(max(min(2 * self._rows, self._most_rows), self._rows + 1))
            for parts in self.layers.values():
                parts[:] = [torch.cat([p, p.new_empty(rows - len(p), *p.shape[1:])]) for p in parts]
            self._free, self._rows = list(range(self._rows, rows)), rows
        return self._free.pop()

    def release(self, slots: Sequence[int]) -> None:
        self._free += [self.kept.pop(slot) for slot in self.kept.keys() & slots]


class Track:
    """One sequence's way through the rows."""

    def __init__(self, states: States, slots: np.ndarray, cached: int, prompt_length: int) -> None:
        self._states, self._slots, self._own = states, slots, states.new_row()
        self._row = states.kept[slots[cached - 1]] if cached else EMPTY
        self._shared = prompt_length - 1
        if cached < self._shared:
            states.kept[slots[self._shared - 1]] = row = states.new_row()
            states.awaited.add(row)

    def limit(self, start: int) -> float:
        """How far the next piece may reach."""
        if self._row in self._states.awaited:
            return start
        return self._shared if start < self._shared else math.inf

    def advance(self, stop: int) -> tuple[int, int]:
        """The row that a piece starts from, and the one that it ends in."""
        source, self._row = self._row, self._own
        if stop == self._shared:
            self._row = self._states.kept[self._slots[stop - 1]]
        return source, self._row

    def finish(self, length: int) -> None:
        self._states.kept[self._slots[length - 1]] = self._own


class _Alike(NamedTuple):
    """Pieces that go through the delta rule together."""

    tokens: Tensor
    sequences: Sequences
    sources: Tensor
    targets: Tensor


class Moves:
    """Where one pass's pieces lie in its row of tokens, and among the states."""

    def __init__(
        self, sizes: np.ndarray, rows: np.ndarray, taps: int, device: torch.device
    ) -> None:
        """`rows` are [pieces, the source and the target]."""
        starts, total = sizes.cumsum() - sizes, sizes.sum()
        self.sources, self.targets = (sent(each, device) for each in rows.T)

        def before(piece: np.ndarray, offset: np.ndarray) -> Tensor:
            """[taps - 1, offsets]: among the tokens, and after those the pieces' last inputs."""
            back = offset - np.arange(taps - 1, 0, -1)[:, None]
            kept = total + (piece + 1) * (taps - 1) + back
            return sent(np.where(back >= 0, starts[piece] + back, kept), device)

        piece = np.repeat(np.arange(len(sizes)), sizes)
        self.ancestors = before(piece, np.arange(total) - starts[piece])
        self.last_inputs = before(np.arange(len(sizes)), sizes).t()

        # Single tokens go apart, or each would be padded to a whole chunk.
        self.groups, longest_first = [], np.argsort(-sizes, kind="stable")
        for own in filter(len, np.split(longest_first, [(sizes > 1).sum()])):
            tokens = np.concatenate([starts[each] + np.arange(sizes[each]) for each in own])
            ends = (sent(each, device) for each in rows[own].T)
            self.groups.append(_Alike(sent(tokens, device), Sequences(sizes[own], device), *ends))


class Continuation(NamedTuple):
    """One layer's part in a pass. Each of its two steps leaves its state in the target rows."""

    moves: Moves
    inputs: Tensor
    states: Tensor

    def convolve(self, tokens: Tensor, taps: Tensor) -> Tensor:
        before = self.inputs[self.moves.sources].flatten(0, 1)
        self.inputs[self.moves.targets] = torch.cat([tokens, before])[self.moves.last_inputs]
        return convolve(tokens, taps, self.moves.ancestors, before)

    def delta_rule(self, *inputs: Tensor) -> Tensor:
        output = inputs[2].new_empty(inputs[2].shape)
        for tokens, sequences, sources, targets in self.moves.groups:
            output[tokens], final_states = delta_rule(
                *(each[tokens] for each in inputs), sequences=sequences, states=self.states[sources]
            )
            assert final_states is not None
            self.states[targets] = final_states
        return output
