"""The gated delta rule of DeltaNet, computed in chunks by FLA's kernel or by torch operations.

FLA is the flash-linear-attention package. Queries q and keys k are L2-normalised. Each position
updates its head's state S, a matrix of [key width, value width], and reads from it:

    S = exp(decay) S;  S += strength k (v - k S);  output = q S / sqrt(key width)
"""

import functools
import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.model.ops.segments import Segments, Sequences

CHUNK = 64
# A log decay below this counts as a factor of 0. Products of smaller ones are denormal and slow.
MIN_LOG_DECAY = -40.0


def delta_rule_on_tree(*inputs: Tensor, segments: Segments) -> Tensor:
    """Run the gated delta rule along every path of a prefix tree, one level at a time.

    A segment starts from its parent's final state, so the gradient of that state is the sum over
    its children.

    Args:
        inputs: The five tensors that `delta_rule` takes, with the tree's positions as tokens.
        segments: The tree, cut at its branch points.

    Returns:
        [tree positions, value heads, value width].
    """
    if segments.is_one_level_in_order:  # so nothing need be reordered, split or joined
        sequences = segments.levels[0].sequences
        return delta_rule(*inputs, sequences=sequences, states=None, return_final_states=False)[0]
    sizes = [int(level.sequences.bounds[-1]) for level in segments.levels]
    by_level = (segments.by_level.apply(tensor).split(sizes) for tensor in inputs)
    outputs = []
    states = None
    for level, *level_inputs in zip(segments.levels, *by_level, strict=True):
        if states is not None:
            states = states.index_select(0, level.parents)
        return_final_states = level is not segments.levels[-1]
        output, states = delta_rule(
            *level_inputs,
            sequences=level.sequences,
            states=states,
            return_final_states=return_final_states,
        )
        outputs.append(output)
    return segments.by_level.undo(torch.cat(outputs))


def delta_rule(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None, return_final_states: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Run the gated delta rule over concatenated sequences.

    Args:
        inputs: Queries and keys of [tokens, key heads, key width], values of [tokens, value heads,
            value width], and log decays and write strengths of [tokens, value heads].
        sequences: Where each sequence lies among the tokens.
        states: The initial states in float32, [sequences, value heads, key width, value width], or
            None for zeros.
        return_final_states: Whether the final states are needed. If not, they may be None.

    Returns:
        The outputs, shaped like the values, and each sequence's final state.
    """
    if sequences.lengths[0] > 1 and uses_fla(inputs[0].dtype):
        return _fla_delta_rule(
            *inputs, sequences=sequences, states=states, return_final_states=return_final_states
        )
    return _torch_delta_rule(*inputs, sequences=sequences, states=states)


def _fla_delta_rule(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None, return_final_states: bool
) -> tuple[Tensor, Tensor | None]:
    output, states = _fla().chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        initial_state=states,
        output_final_state=return_final_states,
        cu_seqlens=sequences.bounds_on_device,
        cu_seqlens_cpu=torch.from_numpy(sequences.bounds),
        chunk_indices=sequences.numbered_chunks(CHUNK),  # or FLA would wait for the device
    )
    return output.squeeze(0), states  # the backward pass of `output[0]` would make a copy


def uses_fla(dtype: torch.dtype) -> bool:
    """Return whether the delta rule runs on FLA's kernel, which needs a GPU and bfloat16.

    FLA is not used for float32, because its matrix products would round to TF32.
    """
    return torch.cuda.is_available() and dtype == torch.bfloat16 and _fla() is not None


@functools.cache
def _fla() -> Any:
    try:
        return importlib.import_module("fla.ops.gated_delta_rule")
    except ImportError:
        return None


def _torch_delta_rule(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` with torch operations, looping over chunks and not over tokens.

    The writes to the state within one chunk are the solution of a triangular system.
    """
    size = min(CHUNK, 2 ** int(sequences.lengths[0] - 1).bit_length())
    chunks = sequences.chunks(size)
    dtype = inputs[2].dtype
    key_heads = inputs[1].shape[1]

    def chunked(tokens: Tensor) -> Tensor:
        """Return [chunks, key heads, value heads per key head or 1, size, width]."""
        # Padding slots read a row of zeros, which leaves the state as it is.
        padded = torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])
        padded = padded.index_select(0, chunks.source.flatten())
        padded = padded.to(torch.promote_types(dtype, torch.float32))
        heads = key_heads, tokens.shape[1] // key_heads
        return padded.view(*chunks.source.shape, *heads, -1).permute(0, 2, 3, 1, 4).contiguous()

    query, key, value, decay, strength = map(chunked, inputs)
    query = query * key.shape[-1] ** -0.5
    # Entry [i, j] is how much of position j's write is left at position i. The log decays between
    # the two are summed directly, since a difference of cumulative sums would lose precision.
    pair_decay = _exp_or_zero(decay.expand(*decay.shape[:-1], size).tril(-1).cumsum(dim=-2)).tril()
    decay_from_start = _exp_or_zero(decay.cumsum(dim=-2))
    overlaps = strength * pair_decay * (key @ key.mT)
    identity = torch.eye(size, dtype=value.dtype, device=value.device)
    solved = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    parts = [
        query,
        key,
        value,
        decay_from_start,
        solved * strength.mT,  # maps the errors of the chunk's initial state to its writes
        pair_decay * (query @ key.mT),  # maps the chunk's writes to its outputs
        pair_decay[..., -1, :, None],  # how much of each write is left at the chunk's end
    ]

    shape = len(sequences.lengths), *value.shape[1:3], key.shape[-1], value.shape[-1]
    state = value.new_zeros(shape) if states is None else states.view(shape)
    outputs = []
    finished = []
    for q, k, v, from_start, to_writes, to_outputs, to_end in zip(
        *(part.split(chunks.counts) for part in parts), strict=True
    ):
        # The sequences are sorted by length, so those without a further chunk are the last ones.
        state, ended = state.split([len(q), len(state) - len(q)])
        writes = to_writes @ torch.addcmul(v, from_start, k @ state, value=-1)
        outputs.append(torch.addcmul(to_outputs @ writes, from_start, q @ state))
        state = torch.addcmul(k.mT @ (to_end * writes), from_start[..., -1:, :], state)
        finished.append(ended)
    output = torch.cat(outputs).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)
    final = torch.cat([state, *reversed(finished)]).flatten(1, 2)
    return output.index_select(0, chunks.token_slots).to(dtype), final


def _exp_or_zero(logs: Tensor) -> Tensor:
    return F.threshold(logs, MIN_LOG_DECAY, -torch.inf).exp()
