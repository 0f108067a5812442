"""The Mistral family, in which all layers may have a sliding window."""

from typing import Any

from megatron_rl.model.families.common import Family
from megatron_rl.model.shapes import Attention, Layer, Mlp


def _layer(config: Any, _number: int) -> Layer:
    return Layer(Attention.of(config, window=config.sliding_window), Mlp(config.intermediate_size))


FAMILIES = [Family("Mistral", ("mistral",), _layer, takes_transformer_engine=True)]
