"""Choose a run's dtype, and between Transformer Engine's layers and this project's torch layers."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch

from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.ops.recurrence import uses_fla
from megatron_rl.model.protocols import Recurrent
from megatron_rl.runtime.errors import UserError


@dataclass(frozen=True)
class Kernels:
    """The dtype and the kernel implementations that a run uses on this machine."""

    dtype: torch.dtype
    transformer_engine: bool
    thd_attention: bool
    """`thd_attention` selects Transformer Engine's attention for packed, unshared sequences."""
    recurrence: str | None = None
    """`recurrence` names what the model's recurrent layers compute, if it has any."""
    fused: bool = False
    """`fused` says that functions with the `fused` decorator are compiled by `torch.compile`."""

    @classmethod
    def choose(cls, config: Config, model: Architecture) -> "Kernels":
        """Resolve `model.dtype` and `model.kernels` for this machine and this model.

        Raises:
            UserError: Transformer Engine was asked for, and cannot be used.
        """
        dtype = config.model.dtype
        if dtype == "auto":
            dtype = "bfloat16" if torch.cuda.is_available() else "float32"
        uses_engine = _uses_transformer_engine(config, model)
        # Transformer Engine's kernels for packed sequences (THD) take only 16-bit inputs, know no
        # shared prefixes, and split a sequence over context-parallel ranks differently from us.
        is_plain_packing = not config.train.share_prefixes and config.parallel.context == 1
        has_window = any(attention.window for attention in model.attentions.values())
        mixers: list[Any] = [layer.mixer for layer in model.layers]
        return cls(
            dtype=getattr(torch, dtype),
            transformer_engine=uses_engine,
            thd_attention=uses_engine
            and is_plain_packing
            and dtype == "bfloat16"
            and not has_window,
            recurrence=next(
                (mixer.recurrence for mixer in mixers if isinstance(mixer, Recurrent)), None
            ),
            fused=_compiles_kernels(),
        )

    def __str__(self) -> str:
        attention = "FlexAttention" if torch.cuda.is_available() else "blockwise SDPA"
        layers = "fused torch layers" if self.fused else "torch layers"
        parts = [
            str(self.dtype).removeprefix("torch."),
            "Transformer Engine layers" if self.transformer_engine else layers,
            "Transformer Engine THD attention" if self.thd_attention else attention,
        ]
        if self.recurrence:
            library = "FLA" if uses_fla(self.recurrence, self.dtype) else "torch"
            parts.append(f"{library}'s {self.recurrence}")
        return ", ".join(parts)


def may_use_transformer_engine(config: Config, model: Architecture) -> bool:
    """Return whether this run would use Transformer Engine on a machine that has it."""
    return config.model.kernels != "torch" and not _unsupported_by_transformer_engine(config, model)


def _compiles_kernels() -> bool:
    """Return whether to compile fused functions, which pays only on a GPU.

    On a CPU, compiling would take longer than it saves, and would need a C++ compiler.
    """
    return torch.cuda.is_available()


def check_kernels_suit_model(config: Config, model: Architecture) -> None:
    """Raise a `UserError` if `model.kernels` asks for layers that cannot compute this model.

    The check ignores this machine's devices and packages, so a dry run can make it anywhere.
    """
    _refuse_if_asked_for(config, _unsupported_by_transformer_engine(config, model))


def _uses_transformer_engine(config: Config, model: Architecture) -> bool:
    if config.model.kernels == "torch":
        return False
    obstacle = _unsupported_by_transformer_engine(config, model) or _transformer_engine_problem()
    _refuse_if_asked_for(config, obstacle)
    return obstacle is None


def _refuse_if_asked_for(config: Config, obstacle: str | None) -> None:
    if obstacle and config.model.kernels == "transformer_engine":
        raise UserError(
            f"model.kernels is transformer_engine, but {obstacle}. Set it to torch or auto"
        )


def _unsupported_by_transformer_engine(config: Config, model: Architecture) -> str | None:
    if not model.family.takes_transformer_engine:
        return f"{model.family.title} has layers that Transformer Engine lacks"
    if config.model.lora is not None:
        return "LoRA needs the input of each linear layer, which Transformer Engine hides"
    return None


def _transformer_engine_problem() -> str | None:
    """Return why Transformer Engine cannot run on this machine, or None if it can."""
    if not torch.cuda.is_available():
        return "Transformer Engine needs a GPU, and this machine has none"
    try:
        importlib.import_module("transformer_engine.pytorch")
    except ImportError as error:
        return f"Transformer Engine is not installed ({error})"
    return None
