"""The model families, as tables from Hugging Face's names and fields to ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """`Architecture` fields that the family decides."""
    from_config: Mapping[str, str] = field(default_factory=dict)
    """`Architecture` fields, each with the config field that holds it."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Config fields whose other values we do not implement."""
    mlp_name: str = "mlp"
    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "attention_output_bias": "attention_bias"}
_EXPERTS = {"experts": "num_local_experts", "experts_per_token": "num_experts_per_tok"}

FAMILIES = {
    "llama": Family(from_config=_ATTENTION_BIAS | {"mlp_bias": "mlp_bias"}),
    "mistral": Family(from_config={"window": "sliding_window"}),
    "qwen2": Family(
        fixed={"qkv_bias": True},
        from_config={"window": "sliding_window", "layer_types": "layer_types"},
    ),
    "qwen3": Family(
        fixed={"qk_norm": True},
        from_config=_ATTENTION_BIAS | {"window": "sliding_window", "layer_types": "layer_types"},
    ),
    "qwen3_moe": Family(
        fixed={"qk_norm": True},
        from_config=_ATTENTION_BIAS
        | _EXPERTS
        | {
            "window": "sliding_window",
            "ffn": "moe_intermediate_size",
            "renormalize_routing": "norm_topk_prob",
        },
        required={"decoder_sparse_step": 1, "mlp_only_layers": []},
    ),
    "mixtral": Family(
        fixed={"renormalize_routing": True},
        from_config=_EXPERTS | {"window": "sliding_window"},
        required={"router_jitter_noise": 0.0},
        mlp_name="block_sparse_moe",
        gate_up_down=("w1", "w3", "w2"),
    ),
}

COMMON_FIELDS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "norm_epsilon": "rms_norm_eps",
    "tied": "tie_word_embeddings",
}

COMMON_REQUIRED = {
    "hidden_act": "silu",
    "quantization_config": None,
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
    "transformers.js_config",
    "transformers_weights",
    "unsloth_fixed",
    "unsloth_version",
    "use_mrope",
}

# The others depend on the sequence's length, which a shared prefix does not have.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
