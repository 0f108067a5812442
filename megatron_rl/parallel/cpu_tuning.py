"""Speed on a CPU. It acts on the whole process, and none of it carries over to a GPU."""

import contextlib
import ctypes
import warnings
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import Tensor

# MKL, torch's default, leaves out AVX-512 on AMD processors, and oneDNN is then twice as fast.
# Otherwise oneDNN is ahead only up to about this many rows.
MKL_FROM_ROWS = float("inf") if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64


@contextlib.contextmanager
def tuned_for_cpu() -> Iterator[None]:
    """Send each float32 product to the faster library, and keep freed memory for reuse."""
    if torch.cuda.is_available() or not torch.backends.mkldnn.is_available():
        yield
        return
    _keep_freed_pages()
    _fuse_gradient_accumulation()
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
    if _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")
    return torch.mm(left, right, out=left.new_empty(0))


def _fuse_gradient_accumulation() -> None:
    """Stand in for Apex's kernel, which adds a weight's gradient straight into DDP's buffer."""
    from megatron.core.tensor_parallel import layers

    def accumulate(inputs: Tensor, d_output: Tensor, total: Tensor) -> None:
        left, right = d_output.flatten(0, -2).t(), inputs.flatten(0, -2)
        if right.dtype == total.dtype and not _suits_onednn(left, right):
            total.addmm_(left, right)
        else:
            total += left @ right

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
    layers._grad_accum_fusion_available = True


def _keep_freed_pages() -> None:
    """glibc returns each large tensor to the kernel, and the next one faults it in again."""
    trim_threshold, max_mappings = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, -1)
        mallopt(max_mappings, 0)
