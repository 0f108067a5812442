import json
import shutil

import pytest
from transformers import Qwen3Config

import megatron_rl
from megatron_rl.dry_run import dry_run
from megatron_rl.inspection import describe, inspect_rollouts
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.memory import estimate_memory
from megatron_rl.model.weights import parameter_count
from tests.support import commands
from tests.support.ranks import run_ranks
from tests.support.rollouts import write
from tests.support.runs import file_config, read_metrics, sampling_config

ROW = {"prompt_ids": [1, 2, 3], "response_ids": [4, 5], "reward": 1}


@pytest.fixture
def no_weights(tiny_model, tmp_path):
    return shutil.copytree(
        tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )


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
    assert found["tokens"] == {"all": 11, "needed": 9, "with_sharing": 6}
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
    ],
)
def test_a_dry_run_finds_what_a_start_would(changes, words, no_weights, prompts, tmp_path):
    with pytest.raises(megatron_rl.UserError, match=words):
        list(dry_run(sampling_config(no_weights, prompts, tmp_path, **changes), 8))


def test_a_dry_run_reads_a_rollout_file_to_its_end(no_weights, tmp_path):
    path = write(
        tmp_path / "a.jsonl",
        [ROW | {"group_id": n} for n in range(99)] + [ROW | {"response_ids": [101]}],
    )
    with pytest.raises(megatron_rl.UserError, match=r"a.jsonl:100: response_ids\[0\] is 101"):
        list(dry_run(file_config(no_weights, path, tmp_path), 1))


def test_the_memory_estimate_of_the_8b_recipe():
    sizes = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    model = Architecture.of(Qwen3Config(**sizes))
    assert round(parameter_count(model) / 1e8) == 82
    parts = estimate_memory(
        megatron_rl.load_config(commands.ROOT / "configs/qwen3_8b.yaml"), model, 16, 2
    )
    assert [round(size / 1e9) for size in parts.values()] == [12, 6, 9, 16]
