"""The gated delta rule, a chunk of positions at a time: FLA's kernel, or else torch's operations.

With q and k normalised, each position does this to its head's state S, of [key width, value width]:

    S = exp(decay) S;  S += strength k (v - k S);  output = q S / sqrt(key width)
"""

import functools
import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.model.segments import Segments, Sequences

CHUNK = 64
NORM_EPSILON = 1e-6
# What has decayed this far counts as 0. Smaller numbers would be denormal, which is slow.
LEAST_LOG = -40.0


def delta_rule_on_tree(*inputs: Tensor, segments: Segments) -> Tensor:
    """See `delta_rule`. A segment starts from its parent's final state, and so the gradient of
    that state is the sum over its children."""
    if segments.is_one_level_in_order:  # so nothing need be reordered, split or joined
        return delta_rule(*inputs, sequences=segments.levels[0].sequences, states=None)[0]
    sizes = [int(level.sequences.bounds[-1]) for level in segments.levels]
    by_level = (segments.by_level.apply(each).split(sizes) for each in inputs)
    outputs, states = [], None
    for level, *own in zip(segments.levels, *by_level, strict=True):
        if states is not None:
            states = states.index_select(0, level.parents)
        output, states = delta_rule(*own, sequences=level.sequences, states=states)
        outputs.append(output)
    return segments.by_level.undo(torch.cat(outputs))


def delta_rule(
    *inputs: Tensor, sequences: Sequences, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs, and each sequence's final state, from its first one or else from 0.

    `inputs` are queries and keys of [tokens, key heads, d], values of [tokens, value heads, d],
    and decays and strengths of [tokens, value heads]. States are float32.
    """
    is_flas = sequences.lengths[0] > 1 and uses_fla(inputs[0].dtype)
    return (_by_fla if is_flas else _in_chunks)(*inputs, sequences=sequences, states=states)


def _by_fla(*inputs: Tensor, sequences: Sequences, states: Tensor | None) -> tuple[Tensor, Tensor]:
    output, states = _fla().chunk_gated_delta_rule(
        *(each[None] for each in inputs),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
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
    query, key = _normalised(query, key.shape[-1] ** -0.5), _normalised(key)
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


def _normalised(vectors: Tensor, length: float = 1.0) -> Tensor:
    return vectors * ((vectors.square().sum(dim=-1, keepdim=True) + NORM_EPSILON).rsqrt() * length)


def _exp(logs: Tensor) -> Tensor:
    return F.threshold(logs, LEAST_LOG, -torch.inf).exp()
