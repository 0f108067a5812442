"""The fused kernels of a GPU run, on a CPU."""

import contextlib
from unittest import mock

import torch

from megatron_rl.model import kernels
from megatron_rl.runtime import fusion


@contextlib.contextmanager
def fused_on_a_cpu(generates_code):
    """Have the runs in this block use the fused functions and their derived backward passes.

    Without `generates_code`, torch traces the same graphs and runs them as they are, which is
    many times faster than compiling them to C++.
    """

    def traced(kernel, function):
        return torch.compile(function, fullgraph=True, dynamic=False, backend="eager")

    compile_kernel = fusion._Kernel._compile if generates_code else traced
    with (
        mock.patch.object(kernels, "_compiles_kernels", return_value=True),
        mock.patch.object(fusion._Kernel, "_compile", compile_kernel),
    ):
        yield
