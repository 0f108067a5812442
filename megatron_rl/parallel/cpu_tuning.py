"""Speed on a CPU. It acts on the whole process, and none of it carries over to a GPU."""

import contextlib
import ctypes
import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

# MKL, torch's default, leaves out AVX-512 on AMD processors, and oneDNN is then twice as fast.
# Otherwise oneDNN is ahead only up to about this many rows.
_IS_AMD = any("AuthenticAMD" in path.read_text() for path in Path("/proc").glob("cpuinfo"))
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
MKL_FROM_ROWS = math.inf if _IS_AMD and HAS_AVX512 else 64
# Up to this many rows, as in decoding, a product's time goes to reading the weight.
FEW_ROWS = 32
# Without oneDNN's help, torch multiplies bfloat16 matrices about ten times slower than float32.
HAS_BFLOAT16_PRODUCTS = torch.backends.mkldnn.is_available() and bool(
    torch.ops.mkldnn._is_mkldnn_bf16_supported()
)


@contextlib.contextmanager
def tuned_for_cpu() -> Iterator[None]:
    """Send each float32 product to the faster library, and keep freed memory for reuse."""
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
    """Return whether oneDNN multiplies these matrices faster than torch's default library."""
    is_float32 = left.dtype == right.dtype == torch.float32
    return is_float32 and 1 < len(left) < MKL_FROM_ROWS and right.numel() >= 2**16


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == right.dtype == torch.bfloat16 and not HAS_BFLOAT16_PRODUCTS:
        return _matrix_product(left.float(), right.float()).bfloat16()
    if not suits_onednn(left, right):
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


def _keep_freed_pages() -> None:
    """glibc returns each large tensor to the kernel, and the next one faults it in again."""
    trim_threshold, max_mappings = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, -1)
        mallopt(max_mappings, 0)
