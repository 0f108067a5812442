"""The promise: no layout, micro-batch size or packing changes the result."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from tests.support import faults
from tests.support.compare import assert_matches_oracle, check_runs
from tests.support.ranks import run_ranks
from tests.support.runs import file_config, train_watched

LAYOUTS = {
    "one rank": (1, {}),
    "DP 3": (3, {}),
    "DP 2, whole optimizer": (2, {"distributed_optimizer": False}),
    "TP 2": (2, {"tensor": 2, "sequence": False}),
    "TP 2 with SP": (2, {"tensor": 2}),
    "PP 2": (2, {"pipeline": 2}),
    "CP 2": (2, {"context": 2}),
    "CP 4": (4, {"context": 4}),
    "TP 2 x PP 2 x DP 2": (8, {"tensor": 2, "pipeline": 2}),
}
every_layout = pytest.mark.parametrize(("ranks", "layout"), LAYOUTS.values(), ids=LAYOUTS)


@every_layout
def test_three_updates_match_the_reference(ranks, layout, tiny_model, rollout_file, tmp_path):
    packings = [(4096, True), (24, True), (1, True), (4096, False), (40, False)]
    configs = [
        file_config(
            tiny_model(),
            rollout_file("single_turn"),
            tmp_path / f"{budget}-{shared}",
            parallel=layout,
            train={"micro_batch_tokens": budget, "share_prefixes": shared},
        )
        for budget, shared in packings
    ]
    shared, *_, unshared, _ = check_runs(ranks, *configs)
    for step, plain in zip(shared.metrics, unshared.metrics, strict=True):
        assert 0 < step["kept_tokens"] < step["trainable_tokens"]
        assert step["grad_norm"] > configs[0].optimizer.clip_grad
        assert step["computed_tokens"] < plain["computed_tokens"]


@every_layout
def test_empty_shards_ranks_and_steps(ranks, layout, tiny_model, rollout_file, tmp_path):
    config = file_config(tiny_model(), rollout_file("sparse"), tmp_path, parallel=layout)
    (history,) = check_runs(ranks, config)
    one_token, filtered, masked, _ = history.metrics
    assert one_token["kept_tokens"] == 1
    assert filtered["computed_tokens"] == 0
    assert masked["trainable_tokens"] > masked["kept_tokens"] == 0
    for step in (filtered, masked):
        assert (step["loss"], step["grad_norm"], step["skipped_updates"]) == (0, 0, 1)


SCALE = {
    "7 layers on PP 3": ("llama3", 3, {"pipeline": 3}),
    "PP 2 x VPP 2": ("llama3", 2, {"pipeline": 2, "virtual_pipeline": 2}),
    "PP 3 x VPP 2": ("llama3", 3, {"pipeline": 3, "virtual_pipeline": 2}),
    "one KV head on TP 2": ("one_kv_head", 2, {"tensor": 2}),
    "one KV head on TP 4": ("qwen3", 4, {"tensor": 4, "sequence": False}),
    "selective recompute": ("mistral", 2, {"context": 2, "recompute": "selective"}),
    "full recompute": ("qwen2", 2, {"tensor": 2, "recompute": "full"}),
    "EP 2": ("mixtral", 2, {"expert": 2}),
    "EP 2 x DP 2, whole optimizer": ("qwen3_moe", 4, {"expert": 2, "distributed_optimizer": False}),
    "EP 4 over DP 2 x CP 2": ("qwen3_moe", 4, {"expert": 4, "context": 2}),
    "TP 2 x CP 2 x DP 2": ("one_kv_head", 8, {"tensor": 2, "context": 2, "recompute": "selective"}),
    "TP 2 x PP 2 x VPP 2 x CP 2 x EP 2": (
        "qwen3_moe_normed",
        8,
        {
            "tensor": 2,
            "pipeline": 2,
            "virtual_pipeline": 2,
            "context": 2,
            "expert": 2,
            "recompute": "full",
        },
    ),
}


@pytest.mark.parametrize(("model", "ranks", "layout"), SCALE.values(), ids=SCALE)
def test_every_other_parallelism(model, ranks, layout, tiny_model, rollout_file, tmp_path):
    configs = [
        file_config(
            tiny_model(model),
            rollout_file(kind, model),
            tmp_path / kind,
            parallel=layout,
            train={"micro_batch_tokens": 32},
        )
        for kind in ("single_turn", "sparse")
    ]
    check_runs(ranks, *configs)


def _train_with(fault, config):
    with fault():
        return train_watched(config)


@pytest.mark.parametrize("fault", faults.ALL)
def test_the_comparison_catches_a_planted_fault(fault, tiny_model, rollout_file, tmp_path):
    config = file_config(
        tiny_model(), rollout_file("single_turn"), tmp_path, parallel={"tensor": 2}
    )
    (history,) = run_ranks(2, _train_with, fault, config)[0]
    with pytest.raises(AssertionError, match="gradients of update"):
        assert_matches_oracle(history, config)


@pytest.mark.parametrize("distributed", [True, False])
def test_bfloat16_keeps_float32_master_weights(distributed, tiny_model, rollout_file, tmp_path):
    """Each update is too small to move a bfloat16 weight near 1, and their sum is not."""
    settings = functools.partial(
        file_config,
        tiny_model(),
        rollout_file("single_turn"),
        off_policy_correction={},
        optimizer={"lr": 1e-3, "weight_decay": 0, "eps": 1e-8},
        train={"steps": 24},
        parallel={"tensor": 2, "distributed_optimizer": distributed},
    )
    low_config = settings(tmp_path / "low", model={"dtype": "bfloat16"})
    low, full = run_ranks(4, train_watched, low_config, settings(tmp_path / "full"))[0]
    assert low.metrics[0]["grad_norm"] == pytest.approx(full.metrics[0]["grad_norm"], rel=0.03)
    name = "model.norm.weight"
    assert low.weights[name].dtype == torch.bfloat16
    start = load_file(tiny_model() / "model.safetensors")[name]
    moved_low, moved_full = (
        low.weights[name].float() - start.bfloat16().float(),
        full.weights[name] - start,
    )
    assert torch.cosine_similarity(moved_low, moved_full, dim=0) > 0.9
