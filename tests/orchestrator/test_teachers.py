"""Tests of distillation runs: which teachers are refused, and which tokens are trained on."""

import pytest

import megatron_rl
from megatron_rl import UserError
from megatron_rl.commands.dry_run import dry_run
from tests.support import models, rollouts
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import file_config, sampling_config


def test_a_teacher_with_another_vocabulary_or_an_impossible_layout_is_refused(
    tiny_model, prompts, tmp_path
):
    other_vocabulary = models.save("llama3", tmp_path / "other_vocabulary")
    tokenizer = (other_vocabulary / "tokenizer.json").read_text()
    (other_vocabulary / "tokenizer.json").write_text(tokenizer.replace('"~"', '"é"'))
    config = sampling_config(
        tiny_model(), prompts, tmp_path / "run", distillation={"teacher": str(other_vocabulary)}
    )
    (error,) = rank_errors(1, megatron_rl.train, config)
    assert "the policy's tokens" in str(error)
    assert "'é' there and '~' here" in str(error)
    assert not config.output_dir.exists()

    three_heads = models.save(
        "llama", tmp_path / "three_heads", num_attention_heads=3, num_key_value_heads=3
    )
    config = sampling_config(
        tiny_model(),
        prompts,
        tmp_path / "run",
        distillation={"teacher": str(three_heads)},
        parallel={"tensor": 2},
    )
    with pytest.raises(UserError, match=r"the teacher .*three_heads: impossible layout"):
        list(dry_run(config, 2))


def test_the_dry_run_estimates_the_teachers_memory(tiny_model, prompts, tmp_path):
    padded = models.save("llama3", tmp_path / "padded", vocab_size=128)
    config = sampling_config(
        tiny_model(), prompts, tmp_path / "run", distillation={"teacher": str(padded)}
    )
    assert any(line.startswith("  teacher") for line in dry_run(config, 1))


def _trained_tokens(*configs):
    """Train with each config, and return the trainable tokens of each of its steps."""
    return [[step["trainable_tokens"] for step in megatron_rl.train(config)] for config in configs]


def test_the_tokens_that_distillation_trains_do_not_depend_on_the_step_size(tiny_model, tmp_path):
    """Two kinds of sample are never trained on, whichever groups share their step.

    They are unscored samples of a file that has rewards, and samples with an id that is beyond the
    teacher's vocabulary and only pads the student's.
    """
    student = models.save("llama", tmp_path / "student", vocab_size=128)
    rows = [
        {"group_id": group, "prompt_ids": [5], "response_ids": [token], "reward": reward}
        for group, token, reward in [(0, 6, 1), (0, 7, 0), (0, 120, 0), (1, 6, None), (1, 7, None)]
    ]
    configs = [
        file_config(
            student,
            rollouts.write(tmp_path / "rows.jsonl", rows),
            tmp_path / str(size),
            rollout={"groups_per_step": size},
            off_policy_correction={},
            distillation={"teacher": str(tiny_model())},
        )
        for size in (1, 2)
    ]
    assert run_ranks(1, _trained_tokens, *configs)[0] == [[2, 0], [2]]
