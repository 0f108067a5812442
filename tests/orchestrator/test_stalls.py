"""Whatever stands still ends the job with its stack, and work that makes progress is left alone."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
import torch._inductor.codecache

import megatron_rl
from megatron_rl import RunError
from megatron_rl.checkpoint import torch_dist
from megatron_rl.engine.learner import Learner
from megatron_rl.inference.embedded.decoder import Decoder
from megatron_rl.monitor.record import RunRecord
from megatron_rl.runtime.activity import ThreadActivity, note_progress
from megatron_rl.runtime.background import Background
from megatron_rl.runtime.time_limit import StallPolicy
from tests.support import commands, stand_in
from tests.support.commands import MEGATRON_RL, write_config
from tests.support.ranks import rank_errors
from tests.support.runs import file_config, merge, sampling_config
from tests.support.steps import on_every_rank_after_step, saved_checkpoints

STALL_SECONDS = 2
TIMED_OUT = f"{STALL_SECONDS} s (train.stall_timeout)"
USERS_CODE = """
import ctypes, pathlib, re, time

def has_finished_a_step():
    return pathlib.Path(__file__).with_name("run").joinpath("traces").exists()

def retry_for_ever():
    while True:
        try:
            time.sleep(0.1)
        except:
            pass

def stuck_filter(group, how):
    if not has_finished_a_step():
        return group
    if how == "retries":
        retry_for_ever()
    if how == "backtracks":
        re.match("(a*)*b", "a" * 60)
    if how == "holds the GIL":
        ctypes.PyDLL(None).sleep(600)
    return group

def spinning_loss(logprobs):
    is_second_step = has_finished_a_step()
    while is_second_step:
        pass
    return -logprobs

def slow_reward(completions):
    time.sleep(4)
    return list(range(len(completions)))
"""


@pytest.fixture
def make_config(tiny_model, prompts, rollout_file, tmp_path):
    """Return a function that makes a run's config. A run that need not sample is much cheaper."""
    (tmp_path / "user.py").write_text(USERS_CODE)

    def make(samples=True, **changes):
        base = {"train": {"stall_timeout": STALL_SECONDS}, "checkpoint": {"every": 50}}
        settings = merge(base, changes)
        if samples:
            return sampling_config(tiny_model(), prompts, tmp_path / "run", **settings)
        return file_config(tiny_model(), rollout_file("single_turn"), tmp_path / "run", **settings)

    return make


def stuck_filter(tmp_path, how):
    return {"filters": [{f"{tmp_path}/user.py:stuck_filter": {"how": how}}]}


def stuck_here(*_):
    time.sleep(600)


def freeze_here(*_):
    time.sleep(0.5)  # The watchdog publishes this stack meanwhile.
    os.kill(os.getpid(), signal.SIGSTOP)


def _train_with_fault(config, fault):
    """Train as under a launcher: stderr goes to a file, and one rank's exit ends the others."""
    rank = int(os.environ["RANK"])
    folder = config.output_dir.parent
    (folder / f"{rank}.pid").write_text(str(os.getpid()))
    errors = (folder / f"{rank}.err").open("w")
    os.dup2(errors.fileno(), 2)
    sys.stderr = errors

    def exit_with_the_others(status, end=os._exit):
        for path in folder.glob("*.pid"):
            with contextlib.suppress(ProcessLookupError):
                if path.stem != str(rank):
                    os.kill(int(path.read_text()), signal.SIGKILL)
        end(status)

    def plant():
        if fault and fault[0] == rank:
            setattr(*fault[1:])

    os._exit = exit_with_the_others
    with on_every_rank_after_step(1, plant):
        megatron_rl.train(config)


def last_words(ranks, config, fault=None):
    """Return rank 0's stderr. `fault` is a rank, and a patch that it gets after the first step."""
    assert not any(rank_errors(ranks, _train_with_fault, config, fault, deadline=90))
    return (config.output_dir.parent / "0.err").read_text()


def keep_writing(*_):
    """Stand for a long step, whose progress and writes must not hide a blocked checkpoint."""
    with open(os.devnull, "wb", buffering=0) as file:
        while True:
            file.write(bytes(10**6))
            time.sleep(0.02)


def _train_on_a_blocked_disk(config, rank, has_long_step):
    long_step = mock.patch.object(Learner, "add_policy_gradient", keep_writing)
    with on_every_rank_after_step(1, long_step.start if has_long_step else lambda: None):
        _train_with_fault(config, (rank, os, "fsync", stuck_here))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "has_long_step", "cause"),
    [(1, True, "the write of a checkpoint has not moved"), (2, False, "no rank has moved")],
)
def test_a_blocked_fsync_in_a_save_ends_the_job_with_its_stack(
    ranks, has_long_step, cause, make_config
):
    config = make_config(samples=False, checkpoint={"every": 1})
    arguments = config, ranks - 1, has_long_step
    assert not any(rank_errors(ranks, _train_on_a_blocked_disk, *arguments, deadline=90))
    said = (config.output_dir.parent / "0.err").read_text()
    assert said.endswith(f"error: {cause} for {TIMED_OUT}\n")
    assert re.search(rf"writer of rank {ranks - 1} was last at:\n(  .*\n)*.*os.fsync", said)
    assert "step_1" not in saved_checkpoints(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause", "is_saved"),
    [
        (
            (1, Learner, "add_policy_gradient", freeze_here),
            "rank 1 has given no sign of life",
            False,
        ),
        ((1, Learner, "add_policy_gradient", stuck_here), "no rank has moved", False),
        ((1, Decoder, "advance", stuck_here), "no rank has moved", False),
        ((0, RunRecord, "append", stuck_here), "no rank has moved", True),
    ],
    ids=["frozen rank", "training pass", "decoder", "writing metrics"],
)
def test_a_rank_that_stands_still_is_named_with_its_stack(fault, cause, is_saved, make_config):
    config = make_config(samples=fault[1] is Decoder)
    said = last_words(2, config, fault)
    assert said.endswith(f"error: {cause} for {TIMED_OUT}\n")
    assert re.search(rf"rank {fault[0]} was last at:\n(  .*\n)*.*in {fault[-1].__name__}", said)
    assert saved_checkpoints(config) == ["step_1"] * is_saved


def _train_and_wake_up_during_the_rescue(config):
    """The first write of metrics blocks until the rescue's save has begun, which is slow."""
    save_has_begun = threading.Event()
    write_blocks = torch_dist.write_blocks

    def write_slowly(*arguments):
        save_has_begun.set()
        time.sleep(0.3)
        return write_blocks(*arguments)

    def append(record, metrics):
        save_has_begun.wait()

    def make_update(*_):
        (config.output_dir / "updated").touch()

    torch_dist.write_blocks = write_slowly
    RunRecord.append = append
    _train_with_fault(config, (0, Learner, "add_policy_gradient", make_update))


def test_a_main_thread_that_wakes_up_during_the_rescue_cannot_change_the_weights(make_config):
    config = make_config(samples=False)
    assert rank_errors(1, _train_and_wake_up_during_the_rescue, config) == [None]
    assert saved_checkpoints(config) == ["step_1"]
    assert not (config.output_dir / "updated").exists()


def _stall_during_a_slow_save(config):
    """Rank 1 gets stuck in step 2, and the save of step 1 goes on for longer than the timeout."""
    write_blocks = torch_dist.write_blocks

    def write_slowly(*arguments):
        for _ in range(20):
            time.sleep(STALL_SECONDS / 10)
            note_progress()
        return write_blocks(*arguments)

    torch_dist.write_blocks = write_slowly
    _train_with_fault(config, (1, Learner, "add_policy_gradient", stuck_here))


@pytest.mark.slow
def test_a_stalled_job_completes_the_save_in_flight(make_config):
    config = make_config(samples=False, checkpoint={"every": 1})
    assert not any(rank_errors(2, _stall_during_a_slow_save, config, deadline=90))
    assert "in stuck_here" in (config.output_dir.parent / "0.err").read_text()
    assert saved_checkpoints(config) == ["step_1"]


@pytest.mark.slow
def test_a_filter_that_swallows_its_interruption_ends_the_job_after_a_save(make_config, tmp_path):
    config = make_config(rollout=stuck_filter(tmp_path, "retries"))
    said = last_words(2, config)
    assert said.endswith(f"error: the filter `stuck_filter` was ended after {TIMED_OUT}\n")
    assert "in retry_for_ever" in said
    assert saved_checkpoints(config) == ["step_1"]


@pytest.mark.slow
def test_a_filter_that_retries_for_ever_in_the_loaders_process_ends_the_job_after_a_save(
    make_config, tiny_model, tmp_path
):
    with stand_in.serving("vllm", tiny_model()) as url:
        servers = {"source": "vllm", "urls": [url], "max_staleness": 1}
        # The loader's process imports torch, and holds the GIL for a while as it does so.
        patience = {"stall_timeout": 5}
        config = make_config(rollout=stuck_filter(tmp_path, "retries") | servers, train=patience)
        (error,) = rank_errors(1, megatron_rl.train, config)
    assert "in retry_for_ever" in str(error)
    assert str(error).endswith(
        "the filter `stuck_filter` was ended after 5 s (train.stall_timeout)"
    )
    # The second step is prepared during the first, and so may have passed the filter already.
    assert saved_checkpoints(config) in (["step_1"], ["step_2"])


@pytest.mark.parametrize("code", ["filter", "loss"])
def test_users_code_that_computes_for_ever_is_interrupted(code, make_config, tmp_path):
    changes = {"samples": False, "loss": {"policy": f"{tmp_path}/user.py:spinning_loss"}}
    if code == "filter":
        rollout = stuck_filter(tmp_path, "backtracks") | {"hook_timeout": 1}
        changes = {"rollout": rollout, "train": {"stall_timeout": 60}}
    config = make_config(**changes)
    (error,) = rank_errors(1, megatron_rl.train, config)
    assert re.search(rf"(?s)user.py.*the {code} `.*` was ended after", str(error))
    assert saved_checkpoints(config) == ["step_1"]


@pytest.mark.slow
def test_native_code_that_holds_the_gil_on_the_only_rank_ends_the_job(make_config, tmp_path):
    said = last_words(1, make_config(rollout=stuck_filter(tmp_path, "holds the GIL")))
    assert said.endswith(f"native code that holds the GIL for {TIMED_OUT}\n")
    assert "in stuck_filter" in said


def _train_with_a_slow_disk(config):
    fsync = os.fsync

    def slow_fsync(descriptor):
        time.sleep(STALL_SECONDS / 4)
        fsync(descriptor)

    with (
        mock.patch.object(os, "fsync", slow_fsync),
        mock.patch("megatron_rl.orchestrator.run.Run.export"),
    ):
        megatron_rl.train(config)


@pytest.mark.slow
def test_neither_a_slow_reward_nor_a_slow_save_is_a_stall(make_config, tmp_path):
    """The reward takes twice the timeout, and a save flushes a dozen files at a quarter each.

    The first save runs during the second step's reward, and the run then waits for both saves.
    """
    rewards = [f"{tmp_path}/user.py:slow_reward"]
    config = make_config(train={"steps": 2}, checkpoint={"every": 1}, rewards=rewards)
    assert rank_errors(2, _train_with_a_slow_disk, config) == [None, None]
    assert saved_checkpoints(config) == ["step_1", "step_2"]


@pytest.mark.parametrize(("program", "moves"), [("while True: pass", True), ("input()", False)])
def test_waiting_for_a_compiler_is_progress_while_that_computes(program, moves):
    """This is on a GPU's terms, where the thread's own CPU time does not count."""
    code = f"print(flush=True)\n{program}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", code], **pipes) as compiler:
        compiler.stdout.readline()
        in_torch = {"__name__": torch._inductor.codecache.__name__, "compiler": compiler}
        thread = threading.Thread(target=exec, args=("compiler.wait()", in_torch))
        thread.start()
        activity = ThreadActivity(thread, counts_cpu_time=False)
        # Other tests' children of this process must not count as the compiler.
        with mock.patch("psutil.Process.children", return_value=[psutil.Process(compiler.pid)]):
            readings = [time.sleep(0.3) or activity.has_moved() for _ in range(4)]
        compiler.kill()
        thread.join()
    assert any(readings[2:]) == moves


def test_a_background_process_whose_event_loop_is_blocked_is_ended():
    async def block():
        time.sleep(600)

    with (
        contextlib.closing(Background(True, StallPolicy(1, print))) as background,
        pytest.raises(RunError, match="the loader made no progress for 1 s"),
    ):
        background.submit(block).result()


@pytest.mark.slow
def test_a_job_survives_a_suspended_launcher_and_a_hang_up_but_not_a_killed_launcher(
    make_config, tmp_path
):
    """At the end a reward starts a child and then holds the GIL, and both must still be ended."""
    (tmp_path / "reward.py").write_text(
        "import pathlib, random, re, subprocess\n"
        "def reward(completions):\n"
        f"    if pathlib.Path('{tmp_path}/armed').exists():\n"
        "        subprocess.Popen(['sleep', '600'])\n"
        f"        pathlib.Path('{tmp_path}/called').touch()\n"
        "        re.match('(a*)*b', 'a' * 60)\n"
        "    return [random.random() for _ in completions]\n"
    )
    config = make_config(
        train={"steps": 10_000, "stall_timeout": 4}, rewards=[f"{tmp_path}/reward.py:reward"]
    )
    path = write_config(config, tmp_path / "config.yaml")
    metrics = config.output_dir / "metrics.jsonl"
    with commands.started("nohup", *MEGATRON_RL, "train", path, "--nproc=2") as job:
        commands.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
        job.send_signal(signal.SIGHUP)
        job.send_signal(signal.SIGSTOP)
        time.sleep(7)
        job.send_signal(signal.SIGCONT)
        time.sleep(2)
        (tmp_path / "armed").touch()
        commands.wait_until(lambda: (tmp_path / "called").exists() or job.poll() is not None)
        assert job.poll() is None, job.communicate()

        family = psutil.Process(job.pid).children(recursive=True)
        assert "sleep" in [process.name() for process in family]
        job.kill()
        _, left = psutil.wait_procs(family, timeout=10)
        left = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
        for process in left:
            process.kill()
        assert not left
