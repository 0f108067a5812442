"""What a family says about itself, and the readings of a config that several share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_rl.model.shapes import Experts, Layer, Mlp, SigmoidRouting
from megatron_rl.model.storage import Storage

REQUIRED = {
    "hidden_act": "silu",
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "is_causal": True,
}

# Left in real checkpoints by other tools, and without effect on the outputs.
HARMLESS_FIELDS = {
    "auto_map",
    "head_dim",
    "is_llama_config",
    "max_window_layers",
    "quantization_config",
    "transformers.js_config",
    "transformers_weights",
    "unsloth_fixed",
    "unsloth_version",
    "use_mrope",
}


def plain_storage(_config: Any) -> Storage:
    """For a family whose folders use our names as they are."""
    return Storage()


@dataclass(frozen=True)
class Family:
    """Models that Transformers computes with the same code."""

    title: str
    model_types: tuple[str, ...]
    layer: Callable[[Any, int], Layer]
    """From the language model's config and a layer's number."""
    storage: Callable[[Any], Storage] = plain_storage
    """From the folder's whole config."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Config fields whose other values we do not implement. With `...`, any value will do."""
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    centred_norms: bool = False
    """A norm scales by 1 + its weight."""
    scales_embedding: bool = False
    """By the root of the hidden size."""
    takes_transformer_engine: bool = False
    """Whether Megatron's stock layers are all that it needs."""


def window_of(config: Any, layer: int) -> int | None:
    """For a config in which `layer_types` says which layers slide."""
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


def sigmoid_experts(config: Any, layer: int) -> Mlp | Experts:
    """Dense layers first, and then experts with a selection bias and a shared one."""
    if layer < config.first_k_dense_replace:
        return Mlp(config.intermediate_size)
    width, shared = config.moe_intermediate_size, config.n_shared_experts
    return Experts(
        config.n_routed_experts,
        config.num_experts_per_tok,
        Mlp(width),
        config.norm_topk_prob,
        SigmoidRouting(config.n_group, config.topk_group, config.routed_scaling_factor),
        shared=Mlp(width * shared) if shared else None,
    )


def with_multi_token_layers(config: Any) -> Storage:
    """Those are numbered on from the model's own."""
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 1)
    numbers = "|".join(map(str, range(first, first + max(count, 1))))
    return Storage(untrained=rf"model\.layers\.({numbers})\.")
