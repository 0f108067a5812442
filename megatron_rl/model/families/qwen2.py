"""The Qwen2 and Qwen2.5 family, whose query, key and value projections have biases."""

from typing import Any

from megatron_rl.model.families.common import Family, sliding_window_of
from megatron_rl.model.shapes import Attention, Layer, Mlp


def _layer(config: Any, number: int) -> Layer:
    attention = Attention.of(config, qkv_bias=True, window=sliding_window_of(config, number))
    return Layer(attention, Mlp(config.intermediate_size))


FAMILIES = [Family("Qwen2, Qwen2.5", ("qwen2",), _layer, takes_transformer_engine=True)]
