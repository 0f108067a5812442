"""TensorBoard and Weights & Biases, with the real libraries in offline mode."""

import contextlib
import json
import sys
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatron_rl
from megatron_rl.config import Hook
from megatron_rl.monitor.record import RunRecord, read_metrics
from megatron_rl.monitor.trackers import check_trackers
from tests.support.runs import file_config


@pytest.fixture(autouse=True)
def offline_wandb(monkeypatch):
    """Keep Weights & Biases off the network."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_SILENT", "true")


def record_steps(folder, trackers, norms_by_step):
    """Record these steps' gradient norms, as a run does that resumes just before the first."""
    config = file_config("unused", "unused", folder, trackers=trackers)
    record = RunRecord(config, completed_steps=min(norms_by_step) - 1, finished=False)
    with contextlib.closing(record):
        for step, norm in norms_by_step.items():
            record.append({"step": step, "grad_norm": norm})


@pytest.mark.slow
def test_both_trackers_get_every_step_across_a_resume(tmp_path, caplog):
    trackers = ["tensorboard", {"wandb": {"project": "mine"}}]
    record_steps(tmp_path, trackers, {1: 0.1234, 2: 0.2345, 3: 9.0})
    record_steps(tmp_path, trackers, {3: 0.3456})
    assert not [message for message in caplog.messages if "tracker" in message]
    norms = [0.1234, 0.2345, 0.3456]
    assert [step["grad_norm"] for step in read_metrics(tmp_path)] == norms

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("grad_norm")
    assert [event.step for event in events] == [1, 2, 3]
    assert [event.value for event in events] == pytest.approx(norms)

    logs = list(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert {log.name for log in logs} == {f"run-{(tmp_path / 'wandb_id').read_text()}.wandb"}
    written = b"".join(log.read_bytes() for log in logs)
    assert all(json.dumps(norm).encode() in written for norm in norms)


@pytest.mark.slow
def test_a_tracker_that_fails_is_dropped_with_one_warning(tmp_path, caplog):
    record_steps(tmp_path, [{"wandb": {"no_such_option": 1}}], {1: 0.5, 2: 0.5})
    (warning,) = [message for message in caplog.messages if "tracker" in message]
    assert "`wandb` failed, and training goes on" in warning
    assert "no_such_option" in warning
    assert len(read_metrics(tmp_path)) == 2


@pytest.mark.parametrize(
    ("name", "message"), [("mlflow", "unknown tracker"), ("wandb", "install the `wandb` extra")]
)
def test_a_tracker_that_is_unknown_or_not_installed_is_refused(name, message):
    with (
        mock.patch.dict(sys.modules, wandb=None),
        pytest.raises(megatron_rl.UserError, match=message),
    ):
        check_trackers([Hook(name=name)])
