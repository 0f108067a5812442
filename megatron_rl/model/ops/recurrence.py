"""What the recurrent layers share: running along a prefix tree, and working in chunks.

A recurrence keeps a state of [key width, value width] for each head. Its inputs are queries, keys,
values and log decays, and possibly more, each with a row for every token.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.model.ops.kept_trunk import TrunkSlot
from megatron_rl.model.ops.segments import Chunks, Segments, Sequences

DELTA_RULE = "delta rule"
STATE_SPACE_SCAN = "state-space scan"
CHUNK = 64
# A log decay below this counts as a factor of 0. Products of smaller ones are denormal and slow.
MIN_LOG_DECAY = -40.0


class Recurrence(Protocol):
    """A function that runs a recurrent layer's state over concatenated sequences."""

    def __call__(
        self,
        *inputs: Tensor,
        sequences: Sequences,
        states: Tensor | None,
        return_final_states: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the outputs, which are shaped like the values, and each sequence's final state.

        Args:
            inputs: The recurrence's inputs.
            sequences: Where each sequence lies among the tokens.
            states: The initial states in float32, [sequences, value heads, key width, value width],
                or None for zeros.
            return_final_states: Whether the final states are needed. If not, they may be None.
        """


def along_tree(
    recurrence: Recurrence,
    inputs: Sequence[Tensor],
    segments: Segments,
    slot: TrunkSlot | None = None,
) -> Tensor:
    """Run a recurrence along every path of a prefix tree, one level at a time.

    A segment starts from its parent's final state, so the gradient of that state is the sum over
    its children.

    Args:
        recurrence: The function to run.
        inputs: Its inputs, with the tree's positions as tokens.
        segments: The tree, cut at its branch points.
        slot: The place of the states at a trunk's forks, if the tree is a trunk or reads one.

    Returns:
        [tree positions, value heads, value width].
    """
    levels = segments.levels
    if not segments.is_in_order:
        inputs = [segments.by_level.apply(tensor) for tensor in inputs]
    sizes = [int(level.sequences.bounds[-1]) for level in levels]
    by_level = ([tensor] if len(levels) == 1 else tensor.split(sizes) for tensor in inputs)
    states = None
    if slot and slot.reads:
        kept = slot.read()
        states = torch.cat([kept, torch.zeros_like(kept[:1])])
    # A trunk is one path, so each of its first levels ends at a fork.
    forks = len(segments.forks) if slot and not slot.reads else 0
    outputs = []
    at_forks = []
    for number, (level, *level_inputs) in enumerate(zip(levels, *by_level, strict=True)):
        output, states = recurrence(
            *level_inputs,
            sequences=level.sequences,
            states=None if states is None else states.index_select(0, level.parents),
            return_final_states=number < max(len(levels) - 1, forks),
        )
        outputs.append(output)
        if states is not None and number < forks:
            at_forks.append(states)
    output = outputs[0] if len(levels) == 1 else torch.cat(outputs)
    if not segments.is_in_order:
        output = segments.by_level.undo(output)
    return slot.write(torch.cat(at_forks), output) if slot and forks else output


def uses_fla(recurrence: str, dtype: torch.dtype) -> bool:
    """Return whether a recurrence runs on FLA's kernels, which need a GPU and bfloat16.

    FLA is the flash-linear-attention package. It is not used for float32, because its matrix
    products would round to TF32.

    Args:
        recurrence: `DELTA_RULE` or `STATE_SPACE_SCAN`.
        dtype: The dtype of the recurrence's inputs.
    """
    if not (torch.cuda.is_available() and dtype == torch.bfloat16 and _has_fla()):
        return False
    return recurrence != STATE_SPACE_SCAN or not _triton_miscompiles_the_scan()


def _triton_miscompiles_the_scan() -> bool:
    """Return whether FLA would refuse the scan's backward pass, as it does on an H100 or H200.

    It does so under Triton 3.4 to 3.7.0, which compile one of its kernels wrongly.
    """
    fla = importlib.import_module("fla.utils")
    return fla.IS_NVIDIA_HOPPER and fla.TRITON_ABOVE_3_4_0 and not fla.TRITON_ABOVE_3_7_1


def fla_module(name: str) -> Any:
    """Return the module `fla.ops.<name>`."""
    return importlib.import_module(f"fla.ops.{name}")


@functools.cache
def _has_fla() -> bool:
    try:
        fla_module("gated_delta_rule")
    except ImportError:
        return False
    return True


def chunks_of(sequences: Sequences) -> Chunks:
    """Cut the sequences into chunks of `CHUNK` tokens, or into smaller ones if all are short."""
    return sequences.chunks(min(CHUNK, 2 ** int(sequences.lengths[0] - 1).bit_length()))


def to_chunks(tokens: Tensor, chunks: Chunks, key_heads: int) -> Tensor:
    """Lay out one of a recurrence's inputs by chunk, in at least float32.

    Returns:
        [chunks, key heads, value heads per key head or 1, chunk size, width].
    """
    # Padding slots read a row of zeros, which leaves the state as it is.
    padded = torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])
    padded = padded.index_select(0, chunks.source.flatten())
    padded = padded.to(torch.promote_types(tokens.dtype, torch.float32))
    heads = key_heads, tokens.shape[1] // key_heads
    return padded.view(*chunks.source.shape, *heads, -1).permute(0, 2, 3, 1, 4).contiguous()


def from_chunks(outputs: Tensor, chunks: Chunks) -> Tensor:
    """Undo `to_chunks` for a recurrence's outputs, and return [tokens, value heads, width]."""
    by_slot = outputs.permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)
    return by_slot.index_select(0, chunks.token_slots)


def decay_factors(log_decays: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the log decays of chunks, [..., chunk size, 1], into two tables of factors.

    Returns:
        [..., chunk size, chunk size], whose entry [i, j] is how much of position j's write is left
        at position i. And [..., chunk size, 1]: how much of the chunk's initial state is left.
    """
    size = log_decays.shape[-2]
    # The log decays between two positions are summed directly, since a difference of cumulative
    # sums would lose precision.
    between = log_decays.expand(*log_decays.shape[:-1], size).tril(-1).cumsum(dim=-2)
    return _exp_or_zero(between).tril(), _exp_or_zero(log_decays.cumsum(dim=-2))


def _exp_or_zero(logs: Tensor) -> Tensor:
    return F.threshold(logs, MIN_LOG_DECAY, -torch.inf).exp()
