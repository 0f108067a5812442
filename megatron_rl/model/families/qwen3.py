"""The Qwen3 families, dense and MoE, whose queries and keys have RMS norms."""

from typing import Any

from megatron_rl.model.families.common import PROJECTIONS, Family, sliding_window_of
from megatron_rl.model.shapes import Attention, Experts, Layer, Mlp


def _attention(config: Any, window: int | None) -> Attention:
    bias = config.attention_bias
    return Attention.of(config, qk_norm=True, qkv_bias=bias, output_bias=bias, window=window)


def _dense_layer(config: Any, number: int) -> Layer:
    return Layer(
        _attention(config, sliding_window_of(config, number)), Mlp(config.intermediate_size)
    )


def _moe_layer(config: Any, _number: int) -> Layer:
    expert = Mlp(config.moe_intermediate_size)
    experts = Experts(
        config.num_local_experts, config.num_experts_per_tok, expert, config.norm_topk_prob
    )
    return Layer(_attention(config, config.sliding_window), experts)


FAMILIES = [
    Family(
        "Qwen3", ("qwen3",), _dense_layer, takes_transformer_engine=True, fp8_matrices=PROJECTIONS
    ),
    Family(
        "Qwen3 MoE",
        ("qwen3_moe",),
        _moe_layer,
        required={"decoder_sparse_step": 1, "mlp_only_layers": []},
        takes_transformer_engine=True,
        fp8_matrices=PROJECTIONS,
    ),
]
