"""A rank that fails alone, freezes or stands still ends the job, which says where it was."""

import os
import re
import signal
import sys
import time

import psutil
import pytest

import megatron_rl
from megatron_rl import RunError
from megatron_rl.engine.learner import Learner
from megatron_rl.model.distributed.network import Network
from megatron_rl.runtime.ending import is_lost_peer
from megatron_rl.runtime.worker import Worker
from tests.support import commands
from tests.support.commands import MEGATRON_RL, write_config
from tests.support.ranks import rank_errors
from tests.support.runs import read_metrics, sampling_config


def _train_with_a_broken_gather(config, rank):
    def fail(*_):
        raise MemoryError("the gather's own words")
        yield

    if os.environ["RANK"] == str(rank):
        Network.gather = fail
    megatron_rl.train(config)


@pytest.mark.parametrize("source", ["embedded", "file"])
def test_a_gather_that_fails_on_one_rank_ends_all_with_its_error(
    source, tiny_model, prompts, rollout_file, tmp_path
):
    """The embedded engine gathers by itself. An export goes the way that a server's weights do."""
    changes = {"parallel": {"pipeline": 2}, "train": {"steps": 1}}
    if source == "file":
        rollout = {"source": "file", "path": str(rollout_file("single_turn"))}
        changes |= {"rollout": rollout, "data": {"path": None}, "rewards": []}
    config = sampling_config(tiny_model(), prompts, tmp_path / "run", **changes)
    for error in rank_errors(2, _train_with_a_broken_gather, config, 1, deadline=60):
        assert "the gather's own words" in str(error)


def _train_until_rank_1_is_stuck(config, how, errors):
    def stuck_here(*_):
        time.sleep(1)
        if how == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)

    def end_as_a_launcher_would(status, end=os._exit):
        os.kill(int(errors.with_suffix(".pid").read_text()), signal.SIGKILL)
        end(status)

    if os.environ["RANK"] == "1":
        Learner.train_policy = stuck_here
        errors.with_suffix(".pid").write_text(str(os.getpid()))
    else:
        sys.stderr, os._exit = errors.open("w"), end_as_a_launcher_would
    megatron_rl.train(config)


@pytest.mark.parametrize(
    ("how", "cause"),
    [("frozen", "rank 1 has given no sign of life"), ("asleep", "no rank has moved")],
)
def test_a_stuck_rank_is_named_with_its_stack(how, cause, tiny_model, prompts, tmp_path):
    changes = {"parallel": {"tensor": 2}, "train": {"stall_timeout": 4}}
    config = sampling_config(tiny_model(), prompts, tmp_path / "run", **changes)
    rank_errors(2, _train_until_rank_1_is_stuck, config, how, tmp_path / "errors", deadline=60)
    said = (tmp_path / "errors").read_text()
    assert said.endswith(f"error: {cause} for 4 s (train.stall_timeout)\n")
    assert re.search(r"rank 1 was last at:\n(  .*\n)*.*in stuck_here", said)


def test_a_slow_rollout_is_no_stall(tiny_model, prompts, tmp_path):
    (tmp_path / "own.py").write_text(
        "import time\nf = lambda completions: time.sleep(5) or [1] * 8"
    )
    changes = {"train": {"stall_timeout": 3, "steps": 1}, "rewards": [f"{tmp_path}/own.py:f"]}
    config = sampling_config(tiny_model(), prompts, tmp_path / "run", **changes)
    assert rank_errors(2, megatron_rl.train, config) == [None, None]
    assert len(read_metrics(config.output_dir)) == 1


def test_a_worker_that_stops_reading_is_ended_with_its_stack():
    worker = Worker("the loader", dict)
    worker.end_if_silent_for(1, "its limit")
    assert worker.call(len) == 0
    time.sleep(0.5)  # for it to get from sending that reply back to reading
    worker._process.send_signal(signal.SIGSTOP)
    with pytest.raises(
        RunError, match=r"(?s)it was at.* in serve.*the loader gave no sign of life for 1 s"
    ):
        worker.call(dict.get, b"x" * 10**7)


@pytest.mark.parametrize("kind", [ConnectionResetError, RuntimeError])
def test_a_users_lost_connection_is_not_blamed_on_a_rank(kind):
    with pytest.raises(kind) as raised:
        raise kind("Connection reset by peer")
    assert not is_lost_peer(raised.value)


@pytest.mark.slow
def test_nothing_outlives_a_launcher_that_is_killed(tiny_model, prompts, tmp_path):
    (tmp_path / "own.py").write_text(
        "import pathlib, re, subprocess\n"
        "def f(completions):\n"
        "    subprocess.Popen(['sleep', '600'])\n"
        f"    pathlib.Path('{tmp_path}/called').touch()\n"
        "    re.match('(a*)*b', 'a' * 60)\n"
    )
    config = sampling_config(
        tiny_model(), prompts, tmp_path / "run", rewards=[f"{tmp_path}/own.py:f"]
    )
    path = write_config(config, tmp_path / "config.yaml")
    with commands.started(*MEGATRON_RL, "train", path, "--nproc=2") as job:
        commands.wait_until((tmp_path / "called").exists)
        family = psutil.Process(job.pid).children(recursive=True)
        assert "sleep" in [each.name() for each in family]
        job.kill()
        _, left = psutil.wait_procs(family, timeout=10)
        left = [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
        for each in left:
            each.kill()
        assert not left


@pytest.mark.slow
def test_neither_a_suspended_launcher_nor_a_hang_up_under_nohup_ends_a_job(
    tiny_model, prompts, tmp_path
):
    changes = {
        "train": {"steps": 10_000, "stall_timeout": 4},
        "rewards": ["tests.support.hooks:noisy"],
    }
    config = sampling_config(tiny_model(), prompts, tmp_path / "run", **changes)
    path, metrics = (
        write_config(config, tmp_path / "config.yaml"),
        tmp_path / "run" / "metrics.jsonl",
    )
    with commands.started("nohup", *MEGATRON_RL, "train", path, "--nproc=2") as job:
        commands.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
        job.send_signal(signal.SIGHUP)
        job.send_signal(signal.SIGSTOP)
        time.sleep(7)
        job.send_signal(signal.SIGCONT)
        time.sleep(2)
        (tmp_path / "run" / "STOP").touch()
        assert "by the stop file" in commands.finish(job).stdout


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tiny_model, prompts, tmp_path):
    path = write_config(
        sampling_config(tiny_model(), prompts, tmp_path / "run"), tmp_path / "c.yaml"
    )
    (tmp_path / "script.py").write_text(
        f"import megatron_rl\nprint('started')\n"
        f"megatron_rl.train(megatron_rl.load_config('{path}'))"
    )
    assert commands.run(sys.executable, tmp_path / "script.py").stdout.count("started") == 1
    assert len(read_metrics(tmp_path / "run")) == 3
