"""Run Megatron-Core on CPUs, over gloo. Nothing here acts on a machine with a GPU.

Megatron's modules get a stand-in for their global `torch` in which CUDA means the CPU.
Other libraries keep the real one.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

# Imported before patching, since `megatron.core` itself loads them late or not at all.
_MODULES = (
    "dist_checkpointing.strategies.torch",
    "models.gpt.gpt_layer_specs",
    "optimizer",
    "pipeline_parallel.schedules",
    "transformer.moe.moe_layer",
)
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")


@functools.cache
def adapt_megatron_to_cpu() -> None:
    """Make Megatron-Core work without a GPU. Call it before building a model."""
    if torch.cuda.is_available():
        return
    for name in _MODULES:
        importlib.import_module(f"megatron.core.{name}")
    stand_in = torch_with_cuda_on_the_cpu()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core"):
            if vars(module).get("torch") is torch:
                vars(module)["torch"] = stand_in
            _undo_compilation(module)

    from megatron.core.optimizer import clip_grads
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = _l2_norm, _scale_in_place
    _for_megatron_only("cuda", lambda tensor, *_, **__: tensor)
    _for_megatron_only("record_stream", lambda *_: None)
    _for_megatron_only("type", _cuda_type_name)


class _Overlay:
    """A module with a few attributes replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Idle(contextlib.nullcontext[None]):
    """A stream or an event: on a CPU, work is done by the time its call returns."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> type["_Idle"]:
        return _Idle


def torch_with_cuda_on_the_cpu() -> _Overlay:
    idle = ("Event", "Stream", "current_stream", "default_stream", "stream", "synchronize")
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: "cpu",
        manual_seed=torch.manual_seed,
        get_rng_state=torch.get_rng_state,
        is_current_stream_capturing=lambda: False,
        **dict.fromkeys(idle, _Idle),
    )
    distributed = _Overlay(
        torch.distributed, all_gather=_all_gather, all_to_all_single=_all_to_all_single
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}
    return _Overlay(torch, cuda=cuda, distributed=distributed, **factories)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _all_gather(
    outputs: list[torch.Tensor], own: torch.Tensor, group: Any = None, **kwargs: Any
) -> Any:
    """gloo gathers only equal sizes, and experts get unequal numbers of tokens."""
    if all(output.shape == own.shape for output in outputs):
        return torch.distributed.all_gather(outputs, own, group, **kwargs)
    outputs[group.rank()].copy_(own)
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)
    return None


def _all_to_all_single(*args: Any, **kwargs: Any) -> Any:
    for name in ("output_split_sizes", "input_split_sizes"):
        if kwargs.get(name) is not None:
            kwargs[name] = [int(size) for size in kwargs[name]]
    return torch.distributed.all_to_all_single(*args, **kwargs)


def _undo_compilation(owner: Any) -> None:
    """Megatron's fused functions would each take seconds to compile, for every new shape."""
    for name, value in list(vars(owner).items()):
        if isinstance(value, type) and isinstance(owner, ModuleType):
            if value.__module__ == owner.__name__:
                _undo_compilation(value)
        elif callable(value) and "_torchdynamo_orig_callable" in getattr(value, "__dict__", ()):
            setattr(owner, name, value._torchdynamo_orig_callable)


def _for_megatron_only(method: str, replacement: Callable[..., Any]) -> None:
    original = getattr(torch.Tensor, method)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (replacement if caller.startswith("megatron.core") else original)(*args, **kwargs)

    setattr(torch.Tensor, method, dispatch)


def _cuda_type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _l2_norm(_: int, __: Any, tensor_lists: list[list[torch.Tensor]], *___: Any) -> Any:
    """torch.norm adds float32 squares one by one on a CPU, and drifts on a large tensor."""
    pieces = (piece for tensor in tensor_lists[0] for piece in tensor.reshape(-1).split(2**18))
    squares = torch.stack([piece.square().sum() for piece in pieces])
    return squares.double().sum().sqrt().float().reshape(1), None


def _scale_in_place(_: int, __: Any, tensor_lists: list[list[torch.Tensor]], scale: float) -> None:
    for tensor in tensor_lists[1]:
        tensor.mul_(scale)
