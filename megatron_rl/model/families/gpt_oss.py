"""gpt-oss: attention with sinks and windows, and experts with biases and a clamped SwiGLU."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megatron_rl.model.families.common import Family, window_of
from megatron_rl.model.shapes import Activation, Attention, Experts, Layer, Mlp
from megatron_rl.model.storage import Storage


@dataclass(frozen=True)
class _Swish:
    steepness: float

    def __call__(self, gate: Tensor) -> Tensor:
        return gate * (gate * self.steepness).sigmoid()


def _layer(config: Any, number: int) -> Layer:
    bias, window = config.attention_bias, window_of(config, number)
    attention = Attention.of(config, qkv_bias=bias, output_bias=bias, window=window, sinks=True)
    # Early Transformers 5 has these two as constants.
    steepness, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    expert = Mlp(config.intermediate_size, True, Activation(_Swish(steepness), limit, offset=1.0))
    count, per_token = config.num_local_experts, config.num_experts_per_tok
    return Layer(attention, Experts(count, per_token, expert, True, router_name="router"))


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
