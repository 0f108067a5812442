"""Run Transformer Engine's real Python layer on a CPU, for `make test-te`.

Its modules, autograd functions, collectives and optimizer run as they are. Only its compiled
kernels are replaced, by `transformer_engine_kernels.py`.
"""

import importlib
import importlib.util
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support import transformer_engine_kernels

IS_ASKED_FOR = os.environ.get("TRANSFORMER_ENGINE_ON_CPU") == "1"
H100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="H100")


def install_if_asked():
    """Make Transformer Engine work on this process's CPU, if TRANSFORMER_ENGINE_ON_CPU is 1.

    Call this before Megatron is imported.
    """
    if not IS_ASKED_FOR:
        return
    assert "megatron.core" not in sys.modules, "Megatron has already looked for Transformer Engine"
    sys.modules["transformer_engine_torch"] = transformer_engine_kernels
    _import_without_libraries()
    _redirect_cuda_to_the_cpu()

    from megatron_rl.model import kernels
    from megatron_rl.parallel.cpu import adapt_megatron_to_cpu

    adapt_megatron_to_cpu()
    kernels._transformer_engine_problem = lambda: None


def _import_without_libraries():
    # With this variable, `transformer_engine.common` does not load the CUDA libraries.
    with mock.patch.dict(os.environ, NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0"):
        # Importing the package would go straight on to load the compiled module. So the package is
        # first registered without being run, and its loader is switched off.
        spec = importlib.util.find_spec("transformer_engine")
        package = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = package
        common = importlib.import_module("transformer_engine.common")
        common.load_framework_extension = lambda framework: None
        importlib.import_module("transformer_engine.pytorch")
        spec.loader.exec_module(package)


def _redirect_cuda_to_the_cpu():
    from megatron_rl.parallel.cpu import torch_with_cuda_on_the_cpu

    stand_in = torch_with_cuda_on_the_cpu()
    stand_in.cuda.is_available = lambda: True
    stand_in.cuda.get_device_properties = lambda device: H100
    stand_in.cuda.get_device_capability = lambda device=None: (H100.major, H100.minor)
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine.") and vars(module).get("torch") is torch:
            module.torch = stand_in

    def is_cuda(tensor):
        """Return true only to Transformer Engine, whose layers refuse tensors on a CPU."""
        return sys._getframe(1).f_globals["__name__"].startswith("transformer_engine.")

    def to(tensor, *args, **kwargs):
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return torch._C.TensorBase.to(tensor, *args, **kwargs)

    torch.Tensor.to = to
    torch.Tensor.is_cuda = property(is_cuda)
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
