"""`checkpoint.keep_best` keeps the export of the best step, through resumes and failures."""

import json
import shutil
from unittest import mock

import pytest

import megatron_rl
from megatron_rl import RunError, UserError
from megatron_rl.commands.dry_run import dry_run
from megatron_rl.monitor.best import lower_is_better
from megatron_rl.orchestrator.exporter import Exporter
from tests.support.compare import assert_tensors_match
from tests.support.outcomes import train
from tests.support.ranks import reuses_ranks, run_ranks
from tests.support.rollouts import write
from tests.support.runs import file_config, merge, read_metrics, read_model_weights, sampling_config
from tests.support.steps import touch_stop_file

VARIED = "tests.support.hooks:place_in_the_step"


@pytest.fixture
def scripted(tiny_model, prompts, tmp_path):
    """Return a function that makes the config of a run whose evaluations get the given scores."""

    def make(scores, **changes):
        defaults = {
            "data": {"eval_path": str(prompts)},
            "rewards": [VARIED, {"tests.support.hooks:by_step": {"scores": scores}}],
            "eval": {"every": 1},
            "train": {"steps": len(scores) - 1},
            "checkpoint": {"keep_best": "eval/reward/by_step", "hf_every": 1},
        }
        return sampling_config(tiny_model(), prompts, tmp_path / "run", **merge(defaults, changes))

    return make


@pytest.fixture
def by_loss(tiny_model, rollout_file, tmp_path):
    """Return a function that makes the config of an SFT run which keeps its lowest `loss`."""

    def make(**changes):
        defaults = {
            "loss": {"policy": "sft"},
            "rollout": {"groups_per_step": 12},  # Each step has all rows, so the loss falls.
            "off_policy_correction": {},
            "train": {"steps": 3},
            "checkpoint": {"keep_best": "loss", "every": 50, "hf_every": 1},
        }
        inputs = tiny_model(), rollout_file("single_turn"), tmp_path / "run"
        return file_config(*inputs, **merge(defaults, changes))

    return make


def best_step(folder):
    note = json.loads((folder / "best_step.json").read_text())
    return note["step"], note["value"]


def assert_holds_step(run, step):
    expected = read_model_weights(run / "hf_steps" / f"step_{step}")
    assert_tensors_match(read_model_weights(run / "hf_best"), expected, "weights", 0)


def test_the_best_step_is_kept_with_its_adapter_and_a_resume_remembers_it(scripted):
    scores = [None, 0.25, 0.75, None, 0.75, 0.5]
    config = scripted(scores, model={"lora": {"rank": 2}}, checkpoint={"every": 1})
    run = config.output_dir
    train(config, 3, touch_stop_file)
    # A kill between the two renames of a replacement leaves the folder under this name.
    (run / "hf_best").rename(run / ".hf_best.replaced")
    train(config)
    assert best_step(run / "hf_best") == best_step(run / "adapter_best") == (2, 0.75)
    assert_holds_step(run, 2)
    adapter = "adapter_model.safetensors"
    expected = (run / "adapter_steps" / "step_2" / adapter).read_bytes()
    assert (run / "adapter_best" / adapter).read_bytes() == expected
    assert not list(run.glob("*.kept-*"))


def test_the_starting_model_can_be_the_best(scripted, tiny_model):
    config = scripted([0.5, 0.25])
    train(config)
    best = config.output_dir / "hf_best"
    assert best_step(best) == (0, 0.5)
    assert_tensors_match(read_model_weights(best), read_model_weights(tiny_model()), "weights", 0)


@reuses_ranks
def _fail_to_export_step_3(config):
    export_best = Exporter.export_best

    def export_or_fail(exporter, step, *arguments, **keywords):
        if step == 3:
            raise RunError("the disk is full")
        export_best(exporter, step, *arguments, **keywords)

    with mock.patch.object(Exporter, "export_best", export_or_fail), pytest.raises(RunError):
        megatron_rl.train(config)


def test_a_resume_writes_the_best_export_that_a_failing_run_missed(by_loss):
    config = by_loss()
    run = config.output_dir
    run_ranks(1, _fail_to_export_step_3, config)
    assert best_step(run / "hf_best")[0] == 2
    train(config)
    assert best_step(run / "hf_best") == (3, min(row["loss"] for row in read_metrics(run)))
    assert_holds_step(run, 3)


@pytest.mark.slow
def test_a_lost_step_stays_the_best_until_an_earlier_one_beats_it(by_loss):
    config = by_loss(checkpoint={"every": 1, "keep": 4}, train={"steps": 4})
    run = config.output_dir
    train(config)

    def go_back_to_step_1(**changes):
        for checkpoint in run.glob("checkpoints/step_[234]"):
            shutil.rmtree(checkpoint)
        train(by_loss(**changes))
        return best_step(run / "hf_best")[0]

    assert go_back_to_step_1() == 4
    assert go_back_to_step_1(optimizer={"lr": 0.02}) == 3


@pytest.mark.slow
def test_an_export_that_cannot_be_compared_is_set_aside(by_loss, tmp_path):
    run = tmp_path / "run"
    train(by_loss(train={"steps": 2}))
    warnings = train(by_loss(checkpoint={"keep_best": "kl"}, loss={"kl_coef": 0.1}))
    assert "hf_best is from an earlier start" in warnings
    (kept,) = run.glob("hf_best.kept-*")
    assert best_step(kept)[0] == 2
    assert best_step(run / "hf_best") == (3, read_metrics(run)[-1]["kl"])

    # The note is not true of a model that is trained from the best one.
    train(by_loss(output_dir=tmp_path / "next", model={"path": str(kept)}, train={"steps": 1}))
    assert not (tmp_path / "next" / "hf" / "best_step.json").exists()


@pytest.mark.slow
def test_neither_a_run_nor_a_trainer_starts_from_the_folder_that_it_would_replace(
    by_loss, tiny_model, tmp_path
):
    best = shutil.copytree(tiny_model(), tmp_path / "run" / "hf_best")
    config = by_loss(model={"path": str(best)})
    with pytest.raises(UserError, match="which the run starts from"):
        list(dry_run(config, 1))
    with pytest.raises(UserError, match="which the run starts from"), megatron_rl.Trainer(config):
        pass


def test_a_loss_is_not_compared_with_one_of_other_rows_or_of_another_temperature(by_loss, tmp_path):
    run = tmp_path / "run"

    def best_step_after(steps, held_out_rows, temperature):
        rows = [{"prompt_ids": [5, 6], "response_ids": [7, 8]}] * held_out_rows
        config = by_loss(
            data={"eval_path": str(write(tmp_path / "held_out.jsonl", rows))},
            rollout={"temperature": temperature},
            train={"steps": steps},
            checkpoint={"keep_best": "eval/loss", "hf_every": 0},
        )
        train(config)
        # No later loss can beat this value, so only a comparison that starts over replaces it.
        path = run / "hf_best" / "best_step.json"
        note = json.loads(path.read_text())
        path.write_text(json.dumps(note | {"value": -1}))
        return note["step"]

    first = best_step_after(1, held_out_rows=1, temperature=1)
    assert best_step_after(2, held_out_rows=1, temperature=1) == first
    assert best_step_after(3, held_out_rows=2, temperature=1) == 3
    assert best_step_after(4, held_out_rows=2, temperature=2) == 4


def test_the_names_that_are_offered_are_those_that_the_run_logs(tiny_model, prompts, tmp_path):
    tasks = {
        "one": {"data": {"eval_path": {"a": str(prompts), "b": str(prompts)}}},
        "two": {"rewards": [VARIED]},
    }

    def config(metric):
        changes = {"tasks": tasks, "eval": {"samples": 3}, "checkpoint": {"keep_best": metric}}
        return sampling_config(
            tiny_model(), prompts, tmp_path / "run", train={"steps": 1}, **changes
        )

    with pytest.raises(UserError, match="logs no `eval/two/reward_mean`") as raised:
        megatron_rl.train(config("eval/two/reward_mean"))
    offered = str(raised.value).partition("Name one of ")[2].split(", ")
    train(config("eval/one/b/pass@3"))
    (logged,) = read_metrics(tmp_path / "run")
    assert {name for name in offered if not name.endswith("*")} <= logged.keys()
    results = {name for name in logged if name.endswith(("/reward_mean", "/pass@2"))}
    assert "task/two/reward_mean" in results
    assert results <= set(offered)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        *((name, True) for name in ("eval/loss", "eval/chat/loss", "distillation/kl")),
        *((name, True) for name in ("truncated_ratio", "reward/checker/error")),
        *((name, True) for name in ("Val-Loss", "eval.loss", "Loss/validation", "eval/ppl")),
        ("loss/token_accuracy", False),
        *((name, False) for name in ("eval/dpo/margin", "eval/loss/pass@4", "reward/length")),
    ],
)
def test_the_name_says_whether_lower_is_better(metric, expected):
    assert lower_is_better(metric) == expected
