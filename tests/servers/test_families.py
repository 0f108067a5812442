"""Real servers load the weights that we send, for each model family that they can run on a CPU.

`test_protocol.py` covers Llama, `test_qwen3.py` covers Qwen3, and `test_replay.py` covers GLM on
SGLang.
"""

import pytest

from tests.servers.processes import ADAPTER_FLAGS, Server
from tests.servers.training import (
    REAL,
    SIZES,
    assert_on_policy,
    config_for,
    has_sent_adapter,
    ratio_errors,
    train,
)
from tests.support import models
from tests.support.ranks import run_ranks

EXPERTS = {"moe_intermediate_size": 64}
LATENT = dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 64) | {
    "kv_lora_rank": 512,
    "rms_norm_eps": 1e-6,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "rope_parameters": models.YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
# These changes make the tiny designs resemble the released models, which the servers expect.
DESIGNS = {
    "qwen3_moe_normed": EXPERTS | {"num_hidden_layers": 2},
    "glm4_moe": EXPERTS,
    "gemma3": {"attention_bias": False, "sliding_window": 64},
    "deepseek_v3": EXPERTS | LATENT | {"attention_bias": False},
}
# CI has time for one dense family and one MoE.
EXTRA = {design: [pytest.mark.extra] for design in ("qwen3_moe_normed", "gemma3")}
CASES = [
    pytest.param(
        *kind.values, design, id=f"{kind.id}-{design}", marks=[*kind.marks, *EXTRA.get(design, [])]
    )
    for kind in REAL
    for design in DESIGNS
    # SGLang has no CPU kernel for DeepSeek's attention, and runs GLM in `test_replay.py`.
    if kind.id != "real_sglang" or design not in ("deepseek_v3", "glm4_moe")
]


@pytest.mark.parametrize(("kind", "design"), CASES)
def test_every_step_is_on_policy_with_either_transport(kind, design, prompts, tmp_path):
    model = models.save(design, tmp_path / "model", **SIZES | DESIGNS[design])
    layout = {"expert": 2} if "moe" in design else {"pipeline": 2}
    with Server(kind, model, tmp_path / "server.log") as server:
        for sync in ("disk", "collective"):
            config = config_for(server, prompts, tmp_path / sync, sync, parallel=layout)
            run_ranks(2, train, config)
            assert_on_policy(config.output_dir)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", REAL[1:])
def test_a_hybrid_with_a_vision_tower_takes_each_kind_of_adapter(kind, prompts, tmp_path):
    """Only vLLM runs this model on a CPU, and only in bfloat16, so the tolerance is wide.

    If the server ignored any one of the adapters, an importance ratio would be off by over 0.3.
    """
    rope = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [3, 3, 2]}
    model = models.save_with_vision(
        "qwen3_5",
        tmp_path / "model",
        **SIZES | dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
        rope_parameters=rope | {"mrope_interleaved": True},
        attention_bias=False,
        tie_word_embeddings=False,
    )
    flags = ["--dtype=bfloat16", "--language-model-only", *ADAPTER_FLAGS[kind]]
    alphas = dict.fromkeys(("in_proj_qkv", "in_proj_z", "out_proj", "up_proj"), 5)
    alphas |= dict.fromkeys(("in_proj_a", "in_proj_b", "q_proj"), 50)
    with Server(kind, model, tmp_path / "server.log", flags=flags) as server:
        for target, alpha in [*alphas.items(), ("no adapter", None)]:
            lora = alpha and {
                "path": models.save_adapter(model, tmp_path / target, [target], alpha)
            }
            settings = {"model": {"dtype": "bfloat16", "lora": lora}, "rollout": {"temperature": 1}}
            config = config_for(server, prompts, tmp_path / target / "run", **settings)
            run_ranks(1, train, config)
            assert has_sent_adapter(config) == bool(lora)
            assert max(ratio_errors(config.output_dir)) < 0.1
