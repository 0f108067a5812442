"""Tests of the dry run, which checks a config and estimates its memory without any weights."""

import re

import pytest

import megatron_rl
from megatron_rl.commands.dry_run import dry_run
from tests.support import recipes
from tests.support.rollouts import write
from tests.support.runs import file_config, sampling_config

ROW = {"prompt_ids": [1, 2, 3], "response_ids": [4, 5], "reward": 1}


def test_a_dry_run_needs_no_weights_or_servers_and_writes_nothing(
    weightless_model, prompts, tmp_path
):
    rollout = {"source": "vllm", "urls": ["http://127.0.0.1:9"]}
    config = sampling_config(
        weightless_model, prompts, tmp_path / "run", rollout=rollout, parallel={"tensor": 2}
    )
    lines = list(dry_run(config, 512))
    assert lines[0].endswith("on DP 256, TP (with SP) 2")
    assert lines[1] == "5 groups, 3 steps"
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parallel": {"tensor": 3}}, "impossible layout"),
        ({"rewards": ["exact_match"]}, "missing a required argument: 'answer'"),
        ({"data": {"prompt_key": "question"}}, "no `question`"),
        ({"rollout": {"filters": ["mask"]}}, "unknown filter"),
        ({"model": {"megatron": {"fp8": "hybrid"}}}, "model.megatron.fp8 is refused"),
        ({"model": {"kernels": "transformer_engine", "lora": {}}}, "LoRA needs the input"),
    ],
)
def test_a_dry_run_refuses_a_config_that_training_would_refuse(
    changes, message, weightless_model, prompts, tmp_path
):
    with pytest.raises(megatron_rl.UserError, match=message):
        list(dry_run(sampling_config(weightless_model, prompts, tmp_path, **changes), 8))


def test_a_dry_run_does_not_need_transformer_engine_installed(weightless_model, prompts, tmp_path):
    config = sampling_config(
        weightless_model, prompts, tmp_path, model={"kernels": "transformer_engine"}
    )
    assert list(dry_run(config, 8))[-1].endswith("passed their checks")


def test_a_dry_run_warns_of_a_server_that_is_not_installed(
    weightless_model, prompts, tmp_path, caplog
):
    changes = {"rollout": {"source": "vllm"}, "server": {"command": "absent/vllm serve"}}
    next(dry_run(sampling_config(weightless_model, prompts, tmp_path, **changes), 1))
    assert "`absent/vllm` is not installed here" in caplog.text


def test_a_dry_run_reads_a_rollout_file_to_its_end(weightless_model, tmp_path):
    path = write(
        tmp_path / "a.jsonl",
        [ROW | {"group_id": n} for n in range(99)] + [ROW | {"response_ids": [101]}],
    )
    with pytest.raises(megatron_rl.UserError, match=r"a.jsonl:100: response_ids\[0\] is 101"):
        list(dry_run(file_config(weightless_model, path, tmp_path), 1))


@pytest.mark.parametrize("name", recipes.SHAPES)
def test_a_large_recipe_states_the_dry_runs_memory_estimate_and_uses_servers(name, tmp_path):
    stated = re.findall(r"^#   (\D+?) +([\d.]+) GB", recipes.header(name), re.M)
    estimate = recipes.dry_run_gigabytes(name, tmp_path)
    assert {part: float(size) for part, size in stated} == estimate
    assert estimate["in all"] < 0.85 * 80
    assert recipes.load(name).uses_servers


@pytest.mark.parametrize(
    ("changes", "longest", "micro_batch"),
    [
        ({}, 12 + 6, 64),
        ({"rollout": {"max_new_tokens": 300}}, 12 + 300, 312),
        ({"data": {"max_prompt_tokens": 100}}, 100 + 6, 106),
        ({"data": {"max_prompt_tokens": 9999}}, 512, 512),
        ({"rollout": {"environment": "tests.support.hooks:Echo"}}, 512, 512),
    ],
)
def test_a_dry_run_reports_the_longest_possible_sample_and_the_micro_batch_size(
    changes, longest, micro_batch, weightless_model, prompts, tmp_path
):
    budget = {"micro_batch_tokens": 64}
    lines = list(
        dry_run(sampling_config(weightless_model, prompts, tmp_path, train=budget, **changes), 1)
    )
    assert (
        lines[2] == f"the longest sample can have {longest} tokens, and a micro-batch {micro_batch}"
    )


def test_a_dry_run_finds_the_longest_sample_of_a_rollout_file(weightless_model, tmp_path):
    rows = [
        ROW | {"prompt_ids": [5] * prompt_length, "response_ids": [6] * response_length}
        for prompt_length, response_length in [(9, 2), (1, 7)]
    ]
    lines = dry_run(
        file_config(
            weightless_model, write(tmp_path / "a.jsonl", rows), tmp_path, off_policy_correction={}
        ),
        1,
    )
    assert "the longest sample can have 11 tokens, and a micro-batch 4,096" in lines
