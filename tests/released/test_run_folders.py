"""What a release stored opens whole today. Never write these folders again.

`bf2819d/` was made by that commit: `run/` by `train sampled.yaml --nproc 2`, and `continued/` by
then resuming a copy with `train replayed.yaml`.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import megatron_rl
from megatron_rl.checkpoint.convert import convert
from megatron_rl.monitor.report import write_report
from tests.support.compare import assert_tensors_match
from tests.support.ranks import run_ranks
from tests.support.runs import read_metrics, read_weights

RELEASED = Path(__file__).with_name("bf2819d")
TIMINGS = {"time_rollout", "time_train", "tokens_per_second", "tflops_per_rank"}
OF_THE_LAYOUT = {"computed_tokens", "tokens_saved_ratio"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "copy")


def _train_in(folder, config, *overrides):
    os.chdir(folder)
    megatron_rl.train(megatron_rl.load_config(config, overrides))


@pytest.mark.parametrize("ranks", [1, 2])
def test_three_more_steps_are_those_that_the_release_took(ranks, folder):
    run_ranks(ranks, _train_in, folder, "replayed.yaml", f"parallel.tensor={ranks}")
    steps = zip(read_metrics(folder / "run"), read_metrics(RELEASED / "continued"), strict=True)
    for actual, expected in steps:
        for name in expected.keys() - TIMINGS - OF_THE_LAYOUT:
            assert actual[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6), name
    expected = load_file(RELEASED / "continued" / "model.safetensors")
    assert_tensors_match(read_weights(folder / "run"), expected, "weights")


def test_its_saved_config_resumes_it(folder):
    run_ranks(1, _train_in, folder, "run/config.yaml", "train.steps=3")
    *before, new = read_metrics(folder / "run")
    assert before == read_metrics(RELEASED / "run")
    assert (new["step"], new["is_ratio_max"]) == pytest.approx((3, 1), abs=1e-4)


def test_its_rollouts_are_read_whole():
    files = sorted((RELEASED / "run" / "rollouts").iterdir())
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    groups = megatron_rl.RolloutFiles(RELEASED / "run" / "rollouts")
    assert [len(group) for group in groups] == [4] * 4
    for sample, row in zip((each for group in groups for each in group), rows, strict=True):
        assert sample.prompt_ids.tolist() == row["prompt_ids"]
        assert sample.response_ids.tolist() == row["response_ids"]
        assert sample.rollout_logprobs.tolist() == pytest.approx(row["rollout_logprobs"])
        assert (sample.reward, sample.weights_version) == (row["reward"], row["weights_version"])


def test_its_checkpoint_converts_to_its_export(tmp_path):
    convert(str(RELEASED / "run"), tmp_path / "hf", "hf")
    assert_tensors_match(read_weights(tmp_path), read_weights(RELEASED / "run"), "weights", 0)


def test_it_is_reported_on(folder):
    page = write_report(folder / "run").read_text()
    assert "Held-out reward" in page
    assert f"{read_metrics(folder / 'run')[-1]['critic/loss']:.3g}" in page
    assert "qqq" in page
