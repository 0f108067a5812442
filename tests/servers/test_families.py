"""Real servers load our names of weights, for each family that they can run on a CPU."""

import pytest

from megatron_rl.inference.servers.dialects import ROUTES_FLAG
from tests.servers.processes import ADAPTER_FLAGS, Server
from tests.servers.training import REAL, SIZES, assert_on_policy, config_for, ratio_errors, train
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
# As in the released models. vLLM ignores the bias of Qwen3's attention's output.
DESIGNS = {
    "qwen3": {"use_sliding_window": False, "attention_bias": False},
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
    if (kind.id, design) != ("real_sglang", "deepseek_v3")  # it has no such attention for a CPU
]


@pytest.mark.parametrize(("kind", "design"), CASES)
def test_after_each_sync_by_each_transport_each_tokens_ratio_is_1(kind, design, prompts, tmp_path):
    model = models.save(design, tmp_path / "model", **SIZES | DESIGNS[design])
    layout = {"expert": 2} if "moe" in design else {"pipeline": 2}
    # Its first layer is dense, and the server reports routes for that too.
    replays = (kind, design) == ("sglang", "glm4_moe")
    with Server(kind, model, tmp_path / "server.log", flags=[ROUTES_FLAG] * replays) as server:
        for sync in ("disk", "collective"):
            settings = {"parallel": layout, "rollout": {"replay_routing": replays}}
            config = config_for(server, prompts, tmp_path / sync, sync, **settings)
            run_ranks(2, train, config)
            assert_on_policy(config.output_dir)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", REAL[1:])
def test_a_hybrid_with_a_vision_tower_takes_each_kind_of_adapter(kind, prompts, tmp_path):
    """On a CPU only vLLM runs it, in bfloat16. Leaving any of these out is off by over 0.3."""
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
        for target, alpha in [*alphas.items(), ("whole", None)]:
            lora = alpha and {
                "path": models.save_adapter(model, tmp_path / target, [target], alpha)
            }
            settings = {"model": {"dtype": "bfloat16", "lora": lora}, "rollout": {"temperature": 1}}
            config = config_for(server, prompts, tmp_path / target / "run", **settings)
            run_ranks(1, train, config)
            sent = config.output_dir / "server_weights" / "adapter_config.json"
            assert sent.exists() == bool(lora)
            assert max(ratio_errors(config.output_dir)) < 0.1
