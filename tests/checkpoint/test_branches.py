"""A run that branches from another run's checkpoint continues it, and leaves its folder alone."""

import shutil

import pytest

from megatron_rl import UserError
from megatron_rl.checkpoint.convert import convert
from megatron_rl.commands.dry_run import dry_run
from tests.support.compare import assert_tensors_match
from tests.support.outcomes import shared_errors, train
from tests.support.runs import OPTIMIZER, file_config, merge, read_metrics, read_weights
from tests.support.steps import touch_stop_file

PPO = {
    "advantage": {"estimator": "gae"},
    "critic": {"optimizer": OPTIMIZER},
    "loss": {"kl_coef": 0.1},
}


@pytest.fixture(scope="module")
def settings(tiny_model, rollout_file):
    """Return a function from a folder, a source and changes to the config of a run of 4 steps."""

    def make(folder, source=None, **changes):
        defaults = {
            "optimizer": {"schedule": "cosine"},
            "checkpoint": {"every": 2, "resume_from": source},
            "train": {"steps": 4},
        }
        inputs = tiny_model(), rollout_file("single_turn"), folder
        return file_config(*inputs, **merge(defaults, changes))

    return make


@pytest.fixture(scope="module")
def trunk(settings, tmp_path_factory):
    """Return the folder of a finished run with the checkpoints 2 and 4. No test may change it."""
    folder = tmp_path_factory.mktemp("trunk")
    train(settings(folder))
    return folder


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def steps_of(folder):
    return [row["step"] for row in read_metrics(folder)]


def test_a_branch_continues_ppo_in_another_layout_and_then_needs_its_source_no_more(
    settings, tmp_path
):
    source = tmp_path / "source"
    train(settings(source, **PPO))
    files_before = files_in(source)
    branch = tmp_path / "branch"
    config = settings(branch, source / "checkpoints" / "step_2", **PPO)
    in_parallel = config.model_copy(
        update={"parallel": config.parallel.model_copy(update={"tensor": 2})}
    )
    assert shared_errors(2, in_parallel, 3, touch_stop_file) == [None, None]
    assert files_in(source) == files_before

    moved = source.rename(tmp_path / "moved")
    assert "resume_from" not in train(config)
    assert_tensors_match(read_weights(branch), read_weights(moved), "weights")
    for actual, expected in zip(read_metrics(branch), read_metrics(moved)[2:], strict=True):
        for name in ("step", "loss", "kl", "lr", "critic/loss"):
            assert actual[name] == pytest.approx(expected[name], rel=1e-4), name


def test_a_runs_folder_means_its_newest_checkpoint(settings, trunk, tmp_path):
    # This start saves nothing, so the next one branches again and repeats no row of metrics.
    unsaved = {"checkpoint": {"every": 0}}
    train(settings(tmp_path, trunk / "checkpoints" / "step_2", **unsaved), 3, touch_stop_file)
    assert steps_of(tmp_path) == [3]
    config = settings(tmp_path, trunk, train={"steps": 5}, optimizer={"lr": 0.5})
    assert f"the run branches from {trunk}/checkpoints/step_4" in dry_run(config, 1)
    assert "optimizer.lr was 0.003 and is now 0.5" in train(config)
    assert steps_of(tmp_path) == [5]

    other_source = settings(tmp_path, trunk / "checkpoints" / "step_2", train={"steps": 6})
    assert "checkpoint.resume_from is not used, because" in train(other_source)
    assert steps_of(tmp_path) == [5, 6]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"steps": 4}}, "has done 4 steps, and this run ends after step 4"),
        ({"train": {"steps": None}}, "Set train.steps above 4"),
        (PPO, "no critic to resume: start PPO in a new output_dir without checkpoint.resume_from"),
        ({"model": {"lora": {"rank": 4}}}, "was trained with another model.lora"),
    ],
)
def test_a_branch_that_cannot_continue_is_refused(changes, message, settings, trunk, tmp_path):
    config = settings(tmp_path, trunk, **merge({"train": {"steps": 5}}, changes))
    (error,) = shared_errors(1, config)
    assert message in str(error)


def test_a_branch_keeps_the_reference_model(settings, trunk, tmp_path):
    config = settings(tmp_path, trunk, model={"path": str(trunk / "hf")}, train={"steps": 5})
    (error,) = shared_errors(1, config)
    assert "model.path now names other weights" in str(error)


def test_a_damaged_source_is_refused_and_not_renamed(settings, trunk, tmp_path):
    source = shutil.copytree(trunk, tmp_path / "source")
    damaged = next(source.glob("checkpoints/step_4/*.distcp"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    files_before = files_in(source)
    (error,) = shared_errors(1, settings(tmp_path / "branch", source, train={"steps": 5}))
    assert f"{damaged} does not match its checksum: set checkpoint.resume_from" in str(error)
    assert files_in(source) == files_before


def test_a_source_that_is_no_other_runs_checkpoint_is_refused(settings, trunk, tmp_path):
    convert(str(trunk / "hf"), tmp_path / "converted", "megatron")
    branch = tmp_path / "branch"
    for folder, source, message in [
        (branch, tmp_path / "typo", "there is no folder"),
        (branch, trunk / "hf", "holds no checkpoint of a run"),
        (branch, tmp_path / "converted", "holds no checkpoint of a run"),
        (trunk, trunk, "belongs to the run in output_dir"),
        (trunk, trunk / "checkpoints", "belongs to the run in output_dir"),
        (trunk, trunk / "checkpoints" / "step_2", "belongs to the run in output_dir"),
    ]:
        with pytest.raises(UserError, match=message):
            list(dry_run(settings(folder, source), 1))
