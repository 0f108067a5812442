"""Check each fused kernel against a plain formula that uses none of the product's code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from megatron_rl.algorithms import losses
from megatron_rl.model.families import gpt_oss, qwen3_5
from megatron_rl.model.families.gemma3 import GELU
from megatron_rl.model.layers import norms, self_attention
from megatron_rl.model.layers.dispatch import Dispatch
from megatron_rl.model.layers.experts import grouped_linear
from megatron_rl.model.layers.mlp import gated_activation
from megatron_rl.model.layers.rope import rotation_tables
from megatron_rl.model.ops.delta_inputs import Widths, split_and_convolve
from megatron_rl.model.ops.segments import Segments
from megatron_rl.model.shapes import SWIGLU, Activation
from megatron_rl.parallel import logprobs
from megatron_rl.runtime.fusion import fusing
from tests.support.compare import TOLERANCE, relative_error
from tests.support.ranks import megatron_groups
from tests.support.scores import plain_scores

EPS = 1e-3
TOKENS = None
"""In the shape of an input, this stands for the number of tokens."""


class Case(NamedTuple):
    """A kernel's input shapes, a call of the kernel, and a plain formula with the same result."""

    shapes: list
    fused: Callable
    plain: Callable


def _norm(states, weight):
    return states / (states.square().mean(-1, keepdim=True) + EPS).sqrt() * weight


def _positions(tensor):
    return torch.arange(len(tensor), device=tensor.device)


def _frequencies(tensor, count):
    """Return RoPE frequencies that are powers of two, so that the angles are exact."""
    return 0.5 ** torch.arange(3.0, 3 + count, device=tensor.device)


def _rotated(heads, count):
    angles = _positions(heads)[:, None, None] * _frequencies(heads, count).double()
    cos = (1.1 * angles.cos()).to(heads.dtype)
    sin = (1.1 * angles.sin()).to(heads.dtype)
    x, y, unrotated = heads.split([count, count, heads.shape[-1] - 2 * count], dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, unrotated], dim=-1)


def _tables(projected, count):
    return rotation_tables(_positions(projected), _frequencies(projected, count), 1.1)


def _fused_normalised_heads(projected, *weights):
    heads = self_attention._Heads(2, True, 0, 2)
    tables = _tables(projected, 4)
    query, key, value, gate = self_attention._normalised_heads(
        projected, *tables, *weights, EPS, True, heads
    )
    return self_attention._gated(query, gate), key, value


def _plain_normalised_heads(projected, query_weight, key_weight):
    query = _rotated(_norm(projected[:, :, :2].flatten(1, 2), 1 + query_weight), 4)
    key = _rotated(_norm(projected[:, :, 4], 1 + key_weight), 4)
    return query * projected[:, :, 2:4].flatten(1, 2).sigmoid(), key, projected[:, :, 5]


def _plain_clamped(joined, gates):
    gate = joined[:, :24].clamp(max=1.0)
    return gate * (1.3 * gate).sigmoid() * (joined[:, 24:].clamp(-1, 1) + 1) * gates[:, None]


def _routes(tokens):
    """Choose two of five experts for each token. One expert gets none, and one gets some twice."""
    choices = torch.tensor([[0, 2], [4, 3], [2, 4], [3, 3]], device=tokens.device)
    return choices[_positions(tokens) % 4]


def _fused_experts(tokens, gates, weight, *addends):
    dispatch = Dispatch(_routes(tokens), gates, 5)
    projected = grouped_linear(dispatch.send(tokens), weight, dispatch.ends)
    return dispatch.collect(gated_activation(projected, dispatch.gates, SWIGLU), *addends)


def _plain_experts(tokens, gates, weight, residual, shared, shared_gate):
    gate, up = torch.einsum("tkoi,ti->tko", weight[_routes(tokens)], tokens).chunk(2, dim=-1)
    routed = (F.silu(gate) * up * gates[..., None]).sum(dim=1, keepdim=True)
    return residual + routed + shared * shared_gate.sigmoid()


def _depths(tokens):
    """Return the depths of a tree with two roots, and branches shorter than the convolution."""
    branches = [range(9), range(4, 6), range(5, 7), range(1, 2), range(len(tokens) - 14)]
    return np.concatenate(branches)


def _fused_delta_inputs(projected, taps, a_log, dt_bias):
    segments = Segments(_depths(projected), projected.device)
    *parts, state_gates = split_and_convolve(projected, taps, segments, Widths(8, 8, 16, 16, 4))
    return *parts, *qwen3_5._gates(state_gates, a_log, dt_bias)


def _plain_delta_inputs(projected, taps, a_log, dt_bias):
    tokens, output_gate, strength, decay = projected.split([32, 16, 2, 2], dim=-1)
    path = [torch.zeros_like(tokens[0])] * 3
    sums = []
    for token, depth in zip(tokens, _depths(tokens), strict=True):
        path = [*path[: depth + 3], token]
        sums.append((torch.stack(path[-4:], dim=-1) * taps.view(2, 32, 4)).sum(dim=-1))
    query, key, value = F.silu(torch.stack(sums)).split([8, 8, 16], dim=-1)
    query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    log_decay = -a_log.exp() * F.softplus(decay.flatten(1) + dt_bias)
    return query, key, value, output_gate, log_decay, strength.flatten(1).sigmoid()


def _fused_scores(hidden, weight):
    rows = np.arange(len(hidden))
    targets = logprobs.Targets(rows, rows * 83, hidden.device)
    return logprobs.vocab_parallel_scores(hidden, weight, targets, len(weight), 0.7)[:2]


def _plain_scores(hidden, weight):
    rows = np.arange(len(hidden))
    logits = (hidden @ weight.T).double() / 0.7
    return tuple(plain_scores(logits, rows, rows * 83, [None] * len(rows))[:2])


def _fused_loss(new, old, advantages):
    new, old, advantages = (tensor.float() for tensor in (new, old, advantages))
    policy, _ = losses.ppo(new, old, advantages, 0.2, 0.28, 3.0)
    return policy, losses.kl_term(new, old, advantages > 0, "k3")


def _plain_loss(new, old, advantages):
    ratio = (new - old).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages)
    gain = torch.where(advantages < 0, gain.maximum(3 * advantages), gain)
    return -gain, ((1 / ratio - 1 + ratio.log()).clamp(max=10)).where(advantages > 0, 0)


CASES = {
    "norm and residual": Case(
        [(TOKENS, 1, 48), (48,)],
        lambda hidden, weight: norms._norm_and_residual(hidden, weight, EPS, False),
        lambda hidden, weight: (_norm(hidden, weight), hidden),
    ),
    "norm of a sum": Case(
        [(TOKENS, 1, 48), (TOKENS, 1, 48), (48,)],
        lambda *inputs: norms._norm_of_sum(*inputs, EPS, False),
        lambda output, residual, weight: (_norm(output + residual, weight), output + residual),
    ),
    "output norm": Case(
        [(TOKENS, 1, 48), (TOKENS, 1, 48), (48,)],
        lambda hidden, residual, weight: norms._add_normalised(hidden, residual, weight, EPS, True),
        lambda hidden, residual, weight: residual + _norm(hidden, 1 + weight),
    ),
    "heads' norms, partial RoPE and gate": Case(
        [(TOKENS, 2, 6, 16), (16,), (16,)], _fused_normalised_heads, _plain_normalised_heads
    ),
    "RoPE on a shared KV head": Case(
        [(TOKENS, 1, 6, 16)],
        lambda x: self_attention._rotated_heads(
            x, *_tables(x, 8), self_attention._Heads(4, False, 2, 2)
        ),
        lambda x: (_rotated(x[:, 0, 2:4], 8), _rotated(x[:, :, 4], 8), x[:, :, 5]),
    ),
    "GeGLU": Case(
        [(TOKENS, 1, 48)],
        lambda joined: gated_activation(joined, None, GELU),
        lambda joined: F.gelu(joined[..., :24], approximate="tanh") * joined[..., 24:],
    ),
    "clamped SwiGLU": Case(
        [(TOKENS, 48), (TOKENS,)],
        lambda *inputs: gated_activation(*inputs, Activation(gpt_oss._Swish(1.3), 1.0, 1.0)),
        _plain_clamped,
    ),
    "dispatch, grouped product and SwiGLU": Case(
        [(TOKENS, 21), (TOKENS, 2), (5, 14, 21), (TOKENS, 1, 7), (TOKENS, 1, 7), (TOKENS, 1, 1)],
        _fused_experts,
        _plain_experts,
    ),
    "DeltaNet's convolution and gates": Case(
        [(TOKENS, 2, 52), (64, 1, 4), (4,), (4,)], _fused_delta_inputs, _plain_delta_inputs
    ),
    "gated norm": Case(
        [(TOKENS, 4, 16), (TOKENS, 2, 32), (16,)],
        lambda *inputs: qwen3_5._gated_norm(*inputs, EPS, F.silu),
        lambda output, gate, weight: _norm(output, weight) * F.silu(gate.view_as(output)),
    ),
    "output layer": Case(
        [(TOKENS, 8), (2 * logprobs.FUSED_TILE_WIDTH, 8)], _fused_scores, _plain_scores
    ),
    "loss": Case([(TOKENS,)] * 3, _fused_loss, _plain_loss),
}


def _results(function, inputs, dtype, with_buffers=False):
    """Return a function's outputs, followed by its inputs' gradients for a fixed random loss.

    `with_buffers` gives each parameter a buffer for its gradient, as Megatron's DDP does.
    """
    inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
    for tensor in inputs:
        if with_buffers and len(tensor) != len(inputs[0]):
            tensor.main_grad = torch.ones_like(tensor, dtype=torch.float32)
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    mixes = [
        torch.randn(output.shape, generator=generator).bfloat16().to(output) for output in outputs
    ]
    gradients = list(torch.autograd.grad(outputs, inputs, mixes))
    for number, tensor in enumerate(inputs):
        if hasattr(tensor, "main_grad"):
            gradients[number] = (tensor.main_grad - 1).add_(gradients[number])
    return *outputs, *gradients


def _errors_and_limits(name, device, dtype, tokens):
    """Yield the error against float64, and its limit, for each output and gradient of a kernel.

    In bfloat16, an error may be twice that of the plain formula in bfloat16.
    """
    case = CASES[name]
    torch.manual_seed(tokens)
    shapes = ([size or tokens for size in shape] for shape in case.shapes)
    inputs = [torch.randn(shape).to(device, dtype) for shape in shapes]
    with fusing():
        fused_results = _results(case.fused, inputs, dtype, with_buffers=True)
    plain_results = _results(case.plain, inputs, dtype)
    exact_results = _results(case.plain, inputs, torch.float64)
    for fused, plain, exact in zip(fused_results, plain_results, exact_results, strict=True):
        limit = TOLERANCE if dtype == torch.float32 else 2 * relative_error(plain, exact)
        yield relative_error(fused, exact), limit


def check_on_two_sizes(names, device, dtype):
    """Assert that kernels match float64 for two numbers of tokens, and are compiled only once.

    Call it through `run_ranks`.

    Args:
        names: The keys of `CASES` to check.
        device: The device to run on.
        dtype: The dtype of the inputs.
    """
    counts = torch._dynamo.utils.counters["stats"]
    wrong = []
    with megatron_groups():
        for name in names:
            graphs = [counts["unique_graphs"]]
            for tokens in (190, 37):
                errors = list(_errors_and_limits(name, device, dtype, tokens))
                if not all(error <= limit for error, limit in errors):
                    wrong.append((name, dtype, errors))
                graphs.append(counts["unique_graphs"])
            assert graphs[0] < graphs[1] == graphs[2], (name, graphs)
    assert not wrong, wrong
