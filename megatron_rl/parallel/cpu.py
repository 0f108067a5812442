"""Make Megatron-Core, which assumes CUDA, run on CPUs over gloo.

In each of Megatron's modules, the global name `torch` is replaced by a proxy for which CUDA means
the CPU. Other libraries keep the real module. Nothing is patched on a machine that has a GPU.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

# These are imported before patching, since `megatron.core` loads them late or not at all.
_LATE_MODULES = (
    "dist_checkpointing.strategies.torch",
    "models.gpt.gpt_layer_specs",
    "optimizer",
    "pipeline_parallel.schedules",
    "transformer.moe.moe_layer",
)
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")


@functools.cache
def adapt_megatron_to_cpu() -> None:
    """Patch Megatron-Core so that it runs on a machine without a GPU.

    Call it before you build a Megatron model of your own. `megatron_rl.train` calls it for you.
    The patches last for the life of the process. The call does nothing if CUDA is available, or if
    it has been made before.

    Example:
        megatron_rl.adapt_megatron_to_cpu()
        torch.distributed.init_process_group("gloo")
        megatron.core.parallel_state.initialize_model_parallel()
    """
    if torch.cuda.is_available():
        return
    for name in _LATE_MODULES:
        importlib.import_module(f"megatron.core.{name}")
    proxy = torch_with_cuda_on_the_cpu()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core"):
            if vars(module).get("torch") is torch:
                vars(module)["torch"] = proxy
            _undo_compilation(module)

    from megatron.core.optimizer import clip_grads
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    clip_grads.l2_norm_impl = _l2_norm
    clip_grads.multi_tensor_scale_impl = _scale_in_place
    _patch_tensor_method("cuda", lambda tensor, *_, **__: tensor)
    _patch_tensor_method("record_stream", lambda *_: None)
    _patch_tensor_method("type", _cuda_type_name)


class _ModuleProxy:
    """A proxy for a module, in which some attributes are replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _NoOpStream(contextlib.nullcontext[None]):
    """A CUDA stream or event whose methods do nothing, since work on a CPU is synchronous."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> type["_NoOpStream"]:
        return _NoOpStream


def torch_with_cuda_on_the_cpu() -> _ModuleProxy:
    """Return a proxy for the `torch` module in which requests for CUDA are served by the CPU.

    Tensors asked for on CUDA are created on the CPU, streams and events do nothing, and two
    collectives accept arguments that gloo would refuse.
    """
    no_ops = ("Event", "Stream", "current_stream", "default_stream", "stream", "synchronize")
    cuda = _ModuleProxy(
        torch.cuda,
        current_device=lambda: "cpu",
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=torch.get_rng_state,
        is_current_stream_capturing=lambda: False,
        **dict.fromkeys(no_ops, _NoOpStream),
    )
    distributed = _ModuleProxy(
        torch.distributed, all_gather=_all_gather, all_to_all_single=_all_to_all_single
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}
    return _ModuleProxy(torch, cuda=cuda, distributed=distributed, **factories)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a function such as `torch.zeros`, so that it ignores CUDA devices and `pin_memory`."""

    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _all_gather(
    outputs: list[torch.Tensor], local: torch.Tensor, group: Any = None, **kwargs: Any
) -> Any:
    """All-gather tensors whose sizes may differ, as experts' inputs do. gloo needs equal sizes."""
    if all(output.shape == local.shape for output in outputs):
        return torch.distributed.all_gather(outputs, local, group, **kwargs)
    outputs[group.rank()].copy_(local)
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)
    return None


def _all_to_all_single(*args: Any, **kwargs: Any) -> Any:
    """Call torch's function of this name, with split sizes converted from arrays to lists."""
    for name in ("output_split_sizes", "input_split_sizes"):
        if kwargs.get(name) is not None:
            kwargs[name] = [int(size) for size in kwargs[name]]
    return torch.distributed.all_to_all_single(*args, **kwargs)


def _undo_compilation(owner: Any) -> None:
    """Replace the `torch.compile`d functions of a module, and of its classes, by their originals.

    On a CPU each would take seconds to compile, again for every new shape.
    """
    for name, value in list(vars(owner).items()):
        if isinstance(value, type) and isinstance(owner, ModuleType):
            if value.__module__ == owner.__name__:
                _undo_compilation(value)
        elif callable(value) and "_torchdynamo_orig_callable" in getattr(value, "__dict__", ()):
            setattr(owner, name, value._torchdynamo_orig_callable)


def _patch_tensor_method(method: str, replacement: Callable[..., Any]) -> None:
    """Replace a method of `torch.Tensor`, but only for calls that come from Megatron's modules."""
    original = getattr(torch.Tensor, method)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (replacement if caller.startswith("megatron.core") else original)(*args, **kwargs)

    setattr(torch.Tensor, method, dispatch)


def _cuda_type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return `tensor.type()` as it would be on CUDA, since Megatron asserts on that name."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _l2_norm(_: int, __: Any, tensor_lists: list[list[torch.Tensor]], *___: Any) -> Any:
    """Return the L2 norm of `tensor_lists[0]`, with the signature of Apex's multi-tensor kernel.

    On a CPU, `torch.norm` adds float32 squares one by one, which is inaccurate for a large tensor.
    """
    pieces = (piece for tensor in tensor_lists[0] for piece in tensor.reshape(-1).split(2**18))
    squares = torch.stack([piece.square().sum() for piece in pieces])
    return squares.double().sum().sqrt().float().reshape(1), None


def _scale_in_place(_: int, __: Any, tensor_lists: list[list[torch.Tensor]], scale: float) -> None:
    """Scale `tensor_lists[1]`, with the signature of Apex's multi-tensor kernel."""
    for tensor in tensor_lists[1]:
        tensor.mul_(scale)
