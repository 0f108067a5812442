"""The gated delta rule of DeltaNet, computed in chunks by FLA's kernel or by torch operations.

FLA is the flash-linear-attention package. Queries q and keys k are L2-normalised. Each position
updates its head's state S, a matrix of [key width, value width], and reads from it:

    S = exp(decay) S;  S += strength k (v - k S);  output = q S / sqrt(key width)
"""

import torch
from torch import Tensor

from megatron_rl.model.ops.recurrence import (
    CHUNK,
    DELTA_RULE,
    chunks_of,
    decay_factors,
    fla_module,
    from_chunks,
    to_chunks,
    uses_fla,
)
from megatron_rl.model.ops.segments import Sequences


def delta_rule(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None, return_final_states: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Run the gated delta rule over concatenated sequences. This is a `Recurrence`.

    The inputs are queries and keys of [tokens, key heads, key width], values of [tokens, value
    heads, value width], and log decays and write strengths of [tokens, value heads].
    """
    if sequences.lengths[0] > 1 and uses_fla(DELTA_RULE, inputs[0].dtype):
        return _fla_delta_rule(
            *inputs, sequences=sequences, states=states, return_final_states=return_final_states
        )
    return _torch_delta_rule(*inputs, sequences=sequences, states=states)


def _fla_delta_rule(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None, return_final_states: bool
) -> tuple[Tensor, Tensor | None]:
    output, states = fla_module("gated_delta_rule").chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        initial_state=states,
        output_final_state=return_final_states,
        cu_seqlens=sequences.bounds_on_device,
        cu_seqlens_cpu=torch.from_numpy(sequences.bounds),
        chunk_indices=sequences.numbered_chunks(CHUNK),  # or FLA would wait for the device
    )
    return output.squeeze(0), states  # the backward pass of `output[0]` would make a copy


def _torch_delta_rule(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` with torch operations, looping over chunks and not over tokens.

    The writes to the state within one chunk are the solution of a triangular system.
    """
    chunks = chunks_of(sequences)
    key_heads = inputs[1].shape[1]
    query, key, value, decay, strength = (to_chunks(part, chunks, key_heads) for part in inputs)
    query = query * key.shape[-1] ** -0.5
    pair_decay, decay_from_start = decay_factors(decay)
    overlaps = strength * pair_decay * (key @ key.mT)
    identity = torch.eye(key.shape[-2], dtype=value.dtype, device=value.device)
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
    final = torch.cat([state, *reversed(finished)]).flatten(1, 2)
    return from_chunks(torch.cat(outputs), chunks).to(inputs[2].dtype), final
