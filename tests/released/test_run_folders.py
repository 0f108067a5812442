"""Run folders written by earlier releases must still open whole. Never write them again.

Each folder was made by the commit that it is named after. `run/` comes from
`train sampled.yaml` on two ranks, and `continued/` from resuming a copy of it with
`train replayed.yaml`.

- `bf2819d`: a Llama with a critic.
- `3516665/critic`: a Qwen3-MoE with a critic.
- `3516665/lora`: a Qwen3-MoE with LoRA on its attention and its experts. The checkpoint named the
  frozen model by an absolute path, which was replaced with `model`.
- `3516665/expert_biases`: a gpt-oss, whose experts have biases.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import megatron_rl
from megatron_rl.checkpoint.convert import convert
from megatron_rl.commands.evaluate import evaluate
from megatron_rl.monitor.report import write_report
from tests.support.compare import assert_tensors_match
from tests.support.ranks import reuses_ranks, run_ranks
from tests.support.runs import read_metrics, read_model_weights, read_weights

RUNS = ["bf2819d", "3516665/critic", "3516665/lora", "3516665/expert_biases"]
# These metrics depend on the machine or on the layout, so they are not compared.
COST_METRICS = {
    *("time_rollout", "time_train", "time_weight_sync", "tokens_per_second", "tflops_per_rank"),
    *("computed_tokens", "backward_tokens", "tokens_saved_ratio"),
}
ADAPTER_FILE = "adapter_model.safetensors"


@pytest.fixture(params=RUNS)
def released(request):
    return Path(__file__).parent / request.param


@pytest.fixture
def folder(released, tmp_path):
    """Return a copy of the released folder, which a test may write to."""
    return shutil.copytree(released, tmp_path / "copy")


@reuses_ranks
def _train_in(folder, config, *overrides):
    with contextlib.chdir(folder):
        megatron_rl.train(megatron_rl.load_config(config, overrides))


@reuses_ranks
def _evaluate_in(folder, save_to, *overrides):
    with contextlib.chdir(folder):
        evaluate(megatron_rl.load_config("sampled.yaml", overrides), save_to)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("released", "ranks", "layout"),
    [
        *((run, 1, "parallel.tensor=1") for run in RUNS),
        ("bf2819d", 2, "parallel.tensor=2"),
        ("3516665/critic", 2, "parallel.expert=2"),
        ("3516665/lora", 2, "parallel.tensor=2"),
        ("3516665/expert_biases", 2, "parallel.tensor=2"),
    ],
    indirect=["released"],
)
def test_a_resume_gives_the_same_three_steps_as_in_the_release(released, ranks, layout, folder):
    run_ranks(ranks, _train_in, folder, "replayed.yaml", layout)
    continued = released / "continued"
    steps = zip(read_metrics(folder / "run"), read_metrics(continued), strict=True)
    for actual, expected in steps:
        for name in expected.keys() - COST_METRICS:
            assert actual[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6), name
    # The config tells how the names in the file map to those of `read_weights`.
    shutil.copy(released / "model" / "config.json", folder / "continued")
    assert_tensors_match(
        read_weights(folder / "run"), read_model_weights(folder / "continued"), "weights"
    )
    if (continued / ADAPTER_FILE).exists():
        adapter = load_file(folder / "run" / "adapter" / ADAPTER_FILE)
        assert_tensors_match(adapter, load_file(continued / ADAPTER_FILE), "adapter")


@pytest.mark.parametrize("released", ["bf2819d", "3516665/lora"], indirect=True)
def test_a_branch_from_a_released_run_equals_its_resume_in_the_release(released, folder):
    overrides = "output_dir=branch", "checkpoint.resume_from=run", "parallel.tensor=1"
    run_ranks(1, _train_in, folder, "replayed.yaml", *overrides)
    shutil.copy(released / "model" / "config.json", folder / "continued")
    expected = read_model_weights(folder / "continued")
    assert_tensors_match(read_weights(folder / "branch"), expected, "weights")


@pytest.mark.parametrize("released", ["bf2819d", "3516665/lora"], indirect=True)
def test_a_released_run_resumes_from_its_saved_config(released, folder):
    run_ranks(1, _train_in, folder, "run/config.yaml", "train.steps=3", "parallel.expert=1")
    *earlier_steps, new = read_metrics(folder / "run")
    assert earlier_steps == read_metrics(released / "run")
    assert (new["step"], new["is_ratio_max"]) == pytest.approx((3, 1), abs=1e-4)
    for path in released.glob("run/evals/*"):
        assert (folder / "run" / "evals" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("released", "overrides"),
    [
        ("3516665/expert_biases", ["model.path=run/checkpoints/step_2"]),
        ("3516665/lora", ["model.lora=null", "model.lora.path=run/adapter"]),
    ],
    indirect=["released"],
)
def test_evaluating_a_released_runs_weights_reproduces_its_last_evaluation(
    released, overrides, folder
):
    run_ranks(1, _evaluate_in, folder, folder / "episodes.jsonl", *overrides)
    expected = read_lines(released / "run" / "evals" / "step_2.jsonl")
    assert len(expected) == 5
    for actual, episode in zip(read_lines(folder / "episodes.jsonl"), expected, strict=True):
        assert {name: actual[name] for name in episode} == episode


def test_every_field_of_a_released_runs_rollouts_is_read(released):
    files = sorted((released / "run" / "rollouts").iterdir())
    rows = [row for file in files for row in read_lines(file)]
    groups = megatron_rl.RolloutFiles(released / "run" / "rollouts")
    assert [len(group) for group in groups] == [4] * 4
    samples = [sample for group in groups for sample in group]
    for sample, row in zip(samples, rows, strict=True):
        assert sample.prompt_ids.tolist() == row["prompt_ids"]
        assert sample.response_ids.tolist() == row["response_ids"]
        assert sample.rollout_logprobs.tolist() == pytest.approx(row["rollout_logprobs"])
        assert (sample.reward, sample.weights_version) == (row["reward"], row["weights_version"])


def test_a_released_checkpoint_converts_to_the_runs_export(released, tmp_path, monkeypatch):
    monkeypatch.chdir(released)  # A LoRA checkpoint finds its frozen model from here.
    convert("run", tmp_path / "hf", "hf")
    assert_tensors_match(read_weights(tmp_path), read_weights(released / "run"), "weights", 0)


def test_the_report_of_a_released_run_shows_its_metrics_and_prompts(folder):
    page = write_report(folder / "run").read_text()
    last_step = read_metrics(folder / "run")[-1]
    assert "Held-out reward" in page
    for name in {"grad_norm", "critic/loss"} & last_step.keys():
        assert f"{last_step[name]:.3g}" in page
    assert "qqq" in page
    assert "Your metrics" not in page
