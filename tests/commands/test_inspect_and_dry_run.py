import json
import re
import shutil

import pytest

import megatron_rl
from megatron_rl.commands.dry_run import dry_run
from megatron_rl.commands.inspect import describe, inspect_rollouts
from tests.support import commands, recipes
from tests.support.ranks import run_ranks
from tests.support.rollouts import write
from tests.support.runs import file_config, read_metrics, sampling_config

ROW = {"prompt_ids": [1, 2, 3], "response_ids": [4, 5], "reward": 1}


class Endless:
    def reset(self, prompt):
        return prompt

    def step(self, response):
        return "again", 0.0, False


@pytest.fixture
def no_weights(tiny_model, tmp_path):
    return shutil.copytree(
        tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )


def test_what_the_budget_costs_is_what_training_computes(tiny_model, tmp_path):
    long = {"group_id": 1, "prompt_ids": [9] * 40}
    rows = [
        ROW | {"group_id": 0, "prompt_ids": [5] * 12, "response_ids": [n] * 7} for n in range(3)
    ]
    path = write(tmp_path / "a.jsonl", [*rows, ROW | long])
    config = file_config(
        tiny_model(),
        path,
        tmp_path / "run",
        train={"micro_batch_tokens": 20},
        off_policy_correction={},
    )
    found = inspect_rollouts(str(path), config)
    run_ranks(1, megatron_rl.train, config)
    assert found["tokens"]["computed"] == read_metrics(config.output_dir)[0]["computed_tokens"]
    assert (found["tokens"]["with_sharing"], found["tokens"]["computed"]) == (71, 95)
    assert list(describe(found))[-1].endswith("the largest grow to 41")


def test_every_problem_is_listed_by_line_and_the_rest_is_described(tmp_path):
    rows = [
        ROW,
        "{oops",
        ROW | {"loss_mask": [1]},
        {"reward": 1},
        7,
        ROW | {"response_ids": [6, 7, 8], "reward": 0, "finish_reason": "length"},
    ]
    (tmp_path / "a.jsonl").write_text(
        "\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows)
    )
    found = json.loads(
        commands.run(
            *commands.MEGATRON_RL, "inspect", tmp_path / "a.jsonl", "--json", status=2
        ).stdout
    )
    assert sorted(problem.split(":")[1] for problem in found["problems"]) == list("2345")
    assert (found["groups"], found["samples"], found["reward"]["mean"]) == (1, 2, 0.5)
    assert found["filters"] == {
        "mask_truncated": {"trajectories": 1, "tokens": 3},
        "mask_token_truncated": {"trajectories": 1, "tokens": 3},
        "drop_truncated": {"trajectories": 2, "tokens": 5},
        "drop_zero_advantage": {"trajectories": 0, "tokens": 0},
    }
    assert found["tokens"] == {"all": 11, "needed": 9, "with_sharing": 6, "computed": 6}
    assert "6 are computed (45% saved)" in "\n".join(describe(found))


def test_it_predicts_what_training_then_does(no_weights, tiny_model, rollout_file, tmp_path):
    rollouts, changes = rollout_file("multi_turn"), {"rollout": {"groups_per_step": 1}}
    found = inspect_rollouts(str(rollouts), file_config(no_weights, rollouts, tmp_path, **changes))
    run_ranks(1, megatron_rl.train, file_config(tiny_model(), rollouts, tmp_path, **changes))
    steps = read_metrics(tmp_path)
    assert found["tokens"]["with_sharing"] == sum(step["computed_tokens"] for step in steps)
    assert (
        found["filters"]["mask_truncated"]["tokens"]
        == sum(step["tokens/filter/mask_truncated"] for step in steps)
        > 0
    )


def test_a_dry_run_needs_no_weights_or_servers_and_writes_nothing(no_weights, prompts, tmp_path):
    rollout = {"source": "vllm", "urls": ["http://127.0.0.1:9"]}
    config = sampling_config(
        no_weights, prompts, tmp_path / "run", rollout=rollout, parallel={"tensor": 2}
    )
    lines = list(dry_run(config, 512))
    assert lines[0].endswith("on DP 256, TP (with SP) 2")
    assert lines[1] == "5 groups, 3 steps"
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"parallel": {"tensor": 3}}, "impossible layout"),
        ({"rewards": ["exact_match"]}, "missing a required argument: 'answer'"),
        ({"data": {"prompt_key": "question"}}, "no `question`"),
        ({"rollout": {"filters": ["mask"]}}, "unknown filter"),
        ({"model": {"megatron": {"fp8": "hybrid"}}}, "model.megatron.fp8 is refused"),
        ({"model": {"kernels": "transformer_engine", "lora": {}}}, "LoRA needs the input"),
    ],
)
def test_a_dry_run_finds_what_a_start_would(changes, words, no_weights, prompts, tmp_path):
    with pytest.raises(megatron_rl.UserError, match=words):
        list(dry_run(sampling_config(no_weights, prompts, tmp_path, **changes), 8))


def test_a_dry_run_needs_no_transformer_engine_here(no_weights, prompts, tmp_path):
    config = sampling_config(no_weights, prompts, tmp_path, model={"kernels": "transformer_engine"})
    assert list(dry_run(config, 8))[-1].endswith("passed their checks")


def test_a_dry_run_warns_of_a_server_that_is_not_installed(no_weights, prompts, tmp_path, caplog):
    changes = {"rollout": {"source": "vllm"}, "server": {"command": "absent/vllm serve"}}
    next(dry_run(sampling_config(no_weights, prompts, tmp_path, **changes), 1))
    assert "`absent/vllm` is not installed here" in caplog.text


def test_a_dry_run_reads_a_rollout_file_to_its_end(no_weights, tmp_path):
    path = write(
        tmp_path / "a.jsonl",
        [ROW | {"group_id": n} for n in range(99)] + [ROW | {"response_ids": [101]}],
    )
    with pytest.raises(megatron_rl.UserError, match=r"a.jsonl:100: response_ids\[0\] is 101"):
        list(dry_run(file_config(no_weights, path, tmp_path), 1))


@pytest.mark.parametrize("name", recipes.SHAPES)
def test_a_large_recipe_states_the_dry_runs_memory_and_samples_on_servers(name, tmp_path):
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
        ({"rollout": {"environment": f"{__name__}:Endless"}}, 512, 512),
    ],
)
def test_a_micro_batch_grows_to_the_longest_sample(
    changes, longest, micro_batch, no_weights, prompts, tmp_path
):
    budget = {"micro_batch_tokens": 64}
    lines = list(
        dry_run(sampling_config(no_weights, prompts, tmp_path, train=budget, **changes), 1)
    )
    assert (
        lines[2] == f"the longest sample can have {longest} tokens, and a micro-batch {micro_batch}"
    )


def test_in_a_rollout_file_too(no_weights, tmp_path):
    rows = [ROW | {"prompt_ids": [5] * p, "response_ids": [6] * r} for p, r in [(9, 2), (1, 7)]]
    lines = dry_run(
        file_config(
            no_weights, write(tmp_path / "a.jsonl", rows), tmp_path, off_policy_correction={}
        ),
        1,
    )
    assert "the longest sample can have 11 tokens, and a micro-batch 4,096" in lines
