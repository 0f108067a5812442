"""The fused kernels of a GPU run, on a CPU."""

import contextlib
import functools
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
    traced = functools.partial(torch.compile, fullgraph=True, dynamic=False, backend="eager")
    with (
        mock.patch.object(kernels, "_compiles_kernels", return_value=True),
        mock.patch.object(fusion, "_compile", fusion._compile if generates_code else traced),
    ):
        yield
