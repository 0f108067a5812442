"""Speed on a CPU. It acts on the whole process, and none of it carries over to a GPU."""

import contextlib
import ctypes
import functools
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# MKL, torch's default, leaves out AVX-512 on AMD processors, and oneDNN is then twice as fast.
# Otherwise oneDNN is ahead only up to about this many rows.
_IS_AMD = any("AuthenticAMD" in path.read_text() for path in Path("/proc").glob("cpuinfo"))
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
MKL_FROM_ROWS = math.inf if _IS_AMD and HAS_AVX512 else 64
# Up to this many rows, as in decoding, a product's time goes to reading the weight.
FEW_ROWS = 32


@contextlib.contextmanager
def tuned_for_cpu() -> Iterator[None]:
    """Send each float32 product to the faster library, and keep freed memory for reuse."""
    if torch.cuda.is_available() or not torch.backends.mkldnn.is_available():
        yield
        return
    _keep_freed_pages()
    _fuse_gradient_accumulation()
    _shorten_swiglu()
    _shorten_rope()
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns of any overridden kernel
        library.impl("mm", _matrix_product, "CPU")
    try:
        yield
    finally:
        library._destroy()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    is_float32 = left.dtype == right.dtype == torch.float32
    return is_float32 and 1 < len(left) < MKL_FROM_ROWS and right.numel() >= 2**16


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    if not _suits_onednn(left, right):
        return torch.mm(left, right, out=left.new_empty(0))
    weight = right.t()
    if len(left) <= FEW_ROWS and weight.is_contiguous():
        return _linear_of_few_rows(left, weight)
    return _onednn_linear(left, weight)


def _linear_of_few_rows(inputs: Tensor, weight: Tensor) -> Tensor:
    """Both libraries would first copy the weight. These two ways read it where it lies."""
    block = 16 if inputs.shape[0] <= 8 else 32
    blocks, rest = divmod(weight.shape[0], block)
    if HAS_AVX512 or rest:
        return _onednn_linear(weight, inputs).t().contiguous()
    parts = torch.bmm(inputs.expand(blocks, -1, -1), weight.view(blocks, block, -1).mT)
    return parts.transpose(0, 1).flatten(1)


def _onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


def lay_out_for_decoding(layers: nn.Module) -> None:
    """Store weights column by column, which both libraries multiply with few rows faster."""
    for layer in layers.modules():
        if not isinstance(layer, nn.Linear):
            continue
        weight = layer.weight
        # Columns that lie a multiple of 4 KiB apart would evict each other from the cache.
        if weight.is_cpu and weight.dtype == torch.float32 and len(weight) % 1024:
            weight.data = weight.data.t().contiguous().t()


def add_weight_gradient(inputs: Tensor, d_output: Tensor, total: Tensor) -> None:
    """Stands in for Apex's kernel, which adds a linear layer's straight into DDP's buffer."""
    left, right = d_output.flatten(0, -2).t(), inputs.flatten(0, -2)
    if right.dtype == total.dtype and not _suits_onednn(left, right):
        total.addmm_(left, right)
    else:
        total += left @ right


def buffer_to_add_to(weight: Tensor | None) -> Tensor | None:
    """DDP's buffer for this weight's gradient, if it has one and the process is tuned."""
    from megatron.core.tensor_parallel import layers

    return getattr(weight, "main_grad", None) if layers.F is not F else None


def _fuse_gradient_accumulation() -> None:
    """No micro-batch then makes a gradient of a whole matrix, least of all the embedding's."""
    from megatron.core.tensor_parallel import layers

    def embedding(ids: Tensor, weight: Tensor) -> Tensor:
        return F.embedding(ids, weight, sparse=hasattr(weight, "main_grad"))

    layers.F = SimpleNamespace(**vars(F) | {"embedding": embedding})
    kernels = SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
    layers.fused_weight_gradient_mlp_cuda, layers._grad_accum_fusion_available = kernels, True


def _shorten_swiglu() -> None:
    """Megatron spells it out for a compiler, which makes its backward ten passes on a CPU."""
    from megatron.core.fusions import fused_bias_swiglu

    def forward(joined: Tensor) -> Tensor:
        gate, up = joined.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    def backward(d_output: Tensor, joined: Tensor) -> Tensor:
        d_joined, (gate, up) = joined.new_empty(joined.shape), joined.chunk(2, dim=-1)
        d_gate, d_up = d_joined.chunk(2, dim=-1)
        torch.mul(d_output, F.silu(gate), out=d_up)
        torch.mul(d_output, up, out=d_gate)
        torch.ops.aten.silu_backward.grad_input(d_gate, gate, grad_input=d_gate)
        return d_joined

    fused_bias_swiglu.swiglu, fused_bias_swiglu.swiglu_back = forward, backward


@functools.cache
def _shorten_rope() -> None:
    """Megatron's makes five copies of its input, whose holes glibc then fails to fill."""
    from megatron.core.models.common.embeddings import rope_utils

    stock = rope_utils._apply_rotary_pos_emb_bshd

    def rotate(heads: Tensor, angles: Tensor, **options: Any) -> Tensor:
        if {name: value for name, value in options.items() if value} != {"mscale": 1}:
            return stock(heads, angles, **options)
        half = angles.chunk(2, dim=-1)[0]
        return _Rotation.apply(heads, half.cos().to(heads.dtype), half.sin().to(heads.dtype))

    rope_utils._apply_rotary_pos_emb_bshd = rotate


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        output, half = heads.new_empty(heads.shape), cos.shape[-1]
        widths = [half, half, heads.shape[-1] - 2 * half]
        (x, y, rest), (new_x, new_y, same) = heads.split(widths, -1), output.split(widths, -1)
        torch.mul(x, cos, out=new_x).addcmul_(y, sin, value=-1)
        torch.mul(y, cos, out=new_y).addcmul_(x, sin)
        same.copy_(rest)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _Rotation.apply(gradients[0], cos, -sin), None, None


def _keep_freed_pages() -> None:
    """glibc returns each large tensor to the kernel, and the next one faults it in again."""
    trim_threshold, max_mappings = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, -1)
        mallopt(max_mappings, 0)
