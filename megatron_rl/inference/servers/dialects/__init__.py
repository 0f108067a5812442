"""The HTTP protocols of vLLM and SGLang, behind the one interface `Dialect`."""

from megatron_rl.inference.servers.dialects.common import (
    ROUTES_FLAG,
    Dialect,
    Origin,
    Rendezvous,
    TensorSpec,
    WeightGroup,
)
from megatron_rl.inference.servers.dialects.sglang import Sglang
from megatron_rl.inference.servers.dialects.vllm import Vllm

__all__ = [
    "DIALECTS",
    "ROUTES_FLAG",
    "Dialect",
    "Origin",
    "Rendezvous",
    "Sglang",
    "TensorSpec",
    "Vllm",
    "WeightGroup",
]

DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "sglang": Sglang()}
