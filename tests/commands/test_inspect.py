"""Tests of `megatron-rl inspect`, which describes a rollout file and predicts its cost."""

import json

import megatron_rl
from megatron_rl.commands.inspect import describe, inspect_rollouts
from tests.support import commands
from tests.support.ranks import run_ranks
from tests.support.rollouts import write
from tests.support.runs import file_config, read_metrics

ROW = {"prompt_ids": [1, 2, 3], "response_ids": [4, 5], "reward": 1}


def test_inspect_predicts_the_tokens_computed_under_a_small_micro_batch_budget(
    tiny_model, tmp_path
):
    long_prompt = {"group_id": 1, "prompt_ids": [9] * 40}
    rows = [
        ROW | {"group_id": 0, "prompt_ids": [5] * 12, "response_ids": [n] * 7} for n in range(3)
    ]
    path = write(tmp_path / "a.jsonl", [*rows, ROW | long_prompt])
    config = file_config(
        tiny_model(),
        path,
        tmp_path / "run",
        train={"micro_batch_tokens": 20},
        off_policy_correction={},
    )
    report = inspect_rollouts(str(path), config)
    run_ranks(1, megatron_rl.train, config)
    assert report["tokens"]["computed"] == read_metrics(config.output_dir)[0]["computed_tokens"]
    assert (report["tokens"]["with_sharing"], report["tokens"]["computed"]) == (71, 95)
    assert list(describe(report))[-1].endswith("the largest grow to 41")


def test_inspect_lists_invalid_rows_by_line_and_describes_the_valid_ones(tmp_path):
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
    report = json.loads(
        commands.run(
            *commands.MEGATRON_RL, "inspect", tmp_path / "a.jsonl", "--json", status=2
        ).stdout
    )
    assert sorted(problem.split(":")[1] for problem in report["problems"]) == list("2345")
    assert (report["groups"], report["samples"], report["reward"]["mean"]) == (1, 2, 0.5)
    assert report["filters"] == {
        "mask_truncated": {"trajectories": 1, "tokens": 3},
        "mask_token_truncated": {"trajectories": 1, "tokens": 3},
        "drop_truncated": {"trajectories": 2, "tokens": 5},
        "drop_zero_advantage": {"trajectories": 0, "tokens": 0},
    }
    assert report["tokens"] == {"all": 11, "needed": 9, "with_sharing": 6, "computed": 6}
    assert "6 are computed (45% saved)" in "\n".join(describe(report))


def test_inspect_predicts_the_computed_and_masked_tokens_of_training(
    weightless_model, tiny_model, rollout_file, tmp_path
):
    rollouts = rollout_file("multi_turn")
    changes = {"rollout": {"groups_per_step": 1}}
    report = inspect_rollouts(
        str(rollouts), file_config(weightless_model, rollouts, tmp_path, **changes)
    )
    run_ranks(1, megatron_rl.train, file_config(tiny_model(), rollouts, tmp_path, **changes))
    steps = read_metrics(tmp_path)
    assert report["tokens"]["with_sharing"] == sum(step["computed_tokens"] for step in steps)
    assert (
        report["filters"]["mask_truncated"]["tokens"]
        == sum(step["tokens/filter/mask_truncated"] for step in steps)
        > 0
    )
