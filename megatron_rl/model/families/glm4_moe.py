"""GLM-4.5 and its successors: RoPE on half of each head, and sigmoid-routed experts."""

from typing import Any

from megatron_rl.model.families.common import Family, sigmoid_experts, with_multi_token_layers
from megatron_rl.model.shapes import Attention, Layer


def _layer(config: Any, number: int) -> Layer:
    attention = Attention.of(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
    return Layer(attention, sigmoid_experts(config, number))


FAMILIES = [
    Family(
        "GLM-4.5",
        ("glm4_moe",),
        _layer,
        with_multi_token_layers,
        required={"partial_rotary_factor": ...},
    )
]
