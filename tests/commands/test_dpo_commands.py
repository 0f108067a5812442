"""The config, the commands and the library either handle DPO or refuse it by name."""

import contextlib
import io
import re
from unittest import mock

import pytest

import megatron_rl
from megatron_rl.commands.dry_run import dry_run
from megatron_rl.commands.inspect import inspect_rollouts
from megatron_rl.commands.planning.loading import load_for_planning
from megatron_rl.commands.verify import verify
from megatron_rl.config.loading import validate_config
from megatron_rl.parallel.world import joined_job
from megatron_rl.runtime.errors import RunError, UserError
from tests.support.ranks import reuses_ranks, run_ranks
from tests.support.rollouts import write
from tests.support.runs import merge

ROWS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
    {"prompt": "The sea is", "chosen": None, "rejected": " dry."},
    {"prompt": "Grass, when it has rained, is", "chosen": " green.", "rejected": " blue."},
]


def dpo_config(model="unused", pairs="pairs.jsonl", folder="unused", /, **changes):
    """Return a DPO config that names its pairs in `data.path`."""
    settings = {
        "output_dir": folder,
        "model": {"path": model},
        "data": {"path": pairs},
        "loss": {"policy": "dpo"},
        "checkpoint": {"every": 0},
    }
    return validate_config(merge(settings, changes), "the config")


def test_data_path_is_read_as_a_rollout_file_and_survives_saving():
    config = dpo_config()
    assert (config.rollout.source, config.rollout.path) == ("file", "pairs.jsonl")
    assert config.rollout.shuffle
    assert not dpo_config(data={"shuffle": False}).rollout.shuffle
    assert validate_config(config.model_dump(mode="json"), "") == config


def test_a_plan_for_dpo_needs_no_data(tmp_path):
    (tmp_path / "dpo.yaml").write_text("{model: {path: unused}, loss: {policy: dpo}}")
    assert load_for_planning(tmp_path / "dpo.yaml", []).rollout.source == "file"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": {"kl_coef": 0.1}}, "kl_coef does not apply"),
        ({"loss": {"reduction": "sequence_mean"}}, "reduction does not apply"),
        ({"loss": {"anchor": "old"}}, "dpo has no ratio"),
        ({"loss": {"policy": "sft", "dpo_beta": 1}}, "dpo_beta belongs to dpo"),
        ({"advantage": {"estimator": "gae"}}, "dpo reads no advantages"),
        ({"distillation": {"teacher": "big"}}, "`distillation` would have no effect"),
        ({"off_policy_correction": {"tis_ratio_type": "token"}}, "dpo has no importance ratio"),
        ({"rewards": ["exact_match"]}, "dpo learns from which response was chosen"),
        ({"data": {"system_prompt": "Hi"}}, "dpo samples nothing, so data.system_prompt"),
        ({"rollout": {"top_p": 0.9}}, "rollout.top_p does not apply"),
        ({"rollout": {"filters": ["drop_zero_advantage"]}}, "would drop every pair"),
        ({"rollout": {"source": "vllm"}}, "dpo learns from given pairs"),
        ({"rollout": {"source": "file", "path": "more.jsonl"}}, "data.path would not be read"),
        ({"data": {"path": None}}, "name a file of them in data.path"),
    ],
)
def test_settings_that_dpo_cannot_use_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        dpo_config(**changes)


def test_the_loss_for_other_loops_refuses_dpo():
    with pytest.raises(UserError, match=r"use megatron_rl\.train"):
        megatron_rl.PolicyLoss(megatron_rl.LossConfig(policy="dpo"))


@reuses_ranks
def _train_on_rows(config, rows):
    """Train on rows in memory, and return the metrics and what the run printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        metrics = megatron_rl.train(config, data=rows)
    return metrics, output.getvalue()


def test_inspect_and_the_dry_run_predict_a_run_on_rows_in_memory(tiny_model, tmp_path):
    path = write(tmp_path / "pairs.jsonl", ROWS)
    train = {"micro_batch_tokens": 40, "preflight": True}
    config = dpo_config(tiny_model(), path, tmp_path / "run", train=train)
    report = inspect_rollouts(str(path), config)
    assert (report["groups"], report["samples"]) == (2, 4)
    lines = "\n".join(dry_run(config, 1))
    assert f"1 like {path}:2: `chosen` is empty" in lines
    assert "2 groups, 1 steps" in lines
    assert "reference model" in lines

    path.unlink()
    (((step,), output),) = run_ranks(1, _train_on_rows, config, ROWS)
    assert step["computed_tokens"] == report["tokens"]["computed"]
    assert step["rows_left_out"] == 1
    assert "preflight check passed" in output
    assert re.search(r"step 1/1  loss 0\.693  accuracy 0\.00", output)


@reuses_ranks
def _verify_with_and_without_a_fault(config):
    with joined_job():
        verify(config)
        # A split pair's first response then gets its weight from half of the margin.
        with mock.patch("megatron_rl.engine.learner.score_in_advance"), pytest.raises(RunError):
            verify(config)


@pytest.mark.slow
def test_verify_passes_dpo_and_notices_a_wrong_margin_of_split_pairs(tiny_model):
    config = dpo_config(tiny_model(), model={"dtype": "bfloat16"}, parallel={"context": 2})
    run_ranks(2, _verify_with_and_without_a_fault, config)
