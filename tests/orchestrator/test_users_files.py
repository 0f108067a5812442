"""A run writes over nothing of the user's in its `output_dir`, and over nothing of another run."""

import os
import shutil

import pytest
import yaml
from safetensors.torch import load_file

import megatron_rl
from megatron_rl import UserError
from megatron_rl.monitor.report import write_report
from megatron_rl.orchestrator.run_folder import claimed
from tests.support.outcomes import shared_errors, train, train_on_this_rank
from tests.support.ranks import rank_errors
from tests.support.runs import read_metrics, read_weights
from tests.support.steps import kill_this_rank, touch_stop_file


def test_a_second_run_is_refused_and_a_dead_runs_lock_is_not(settings):
    config = settings(checkpoint={"every": 1}, train={"steps": 3})
    with claimed(config.output_dir):
        (error,) = shared_errors(1, config)
    assert isinstance(error, UserError)
    assert f"another run is using {config.output_dir} (process {os.getpid()} on" in str(error)
    assert rank_errors(1, train_on_this_rank, config, 2, kill_this_rank) == [None]
    train(config)
    assert len(read_metrics(config.output_dir)) == 3


def test_an_export_is_replaced_only_by_a_later_one_and_only_if_it_is_ours(settings, tmp_path):
    run = tmp_path / "run"
    norm = "model.norm.weight"
    train(settings())
    train(settings(train={"steps": 4}, checkpoint={"every": 0}))
    newest = read_weights(run)[norm].clone()
    assert not list(run.glob("hf.*"))

    train(settings())  # finished at its checkpoint, which is older
    assert "has a later step's weights" in train(settings(train={"steps": 3}))
    assert read_weights(run)[norm].equal(newest)
    assert (run / "hf_steps" / "step_3" / "model.safetensors").exists()

    (run / "hf" / "README.md").write_text("my model card")
    assert "may hold work of yours" in train(settings(train={"steps": 5}))
    (kept,) = run.glob("hf.kept-*")
    assert (kept / "README.md").read_text() == "my model card"

    shutil.copy(run / "hf" / "model.safetensors", tmp_path / "step_5.safetensors")
    (run / "hf" / "model.safetensors").write_text("tuned further")
    train(settings(train={"steps": 5}))
    assert (run / "hf" / "model.safetensors").read_text() == "tuned further"
    shutil.rmtree(run / "hf")
    train(settings(train={"steps": 5}))
    assert read_weights(run)[norm].equal(load_file(tmp_path / "step_5.safetensors")[norm])
    assert len(read_metrics(run)) == 5


def test_an_export_of_the_first_release_stays_unless_a_later_step_is_saved(settings, tmp_path):
    train(settings())
    (tmp_path / "run" / ".exports.json").unlink()
    train(settings())
    assert not list((tmp_path / "run").glob("hf.*"))
    first = read_weights(tmp_path / "run")["model.norm.weight"].clone()
    train(settings(train={"steps": 9}), 4, touch_stop_file)
    train(settings(train={"steps": 4}))
    assert not read_weights(tmp_path / "run")["model.norm.weight"].equal(first)
    assert len(list((tmp_path / "run").glob("hf.kept-*"))) == 1


@pytest.mark.parametrize("inside", ["checkpoints/step_2", "hf"])
def test_a_starting_model_inside_output_dir_is_never_pruned_or_replaced(inside, settings, tmp_path):
    train(settings(optimizer={"lr": 0}))  # A resume must name the weights that the run began with.
    model = tmp_path / "run" / inside
    before = {path: path.read_bytes() for path in model.rglob("*") if path.is_file()}
    (mine := tmp_path / "run" / "checkpoints" / "step_1").mkdir()
    for steps in (4, 5):
        changes = {"checkpoint": {"every": 1, "keep": 1}, "train": {"steps": steps}}
        train(settings(model={"path": str(model)}, **changes))
    assert {path: path.read_bytes() for path in before} == before
    assert mine.exists()
    assert not (mine.parent / "step_4").exists()


def test_a_config_yaml_of_the_users_in_output_dir_is_not_overwritten(settings, tmp_path):
    config = settings()
    config.output_dir.mkdir()
    text = "# my notes\n" + yaml.safe_dump({"output_dir": "."})
    (config.output_dir / "config.yaml").write_text(text)
    train(config)
    assert (config.output_dir / "config.yaml").read_text() == text
    assert megatron_rl.load_config(config.output_dir / "config.resolved.yaml") == config
    assert write_report(config.output_dir).exists()


@pytest.mark.parametrize("name", ["metrics.jsonl", "rollouts/step_1.jsonl"])
def test_a_users_file_with_the_name_of_one_of_ours_is_not_overwritten(name, settings):
    config = settings(rollout={"save": True})
    (path := config.output_dir / name).parent.mkdir(parents=True)
    path.write_text("mine")
    for _ in range(2):
        (error,) = shared_errors(1, config)
        assert f"{path} is not from a run in this folder" in str(error)
    assert path.read_text() == "mine"


def test_rollouts_are_not_saved_over_those_being_read(settings, tmp_path):
    train(settings(rollout={"save": True}))
    config = settings(rollout={"save": True, "path": str(tmp_path / "run" / "rollouts")})
    assert "would write over rollout.path" in str(*shared_errors(1, config))
