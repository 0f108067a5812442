"""Tests of the dry run, which checks a config and estimates its memory without any weights."""

import re
import shutil
from types import SimpleNamespace

import pytest
import torch

import megatron_rl
from megatron_rl.commands.dry_run import dry_run
from tests.support import recipes
from tests.support.commands import ROOT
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
    config = recipes.load(name)
    assert config.uses_servers
    assert config.starts_servers or config.server.weight_sync == "collective"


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


SERVERS = {"source": "vllm", "urls": ["http://127.0.0.1:9"]}
QWEN3_8B = ROOT / "tools" / "models" / "qwen3-8b"


@pytest.mark.parametrize(
    ("gpu_memory", "world_size", "words"),
    [
        (None, 1, "exceeds a GPU's 80 GB"),
        (160, 1, "may leave too little of a GPU's 160 GB"),
        (200, 1, None),
        (None, 64, None),
    ],
)
def test_a_dry_run_warns_and_does_not_pass_if_its_estimate_does_not_fit(
    gpu_memory, world_size, words, tmp_path, caplog
):
    """On one rank, the weights, gradients and optimizer alone take 147 GB."""
    path = write(tmp_path / "a.jsonl", [ROW])
    settings = {"off_policy_correction": {}, "train": {"micro_batch_tokens": 1024}}
    config = file_config(QWEN3_8B, path, tmp_path / "run", **settings)
    last = list(dry_run(config, world_size, gpu_memory))[-1]
    assert last.endswith("passed their checks") == (words is None)
    assert ("passed" in last) == ("exceeds" not in last)
    assert ("megatron-rl plan" in caplog.text) == (words is not None)
    if words:
        assert words in last
        assert words in caplog.text


def test_a_dry_run_takes_the_size_of_this_machines_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    gpu = SimpleNamespace(total_memory=24e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    config = sampling_config(QWEN3_8B, "absent.jsonl", tmp_path, rollout=SERVERS)
    assert "exceeds a GPU's 24 GB" in list(dry_run(config, 64))[-1]


def test_a_dry_run_warns_of_a_model_that_the_embedded_engine_would_refuse(tmp_path):
    config = sampling_config(QWEN3_8B, "absent.jsonl", tmp_path, parallel={"tensor": 8})
    assert "the embedded engine would hold" in list(dry_run(config, 8, gpu_memory=48))[-1]


def test_a_dry_run_on_a_config_json_alone_says_what_it_could_not_check(tmp_path):
    text = write(tmp_path / "a.jsonl", [{"prompt": "1+1", "response": "2", "reward": 1}])
    configs = (
        sampling_config(QWEN3_8B, "absent.jsonl", tmp_path / "run", rollout=SERVERS),
        file_config(QWEN3_8B, text, tmp_path / "run", off_policy_correction={}),
    )
    for config in configs:
        *_, files, data, last = dry_run(config, 64, gpu_memory=141)
        assert files.startswith("not checked: the weights and the tokenizer")
        assert data.startswith("not checked without a tokenizer: the data")
        assert last == "the config and the layout passed their checks"


def test_a_dry_run_on_a_config_json_alone_still_refuses_what_needs_no_tokenizer(tmp_path):
    config = sampling_config(QWEN3_8B, "absent.jsonl", tmp_path, rollout={"filters": ["mask"]})
    with pytest.raises(megatron_rl.UserError, match="unknown filter"):
        list(dry_run(config, 8))
    with pytest.raises(megatron_rl.UserError, match="no rollout file found"):
        list(dry_run(file_config(QWEN3_8B, "absent.jsonl", tmp_path), 8))


def test_a_dry_run_refuses_weights_without_a_tokenizer(tiny_model, prompts, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*")
    model = shutil.copytree(tiny_model(), tmp_path / "model", ignore=ignore)
    with pytest.raises(megatron_rl.UserError, match="text needs a tokenizer"):
        list(dry_run(sampling_config(model, prompts, tmp_path / "run"), 1))
