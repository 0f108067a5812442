"""The gpt-oss family: attention with sinks and windows, and experts with a clamped SwiGLU."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megatron_rl.model.families.common import Family, sliding_window_of
from megatron_rl.model.shapes import Activation, Attention, Experts, Layer, Mlp
from megatron_rl.model.storage import Storage


@dataclass(frozen=True)
class _Swish:
    steepness: float

    def __call__(self, gate: Tensor) -> Tensor:
        return gate * (gate * self.steepness).sigmoid()


def _layer(config: Any, number: int) -> Layer:
    bias = config.attention_bias
    window = sliding_window_of(config, number)
    attention = Attention.of(config, qkv_bias=bias, output_bias=bias, window=window, sinks=True)
    activation = Activation(_Swish(config.swiglu_alpha), config.swiglu_limit, offset=1.0)
    expert = Mlp(config.intermediate_size, bias=True, activation=activation)
    count = config.num_local_experts
    per_token = config.num_experts_per_tok
    return Layer(
        attention, Experts(count, per_token, expert, renormalize=True, router_name="router")
    )


def _storage(_config: Any) -> Storage:
    return Storage(stacks_experts=True, transposed=True)


FAMILIES = [
    Family(
        "gpt-oss",
        ("gpt_oss",),
        _layer,
        _storage,
        required=dict.fromkeys(("experts_per_token", "initial_context_length"), ...),
    )
]
