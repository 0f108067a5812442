"""A stand-in for `transformer_engine_torch`, the compiled half of Transformer Engine.

The kernels that our models reach are written here in plain torch, with the compiled ones'
arguments. They compute in float32 and round once, as those do. Every other kernel raises when it
is called, so that a new code path cannot pass by accident.
"""

import enum
import functools
import itertools
from collections import Counter

import torch

CALLS = Counter()
"""This counts the process's calls of each kernel, so that a test can show that it was used."""

# `transformer_engine.pytorch.cpp_extensions` passes these on with `import *`.
__all__ = ["get_cudnn_version", "layernorm_bwd", "layernorm_fwd", "rmsnorm_bwd", "rmsnorm_fwd"]  # noqa: F822


class DType(enum.IntEnum):
    """Transformer Engine's codes for data types."""

    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10


class NVTE_Fused_Attn_Backend(enum.IntEnum):
    """Transformer Engine's codes for cuDNN's fused attention kernels."""

    NVTE_No_Backend = -1
    NVTE_F16_arbitrary_seqlen = 1
    NVTE_FP8 = 2


TORCH_DTYPES = {DType.kFloat32: torch.float32, DType.kBFloat16: torch.bfloat16}


class _OpenEnum(type):
    """A metaclass whose classes invent any member asked for, to replace unused compiled enums."""

    def __getattr__(cls, member):
        if member.startswith("_"):
            raise AttributeError(member)
        value = len(vars(cls))
        setattr(cls, member, value)
        return value


@functools.cache
def __getattr__(name):
    """Supply a placeholder for each name that Transformer Engine imports and we never use."""
    if name.startswith("_"):
        raise AttributeError(name)
    if name[0].isupper():
        return _OpenEnum(name, (), {})

    def missing_kernel(*args, **kwargs):
        raise NotImplementedError(f"{__file__} has no stand-in for the kernel {name}")

    return missing_kernel


def _kernel(function):
    """Count a kernel's calls, and hide it from autograd, as a compiled one is hidden."""

    @functools.wraps(function)
    def counted(*args, **kwargs):
        CALLS[function.__name__] += 1
        with torch.no_grad():
            return function(*args, **kwargs)

    return counted


def get_cudnn_version():
    """Return a cuDNN version that passes Transformer Engine's checks."""
    return 92400


def get_cublasLt_version():
    """Return a cuBLASLt version that passes Transformer Engine's checks."""
    return 130000


def get_num_cublas_streams():
    """Return the number of streams, and so of workspaces, for grouped matrix products."""
    return 1


def get_fused_attn_backend(parameters):
    """Report that no cuDNN kernel exists, so that Transformer Engine uses its torch attention."""
    return NVTE_Fused_Attn_Backend.NVTE_No_Backend, "there is no cuDNN"


@_kernel
def convert_thd_to_bshd(packed, bounds, samples, longest):
    """Split packed [tokens, heads, d] at `bounds`, and pad it to [samples, longest, heads, d]."""
    padded = packed.new_zeros(samples, longest, *packed.shape[1:])
    for row, (start, stop) in zip(padded, itertools.pairwise(bounds.tolist()), strict=True):
        row[: stop - start] = packed[start:stop]
    return padded


@_kernel
def convert_bshd_to_thd(padded, bounds, tokens):
    """Remove the padding from [samples, longest, heads, d], and pack it as [tokens, heads, d]."""
    assert bounds[-1] == tokens
    lengths = bounds.diff().tolist()
    return torch.cat([row[:length] for row, length in zip(padded, lengths, strict=True)])


def _product(a, transpose_a, b, transpose_b):
    """Return op(b) @ op(a) in float32. cuBLAS is column-major, so the operands trade places."""
    assert a.dtype == b.dtype, f"cuBLAS refuses {a.dtype} times {b.dtype}"
    right = a.flatten(0, -2).float()
    left = b.flatten(0, -2).float()
    return (left.T if transpose_b else left) @ (right.T if transpose_a else right)


def _store(result, out, accumulate):
    result = result.view(out.shape)
    out.copy_(result + out if accumulate else result)


@_kernel
def generic_gemm(
    a,
    transpose_a,
    b,
    transpose_b,
    out,
    quantizer,
    out_dtype,
    bias,
    bias_dtype,
    gelu,
    gelu_input,
    is_backward,
    workspace,
    workspace_size,
    accumulate,
    split_accumulator,
    *,
    alpha,
    beta,
    comm_overlap,
    **overlap_options,
):
    """Compute the matrix product `b @ a`, with each factor transposed if its flag is set.

    A forward pass adds `bias`. A backward pass returns the bias's gradient instead. With
    `accumulate`, the product is added to `out`. Quantization, GELU and overlap are not supported.

    Returns:
        The product, the bias's gradient or None, and None for two outputs that we never use.
    """
    assert not any((quantizer, gelu, comm_overlap))
    assert (alpha, beta) == (1, float(accumulate))
    result = _product(a, transpose_a, b, transpose_b)
    bias_gradient = None
    if bias is not None and is_backward:
        bias_gradient = b.flatten(0, -2).float().sum(dim=0).to(bias.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        shape = result.shape if transpose_b else (*b.shape[:-1], result.shape[-1])
        out = a.new_empty(shape, dtype=a.dtype if out_dtype is None else TORCH_DTYPES[out_dtype])
    _store(result, out, accumulate)
    return out, bias_gradient, None, None


@_kernel
def te_general_grouped_gemm(
    a_by_expert,
    transpose_a,
    b_by_expert,
    transpose_b,
    outs,
    out_dtype,
    tokens_by_expert,
    biases,
    bias_dtype,
    single_output,
    gelu_inputs,
    is_backward,
    workspaces,
    workspace_size,
    accumulate,
    split_accumulator,
    multiprocessors,
):
    """Write the matrix product `b @ a` of each expert to `outs`, and return the empty `biases`.

    With `single_output`, `outs` holds one tensor, whose rows are split by `tokens_by_expert`.
    """
    assert not any(bias.numel() for bias in biases), "no family has biased experts here"
    if single_output:
        outs = outs[0].flatten(0, -2).split(list(tokens_by_expert))
    for a, b, out in zip(a_by_expert, b_by_expert, outs, strict=True):
        _store(_product(a, transpose_a, b, transpose_b), out, accumulate)
    return biases


def _gain(weight, is_zero_centered):
    return weight.float() + 1 if is_zero_centered else weight.float()


@_kernel
def rmsnorm_fwd(inputs, weight, eps, out, quantizer, out_dtype, sm_margin, is_zero_centered):
    """Apply an RMS norm, and return the output, None for a mean, and each row's reciprocal RMS."""
    assert (out, quantizer) == (None, None)
    scales = torch.rsqrt(inputs.float().pow(2).mean(dim=-1, keepdim=True) + eps)
    outputs = inputs * scales * _gain(weight, is_zero_centered)
    return outputs.to(TORCH_DTYPES[out_dtype]), None, scales.flatten()


@_kernel
def rmsnorm_bwd(d_outputs, inputs, scales, weight, sm_margin, is_zero_centered):
    """Return the gradients of an RMS norm's input and weight. `scales` is from `rmsnorm_fwd`."""
    scales = scales.view(-1, 1)
    normed = inputs.flatten(0, -2) * scales
    d_outputs = d_outputs.reshape(normed.shape).float()
    d_normed = d_outputs * _gain(weight, is_zero_centered)
    d_inputs = scales * (d_normed - normed * (d_normed * normed).mean(dim=1, keepdim=True))
    d_weight = (d_outputs * normed).sum(dim=0)
    return d_inputs.view(inputs.shape).to(inputs.dtype), d_weight.to(weight.dtype)


def _rotate(direction, heads, angles, starts, layout, interleaved, bounds, cp_size, cp_rank):
    """Rotate `heads` [positions, batch, heads, d] by `angles` [positions, 1, 1, rotated width]."""
    # With `cp_size` above 1 the compiled kernel picks angles for Megatron's own split of a
    # context. Our angles are already those of this rank, so the trainer must never ask for that.
    assert (starts, interleaved, bounds, cp_size) == (None, False, None, 1)
    assert layout == __getattr__("NVTE_QKV_Format").NVTE_SBHD
    assert angles.dtype == torch.float32
    assert angles.shape[:3] == (len(heads), 1, 1)
    width = angles.shape[-1]
    rotated = heads[..., :width].float()
    first, second = rotated.chunk(2, dim=-1)
    quarter_turn = torch.cat([-second, first], dim=-1)
    outputs = heads.clone(memory_format=torch.contiguous_format)
    outputs[..., :width] = rotated * angles.cos() + direction * quarter_turn * angles.sin()
    return outputs


@_kernel
def fused_rope_forward(*arguments):
    """Apply rotary position embeddings. The arguments are those of `_rotate` after its first."""
    return _rotate(1, *arguments)


@_kernel
def fused_rope_backward(*arguments):
    """Return the gradient of rotary position embeddings, which is the opposite rotation."""
    return _rotate(-1, *arguments)


@_kernel
def multi_tensor_adam(
    chunk_size, skip_flag, tensors, lr, beta1, beta2, eps, step, is_adamw, corrects_bias, decay
):
    """Take one AdamW step in place. `tensors` lists the gradients, weights and two moments."""
    assert is_adamw
    assert corrects_bias
    for gradient, weight, mean, mean_square in zip(*tensors, strict=True):
        # The compiled kernel walks over raw memory.
        assert all(tensor.is_contiguous() for tensor in (gradient, weight, mean, mean_square))
        mean.copy_(beta1 * mean + (1 - beta1) * gradient)
        mean_square.copy_(beta2 * mean_square + (1 - beta2) * gradient**2)
        denominator = torch.sqrt(mean_square / (1 - beta2**step)) + eps
        weight.sub_(mean / (1 - beta1**step) / denominator + decay * weight, alpha=lr)
