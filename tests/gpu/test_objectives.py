"""On a GPU, objectives other than the default match the float64 reference under TP with SP."""

import pytest

from tests.support import rollouts
from tests.support.compare import check_runs
from tests.support.runs import file_config, merge

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_tf32")]

COMMON = {"model": {"dtype": "float32"}, "parallel": {"tensor": 2}}
TWO_UPDATES = {"train": {"steps": 1, "minibatches": 2}}
USER_LOSS = {"tests.support.algorithms:spans_samples": {"beta": 0.1}}


@pytest.fixture
def train(tiny_model, tmp_path):
    """Return a function that checks a run against the reference, and gives its metrics."""

    def run(path, **changes):
        config = file_config(tiny_model(), path, tmp_path / "run", **merge(COMMON, changes))
        (history,) = check_runs(2, config, gpu=True, deadline=400)
        return history.metrics

    return run


def test_dpo_with_some_pairs_split(train, tmp_path):
    steps = train(
        rollouts.write(tmp_path / "pairs.jsonl", rollouts.pairs()),
        loss={"policy": "dpo"},
        rollout={"groups_per_step": 6},
        off_policy_correction={},
        train={"minibatches": 2, "micro_batch_tokens": 28},
    )
    assert all(step["dpo/margin"] != 0 for step in steps)


def test_sft_with_top_k_distillation(train, tiny_model, tmp_path):
    examples = [
        {"group_id": number, "prompt_ids": pair["prompt_ids"], "response_ids": pair["chosen_ids"]}
        for number, pair in enumerate(rollouts.pairs())
    ]
    (step,) = train(
        rollouts.write(tmp_path / "examples.jsonl", examples),
        loss={"policy": "sft"},
        off_policy_correction={},
        distillation={"teacher": str(tiny_model("qwen2")), "top_k": 8},
        train={"steps": 1},
    )
    assert step["distillation/kl"] > 0


def test_a_users_loss_with_sampling_masks(train, rollout_file):
    (step,) = train(rollout_file("replayed"), loss={"policy": USER_LOSS}, **TWO_UPDATES)
    assert step["loss/spread"] != 0


def test_groups_with_equal_rewards_get_no_backward_pass(train, rollout_file):
    most_flat, all_flat, _ = train(rollout_file("flat"), train={"micro_batch_tokens": 40})
    assert 0 < most_flat["backward_tokens"] < most_flat["computed_tokens"]
    assert all_flat["backward_tokens"] == 0
