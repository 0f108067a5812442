"""On a GPU, the embedded engine samples with the same probabilities that the trainer computes."""

import pytest

from tests.support.ranks import run_ranks
from tests.support.runs import sampling_config, train_watched

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_tf32")]


@pytest.mark.parametrize(
    ("design", "ranks", "rollout"),
    [
        ("llama", 1, {}),
        ("qwen3_5", 1, {}),
        ("qwen3_moe", 2, {"top_p": 0.9, "top_k": 40, "replay_routing": True}),
    ],
)
def test_every_importance_ratio_is_1_after_each_update(
    design, ranks, rollout, tiny_model, prompts, tmp_path
):
    config = sampling_config(
        tiny_model(design),
        prompts,
        tmp_path,
        model={"dtype": "float32"},
        rollout=rollout,
        parallel={"expert": ranks},
        distillation={"teacher": str(tiny_model("mistral"))},
    )
    (history,) = run_ranks(ranks, train_watched, config, gpu=True, deadline=400)[0]
    assert len(history.gradients) == 3
    for step in history.metrics:
        print(step["is_ratio_min"], step["is_ratio_max"])
        assert (step["is_ratio_min"], step["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-4)
        assert step["distillation/kl"] > 0
        assert step.get("routing_mismatch_ratio", 0) == 0
