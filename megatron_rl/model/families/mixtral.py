"""The Mixtral family: Mistral's attention, and experts whose matrices are named w1, w3 and w2."""

from typing import Any

from megatron_rl.model.families.common import Family
from megatron_rl.model.shapes import Attention, Experts, Layer, Mlp
from megatron_rl.model.storage import Storage

GATE_UP_DOWN = ("w1", "w3", "w2")


def _layer(config: Any, _number: int) -> Layer:
    expert = Mlp(config.intermediate_size, names=GATE_UP_DOWN)
    experts = Experts(
        config.num_local_experts, config.num_experts_per_tok, expert, renormalize=True
    )
    return Layer(Attention.of(config, window=config.sliding_window), experts)


def _storage(_config: Any) -> Storage:
    return Storage(mlp_name="block_sparse_moe", expert_names=GATE_UP_DOWN)


FAMILIES = [
    Family(
        "Mixtral",
        ("mixtral",),
        _layer,
        _storage,
        required={"router_jitter_noise": 0.0},
        takes_transformer_engine=True,
    )
]
