"""The GLM-4.5 family, which has RoPE on half of each head, and sigmoid-routed experts."""

from typing import Any

from megatron_rl.model.families.common import Family, sigmoid_experts, storage_with_mtp_layers
from megatron_rl.model.shapes import Attention, Layer


def _layer(config: Any, number: int) -> Layer:
    attention = Attention.of(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
    return Layer(attention, sigmoid_experts(config, number))


FAMILIES = [
    Family(
        "GLM-4.5",
        ("glm4_moe",),
        _layer,
        storage_with_mtp_layers,
        required={"partial_rotary_factor": ...},
    )
]
