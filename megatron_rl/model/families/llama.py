"""The Llama family, which includes every model that is published with `model_type: llama`."""

from typing import Any

from megatron_rl.model.families.common import Family
from megatron_rl.model.shapes import Attention, Layer, Mlp


def _layer(config: Any, _number: int) -> Layer:
    bias = config.attention_bias
    attention = Attention.of(config, qkv_bias=bias, output_bias=bias)
    return Layer(attention, Mlp(config.intermediate_size, config.mlp_bias))


FAMILIES = [Family("Llama", ("llama",), _layer, takes_transformer_engine=True)]
