"""Mamba-2's state-space recurrence, computed in chunks by FLA's kernel or by torch operations.

FLA is the flash-linear-attention package. Each position updates its head's state S, a matrix of
[key width, value width], and reads from it:

    S = exp(decay) S + k v;  output = q S

In Mamba's own terms, q is C, k is B, v is the input times the time step, and the decay is A times
the time step.
"""

from unittest import mock

import torch
from torch import Tensor

from megatron_rl.model.ops.recurrence import (
    CHUNK,
    STATE_SPACE_SCAN,
    chunks_of,
    decay_factors,
    fla_module,
    from_chunks,
    to_chunks,
    uses_fla,
)
from megatron_rl.model.ops.segments import Sequences


def state_space_scan(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None, return_final_states: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Run Mamba-2's recurrence over concatenated sequences. This is a `Recurrence`.

    The inputs are queries and keys of [tokens, groups, key width], values of [tokens, heads, value
    width], and log decays of [tokens, heads]. The heads of a group share their queries and keys.
    """
    if sequences.lengths[0] > 1 and uses_fla(STATE_SPACE_SCAN, inputs[0].dtype):
        return _fla_scan(
            *inputs, sequences=sequences, states=states, return_final_states=return_final_states
        )
    return _torch_scan(*inputs, sequences=sequences, states=states)


def _fla_scan(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None, return_final_states: bool
) -> tuple[Tensor, Tensor | None]:
    query, key, value, decay = inputs
    heads_per_group = value.shape[1] // key.shape[1]
    query, key = (
        part[:, :, None].expand(-1, -1, heads_per_group, -1).flatten(1, 2) for part in (query, key)
    )
    fla = fla_module("simple_gla.chunk")
    # FLA would copy these indices to the device itself, and wait for that. Unlike its delta rule,
    # this kernel has no argument for them.
    chunk_indices = sequences.numbered_chunks(CHUNK)
    with mock.patch.object(fla, "prepare_chunk_indices", return_value=chunk_indices):
        output, states = fla.chunk_simple_gla(
            *(tensor[None] for tensor in (query, key, value, decay)),
            scale=1.0,
            initial_state=states,
            output_final_state=return_final_states,
            cu_seqlens=sequences.bounds_on_device,
            chunk_size=CHUNK,
        )
    return output.squeeze(0), states


def _torch_scan(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute `state_space_scan` with torch operations.

    Every matrix product covers all chunks at once. Only the sum that takes a state from one chunk
    to the next is a loop.
    """
    chunks = chunks_of(sequences)
    groups = inputs[1].shape[1]
    # Each of these is [chunks, groups, heads per group or 1, chunk size, width].
    query, key, value, decay = (to_chunks(part, chunks, groups) for part in inputs)
    pair_decay, decay_from_start = decay_factors(decay)
    within_chunk = (pair_decay * (query @ key.mT)) @ value

    # A group's heads share their queries and keys, so one product serves all of them. For that, the
    # states are laid out as [sequences, groups, key width, heads per group, value width].
    head_sizes = value.shape[2], value.shape[4]
    left_at_end = (pair_decay[..., -1, :, None] * value).transpose(2, 3).flatten(3)
    writes = (key.squeeze(2).mT @ left_at_end).unflatten(3, head_sizes)
    kept = decay_from_start[:, :, None, :, -1]
    if states is None:
        state = writes.new_zeros(len(sequences.lengths), *writes.shape[1:])
    else:
        state = states.unflatten(1, (groups, -1)).transpose(2, 3)
    initial = []
    finished = []
    for write, keep in zip(writes.split(chunks.counts), kept.split(chunks.counts), strict=True):
        # The sequences are sorted by length, so those without a further chunk are the last ones.
        state, ended = state.split([len(write), len(state) - len(write)])
        initial.append(state)
        finished.append(ended)
        state = torch.addcmul(write, keep, state)

    from_state = (query.squeeze(2) @ torch.cat(initial).flatten(3)).unflatten(3, head_sizes)
    output = torch.addcmul(within_chunk, decay_from_start, from_state.transpose(2, 3))
    final = torch.cat([state, *reversed(finished)]).transpose(2, 3).flatten(1, 2)
    return from_chunks(output, chunks).to(inputs[2].dtype), final
