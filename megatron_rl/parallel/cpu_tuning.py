"""Faster matrix products and memory allocation on a CPU. None of this applies to a GPU.

torch ships two libraries for matrix products: MKL, which it uses by default, and oneDNN. Which one
is faster depends on the processor and on the number of rows in the left matrix.
"""

import contextlib
import ctypes
import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

_IS_AMD = any("AuthenticAMD" in path.read_text() for path in Path("/proc").glob("cpuinfo"))
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# MKL is used from this many rows on. On AMD processors MKL does not use AVX-512, and oneDNN is
# then twice as fast for any number of rows.
MKL_FROM_ROWS = math.inf if _IS_AMD and HAS_AVX512 else 64
# With at most this many rows, as in decoding, a product spends its time on reading the weight.
FEW_ROWS = 32
# torch transposes on one thread, which takes noticeable time from this many elements on.
SLOW_TO_TRANSPOSE = 2**18
# Columns that lie a multiple of this many floats apart would evict each other from the cache.
CACHE_STRIDE = 1024
# Without oneDNN's help, torch multiplies bfloat16 matrices about ten times slower than float32.
HAS_BFLOAT16_PRODUCTS = torch.backends.mkldnn.is_available() and bool(
    torch.ops.mkldnn._is_mkldnn_bf16_supported()
)


@contextlib.contextmanager
def tuned_for_cpu() -> Iterator[None]:
    """Route the CPU matrix products of a block to the faster of MKL and oneDNN.

    This overrides `aten::mm` for all threads until the block ends. It also tells glibc to keep
    freed memory for reuse, which lasts for the life of the process. It does nothing on a machine
    with a GPU, or if torch was built without oneDNN.
    """
    if torch.cuda.is_available() or not torch.backends.mkldnn.is_available():
        yield
        return
    _keep_freed_pages()
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns of any overridden kernel
        library.impl("mm", _matrix_product, "CPU")
    try:
        yield
    finally:
        library._destroy()


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Return whether oneDNN computes `left @ right` on a CPU faster than torch's default, MKL."""
    is_float32 = left.dtype == right.dtype == torch.float32
    # A small product would not repay oneDNN's set-up.
    is_large = right.numel() >= 2**16 or len(left) * right.numel() >= 2**21
    return is_float32 and 1 < len(left) < MKL_FROM_ROWS and is_large


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right`, as the replacement for torch's `aten::mm` on the CPU."""
    if left.dtype == right.dtype == torch.bfloat16 and not HAS_BFLOAT16_PRODUCTS:
        return _matrix_product(left.float(), right.float()).bfloat16()
    if not suits_onednn(left, right):
        # The `out=` overload is not overridden, so this reaches torch's own kernel.
        return torch.mm(left, right, out=left.new_empty(0))
    if left.t().is_contiguous() and left.numel() >= SLOW_TO_TRANSPOSE:
        # This is a weight's gradient, for which oneDNN has a kernel that reads `left` as it lies.
        factors = left.t().to_mkldnn(), right.to_mkldnn()
        return torch.mkldnn_linear_backward_weights(*factors, right, False)[0]
    weight = right.t()
    if len(left) <= FEW_ROWS and weight.is_contiguous():
        return _linear_of_few_rows(left, weight)
    return _onednn_linear(left, weight)


def _linear_of_few_rows(inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute `inputs @ weight.T` without the copy of the weight that MKL and oneDNN would make.

    Either the operands swap places, or the weight is viewed as a batch of blocks of rows.
    """
    block = 16 if inputs.shape[0] <= 8 else 32
    blocks, remainder = divmod(weight.shape[0], block)
    if HAS_AVX512 or remainder:
        return _onednn_linear(weight, inputs).t().contiguous()
    parts = torch.bmm(inputs.expand(blocks, -1, -1), weight.view(blocks, block, -1).mT)
    return parts.transpose(0, 1).flatten(1)


def _onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


def lay_out_for_decoding(layers: nn.Module) -> None:
    """Store the float32 CPU weights of all `nn.Linear` layers in `layers` in column-major order.

    The shapes stay the same, and the values must be loaded afterwards. MKL and oneDNN both multiply
    a few rows of input, as in decoding, faster by a weight in that order.
    """
    for layer in layers.modules():
        if not isinstance(layer, nn.Linear):
            continue
        weight = layer.weight
        if weight.is_cpu and weight.dtype == torch.float32 and len(weight) % CACHE_STRIDE:
            weight.data = weight.new_empty(weight.shape[::-1]).t()


def column_major_matrix(rows: int, columns: int) -> Tensor:
    """Return a float32 CPU matrix of zeros in column-major order, with at least this many rows."""
    return torch.zeros(columns, rows if rows % CACHE_STRIDE else rows + 16).t()


def _keep_freed_pages() -> None:
    """Stop glibc from returning freed memory to the kernel, only to fault it in again later."""
    # These are the numbers of the parameters M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h.
    trim_threshold = -1
    max_mappings = -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, -1)
        mallopt(max_mappings, 0)
