"""The gated delta rule, a chunk of positions at a time: FLA's kernel, or else torch's operations.

q and k have a length of 1. Each position does this to its head's state S, [key width, value width]:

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
# What has decayed this far counts as 0. Smaller numbers would be denormal, which is slow.
LEAST_LOG = -40.0


def delta_rule_on_tree(*inputs: Tensor, segments: Segments) -> Tensor:
    """See `delta_rule`. A segment starts from its parent's final state, and so the gradient of
    that state is the sum over its children."""
    if segments.is_one_level_in_order:  # so nothing need be reordered, split or joined
        sequences = segments.levels[0].sequences
        return delta_rule(*inputs, sequences=sequences, states=None, goes_on=False)[0]
    sizes = [int(level.sequences.bounds[-1]) for level in segments.levels]
    by_level = (segments.by_level.apply(each).split(sizes) for each in inputs)
    outputs, states = [], None
    for level, *own in zip(segments.levels, *by_level, strict=True):
        if states is not None:
            states = states.index_select(0, level.parents)
        goes_on = level is not segments.levels[-1]
        output, states = delta_rule(*own, sequences=level.sequences, states=states, goes_on=goes_on)
        outputs.append(output)
    return segments.by_level.undo(torch.cat(outputs))


def delta_rule(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None, goes_on: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Return the outputs, and each sequence's final state.

    Args:
        inputs: Queries and keys of [tokens, key heads, d], values of [tokens, value heads, d],
            and decays and strengths of [tokens, value heads].
        sequences: Where each sequence lies among the tokens.
        states: Each sequence's first state in float32, or None for zeros.
        goes_on: Whether the final states are needed. If not, None may be returned for them.
    """
    if sequences.lengths[0] > 1 and uses_fla(inputs[0].dtype):
        return _by_fla(*inputs, sequences=sequences, states=states, goes_on=goes_on)
    return _in_chunks(*inputs, sequences=sequences, states=states)


def _by_fla(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None, goes_on: bool
) -> tuple[Tensor, Tensor | None]:
    output, states = _fla().chunk_gated_delta_rule(
        *(each[None] for each in inputs),
        initial_state=states,
        output_final_state=goes_on,
        cu_seqlens=sequences.bounds_on_device,
        cu_seqlens_cpu=torch.from_numpy(sequences.bounds),
        chunk_indices=sequences.numbered_chunks(CHUNK),  # FLA's own would make the host wait
    )
    return output.squeeze(0), states  # the backward pass of `output[0]` would make a copy


def uses_fla(dtype: torch.dtype) -> bool:
    """Its products would round float32 to TF32."""
    return torch.cuda.is_available() and dtype == torch.bfloat16 and _fla() is not None


@functools.cache
def _fla() -> Any:
    try:
        return importlib.import_module("fla.ops.gated_delta_rule")
    except ImportError:
        return None


def _in_chunks(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Within a chunk the corrections solve a triangular system. Only the chunks go in turn."""
    size = min(CHUNK, 2 ** int(sequences.lengths[0] - 1).bit_length())
    chunks, dtype = sequences.chunks(size), inputs[2].dtype

    def chunked(tokens: Tensor) -> Tensor:
        """[chunks, key heads, value heads of each or 1, size, d]. Padding changes no state."""
        padded = torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])
        padded = padded.index_select(0, chunks.source.flatten())
        padded = padded.to(torch.promote_types(dtype, torch.float32))
        heads = inputs[1].shape[1], tokens.shape[1] // inputs[1].shape[1]
        return padded.view(*chunks.source.shape, *heads, -1).permute(0, 2, 3, 1, 4).contiguous()

    query, key, value, decay, strength = map(chunked, inputs)
    query = query * key.shape[-1] ** -0.5
    # [..., i, j]: how much of what j wrote is left at i. Summed, since differences would cancel.
    between = _exp(decay.expand(*decay.shape[:-1], size).tril(-1).cumsum(dim=-2)).tril()
    since_start = _exp(decay.cumsum(dim=-2))
    overlaps = strength * between * (key @ key.mT)
    identity = torch.eye(size, dtype=value.dtype, device=value.device)
    solved = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    parts = [query, key, value, since_start, solved * strength.mT, between * (query @ key.mT)]
    parts.append(between[..., -1, :, None])

    shape = len(sequences.lengths), *value.shape[1:3], key.shape[-1], value.shape[-1]
    state = value.new_zeros(shape) if states is None else states.view(shape)
    outputs, finished = [], []
    for q, k, v, left, solve, attend, at_end in zip(
        *(each.split(chunks.counts) for each in parts), strict=True
    ):
        state, ended = state.split([len(q), len(state) - len(q)])
        written = solve @ torch.addcmul(v, left, k @ state, value=-1)
        outputs.append(torch.addcmul(attend @ written, left, q @ state))
        state = torch.addcmul(k.mT @ (at_end * written), left[..., -1:, :], state)
        finished.append(ended)
    output = torch.cat(outputs).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)
    final = torch.cat([state, *reversed(finished)]).flatten(1, 2)
    return output.index_select(0, chunks.place).to(dtype), final


def _exp(logs: Tensor) -> Tensor:
    return F.threshold(logs, LEAST_LOG, -torch.inf).exp()
