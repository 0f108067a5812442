"""An unsupported field in a model's config is refused, and an unknown one gets a warning."""

import json
import logging

import pytest

from megatron_rl.model.architecture import Architecture
from megatron_rl.runtime.errors import UserError
from tests.support import models


def _read_with(folder, design, **fields):
    """Read the architecture of a design whose config.json has these further fields."""
    (folder / "config.json").write_text(json.dumps(models.config(design).to_dict() | fields))
    return Architecture.read(folder)


@pytest.mark.parametrize(
    ("design", "fields", "named"),
    [
        ("llama", {"model_type": "gemma2"}, "gemma2.*llama, mistral"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act: gelu"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "rope_type: dynamic",
        ),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quant_method: gptq"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
    ],
)
def test_an_unsupported_config_field_is_refused_by_name(design, fields, named, tmp_path):
    with pytest.raises(UserError, match=named):
        _read_with(tmp_path, design, **fields)


def test_only_an_unknown_field_gets_a_warning(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "megatron_rl"):
        for design in models.DESIGNS:
            _read_with(tmp_path, design)
        assert not caplog.messages
        _read_with(tmp_path, "llama", logit_wobble=3)
    assert "logit_wobble" in caplog.text
