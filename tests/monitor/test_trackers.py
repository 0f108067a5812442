"""With the real libraries, offline."""

import json
import os
import sys
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatron_rl
from megatron_rl.config import Hook
from megatron_rl.monitor.trackers import check_trackers
from tests.support.ranks import run_ranks
from tests.support.runs import file_config, read_metrics


def _train(config):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    with mock.patch("logging.Logger.warning") as warning:
        megatron_rl.train(config)
    return [call.args[0] for call in warning.call_args_list if "tracker" in call.args[0]]


def test_both_get_every_step_across_a_resume(tiny_model, rollout_file, tmp_path):
    for steps in (2, 3):
        changes = {
            "trackers": ["tensorboard", {"wandb": {"project": "mine"}}],
            "train": {"steps": steps},
        }
        config = file_config(
            tiny_model(), rollout_file("single_turn"), tmp_path, checkpoint={"every": 9}, **changes
        )
        assert run_ranks(1, _train, config) == [[]]
    norms = [step["grad_norm"] for step in read_metrics(tmp_path)]

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("grad_norm")
    assert [event.step for event in events] == [1, 2, 3]
    assert [event.value for event in events] == pytest.approx(norms)

    logs = list(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert {log.name for log in logs} == {f"run-{(tmp_path / 'wandb_id').read_text()}.wandb"}
    written = b"".join(log.read_bytes() for log in logs)
    assert all(json.dumps(norm).encode() in written for norm in norms)


def test_a_trackers_failure_never_stops_training(tiny_model, rollout_file, tmp_path):
    (tmp_path / "tensorboard").write_text("a file, where it wants a folder")
    trackers = ["tensorboard", {"wandb": {"no_such_option": 1}}]
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path, trackers=trackers)
    ((first, second),) = run_ranks(1, _train, config)
    assert "`tensorboard` failed, and training goes on" in first
    assert "no_such_option" in second
    assert len(read_metrics(tmp_path)) == 3


@pytest.mark.parametrize(
    ("name", "words"), [("mlflow", "unknown tracker"), ("wandb", "install the `wandb` extra")]
)
def test_a_tracker_that_cannot_be_had_is_refused_at_the_start(name, words):
    with (
        mock.patch.dict(sys.modules, wandb=None),
        pytest.raises(megatron_rl.UserError, match=words),
    ):
        check_trackers([Hook(name=name)])
