"""Use on a CPU the fused kernels that a run normally uses only on a GPU."""

import contextlib
from unittest import mock

import torch

from megatron_rl.model import kernels
from megatron_rl.runtime import fusion


@contextlib.contextmanager
def fused_on_a_cpu(generates_code):
    """Make the runs in this block use the fused functions and their derived backward passes.

    Args:
        generates_code: Whether to compile the kernels to C++. If not, torch traces the same graphs
            and runs them operator by operator, which starts many times faster.
    """

    def traced(kernel, function):
        return torch.compile(function, fullgraph=True, dynamic=False, backend="eager")

    compile_kernel = fusion._Kernel._compile if generates_code else traced
    with (
        mock.patch.object(kernels, "_compiles_kernels", return_value=True),
        mock.patch.object(fusion._Kernel, "_compile", compile_kernel),
    ):
        yield
