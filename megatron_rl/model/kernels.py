"""The choice of layers: Transformer Engine's, else torch's with Apex's norm, else torch's."""

import importlib
from dataclasses import dataclass

import torch

from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.delta_rule import uses_fla


@dataclass(frozen=True)
class Kernels:
    """Which implementations a run uses, given its device, its model and what is installed."""

    dtype: torch.dtype
    transformer_engine: bool
    apex: bool
    thd_attention: bool
    is_recurrent: bool = False

    @classmethod
    def choose(cls, config: Config, model: Architecture) -> "Kernels":
        gpu = torch.cuda.is_available()
        dtype = {"auto": "bfloat16" if gpu else "float32"}.get(
            config.model.dtype, config.model.dtype
        )
        # Transformer Engine hides the input of a linear layer, which an adapter needs.
        is_stock = model.family.takes_transformer_engine and config.model.lora is None
        engine = gpu and is_stock and _importable("transformer_engine.pytorch")
        # TE's fused THD kernels take only 16-bit inputs, and split a context in their own way.
        plain = not config.train.share_prefixes and config.parallel.context == 1
        slides = any(attention.window for attention in model.attentions.values())
        takes_apex = gpu and not engine and not model.family.centred_norms
        return cls(
            dtype=getattr(torch, dtype),
            transformer_engine=engine,
            # The compiled extension, which the unrelated `apex` on PyPI does not have.
            apex=takes_apex and _importable("fused_layer_norm_cuda"),
            thd_attention=engine and plain and dtype == "bfloat16" and not slides,
            is_recurrent=len(model.attentions) < len(model.layers),
        )

    def __str__(self) -> str:
        layers = "torch layers with Apex's norm" if self.apex else "torch layers"
        attention = "FlexAttention" if torch.cuda.is_available() else "blockwise SDPA"
        delta_rule = "FLA's delta rule" if uses_fla(self.dtype) else "torch's delta rule"
        return ", ".join(
            [
                str(self.dtype).removeprefix("torch."),
                "Transformer Engine layers" if self.transformer_engine else layers,
                "Transformer Engine THD attention" if self.thd_attention else attention,
                *[delta_rule] * self.is_recurrent,
            ]
        )


def _importable(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True
