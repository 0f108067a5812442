"""Speed on a CPU. It acts on the whole process, and none of it carries over to a GPU."""

import contextlib
import ctypes
import warnings
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def tuned_for_cpu() -> Iterator[None]:
    """Send large float32 products to oneDNN, and keep freed memory for reuse."""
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


def _matrix_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """MKL, torch's default, reaches half of oneDNN's speed on AMD processors."""
    is_large = len(left) > 1 and right.numel() >= 2**16
    if is_large and left.dtype == right.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")
    return torch.mm(left, right, out=left.new_empty(0))


def _keep_freed_pages() -> None:
    """glibc returns each large tensor to the kernel, and the next one faults it in again."""
    trim_threshold, max_mappings = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, -1)
        mallopt(max_mappings, 0)
