"""Runs in float32 over NCCL match the float64 reference. Ranks share a GPU if they have to."""

import numpy as np
import pytest

from tests.support import rollouts
from tests.support.compare import assert_matches_oracle, check_runs
from tests.support.own_loops import ABSENT_METRICS, accumulate, groups_with_advantages, run_script
from tests.support.runs import OPTIMIZER, file_config, merge
from tests.support.trunks import check_with_trunks

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_tf32")]

PPO = {"advantage": {"estimator": "gae"}, "critic": {"optimizer": OPTIMIZER}}
# With the usual four groups a step, Nemotron's third gradient is so ill-conditioned that even
# Transformers misses it by 2e-5 in float32.
SMALLER_STEPS = {"rollout": {"groups_per_step": 3}}
# Each entry gives a number of ranks, and the runs that they make: a model design and its settings.
CASES = {
    "one rank": (1, [("llama", {}), ("llama", PPO | {"loss": {"kl_coef": 0.1}})]),
    "DP, offload, PP": (
        2,
        [
            ("llama", {}),
            ("llama", {"optimizer": {"offload": True}}),
            ("llama", {"parallel": {"pipeline": 2}}),
        ],
    ),
    "TP": (2, [("qwen2", {"parallel": {"tensor": 2, "recompute": "full"}})]),
    "CP": (2, [("mistral", {"parallel": {"context": 2}})]),
    "EP": (2, [("mixtral", {"parallel": {"expert": 2}})]),
    "VPP": (2, [("llama3", {"parallel": {"pipeline": 2, "virtual_pipeline": 2}})]),
    "DeltaNet, CP": (2, [("qwen3_5_moe", {"parallel": {"context": 2, "expert": 2}})]),
    "latent attention, TP": (2, [("deepseek_v3", {"parallel": {"tensor": 2}})]),
    "indexers, n-grams and streams": (2, [("qwen4_moe", {"parallel": {"tensor": 2}})]),
    "a shared indexer, PP": (2, [("glm_moe_dsa", {"parallel": {"pipeline": 2}})]),
    "Mamba-2, CP": (2, [("nemotron_h_moe", {"parallel": {"context": 2}} | SMALLER_STEPS)]),
    "reused keys, PP": (2, [("gemma4", {"parallel": {"pipeline": 2}})]),
    "sinks": (1, [("gpt_oss", {})]),
    "LoRA, TP": (2, [("gemma3", {"parallel": {"tensor": 2}, "model": {"lora": {"rank": 3}}})]),
}


@pytest.mark.parametrize(("ranks", "runs"), CASES.values(), ids=CASES)
def test_every_update_matches_the_reference(ranks, runs, tiny_model, rollout_file, tmp_path):
    configs = [
        file_config(
            tiny_model(design),
            rollout_file("single_turn", design),
            tmp_path / str(number),
            train={"micro_batch_tokens": 64},
            **merge(changes, {"model": {"dtype": "float32"}}),
        )
        for number, (design, changes) in enumerate(runs)
    ]
    check_runs(ranks, *configs, gpu=True, deadline=400)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("idefics3", {}), ("gemma3", {"context": 2}), ("qwen3_vl", {"pipeline": 2})],
)
def test_a_trained_tower_matches_the_reference(name, layout, image_config):
    config = image_config(name, "trained", parallel=layout, model={"dtype": "float32"})
    check_runs(2, config, gpu=True, deadline=400)


@pytest.mark.parametrize(
    ("design", "layout"),
    [("llama", {"pipeline": 2}), ("qwen4_moe", {"tensor": 2, "recompute": "full"})],
)
def test_a_trunk_matches_the_reference(design, layout, tiny_model, tmp_path):
    """The prompt is long, because a GPU pads each micro-batch to at least 256 positions."""
    rng = np.random.default_rng(0)
    prompt, *responses = (rng.integers(90, size=size).tolist() for size in [400] + [60] * 8)
    rows = [
        {"group_id": 0, "prompt_ids": prompt, "response_ids": response, "reward": rng.random()}
        for response in responses
    ]
    config = file_config(
        tiny_model(design),
        rollouts.write(tmp_path / "rollouts.jsonl", rows),
        tmp_path / "run",
        model={"dtype": "float32"},
        rollout={"groups_per_step": 1},
        off_policy_correction={},
        parallel=layout,
        train={"micro_batch_tokens": 512},
    )
    check_with_trunks(2, config, gpu=True, deadline=400)


def test_a_trainers_calls_match_the_reference(tiny_model, rollout_file, tmp_path):
    """Unlike in `train`, the replicas reduce their gradients only after the last backward pass."""
    model = {"dtype": "float32"}
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path, model=model)
    groups = groups_with_advantages(config)
    history = run_script(2, accumulate, config, groups, gpu=True, deadline=400)
    assert_matches_oracle(history, config, ABSENT_METRICS)
