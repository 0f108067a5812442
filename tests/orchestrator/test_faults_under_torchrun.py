"""Four real ranks under torchrun. Each start hits one fault, and the next start resumes."""

import os
import signal

import psutil
import pytest

from tests.support import commands, stand_in
from tests.support.commands import MEGATRON_RL, write_config
from tests.support.runs import read_metrics, sampling_config

pytestmark = pytest.mark.slow

USERS_CODE = """
import os, pathlib, threading, time
from megatron_rl.runtime import ending

ending.ECHO_DELAY_SECONDS = 2  # Every rank imports this file, for its loss.

def is_planted(fault):
    return pathlib.Path(__file__).with_name(fault).exists()

def reward(completions, **_):
    while is_planted("stuck reward"):
        time.sleep(1)
    return [len(set(text[0]["content"])) for text in completions]

def crash():
    raise OSError("the thread's own words")

def filter_(group):
    if is_planted("raising filter"):
        raise KeyError("the filter's own words")
    if is_planted("resetting filter"):
        raise ConnectionResetError("Connection reset by peer, in the filter")
    if is_planted("crashing thread"):
        threading.Thread(target=crash).start()
        time.sleep(600)
    return group

def loss(logprobs, advantages):
    if is_planted("raising rank") and os.environ["RANK"] == "2":
        raise MemoryError("rank 2's own words")
    return -advantages * logprobs
"""
# This is the bound that the manual gives, for the timeouts in the config below.
SECONDS_TO_END = 60
# Each entry has a fault, the `rollout.max_staleness` to meet it with, and the job's last words.
FAULTS = [
    ("raising filter", 1, "the filter's own words"),
    ("resetting filter", 0, "Connection reset by peer, in the filter"),
    ("crashing thread", 0, "the thread's own words"),
    ("raising rank", 0, "rank 2's own words"),
    ("killed rank", 0, "rank 3 was killed by SIGKILL"),
    ("frozen rank", 0, "rank 3 has given no sign of life for 8 s"),
    ("stuck reward", 0, "was ended after 1 s"),
    ("dead server", 1, "no server is left"),
    ("silent server", 0, "no answer in 3 s"),
    ("Ctrl-C", 1, "by SIGINT"),
]


def process_of_rank(job, rank):
    children = psutil.Process(job.pid).children()
    (process,) = [child for child in children if child.environ().get("RANK") == str(rank)]
    return process


def plant(fault, job, url, folder):
    (folder / fault).touch()
    if fault == "killed rank":
        process_of_rank(job, 3).kill()
    elif fault == "frozen rank":
        process_of_rank(job, 3).suspend()
    elif fault == "Ctrl-C":
        os.killpg(job.pid, signal.SIGINT)
    elif fault == "dead server":
        stand_in.plant(url, exit_after=0)
    elif fault == "silent server":
        stand_in.plant(url, silent_after=0)


@pytest.mark.timeout(1200)
def test_each_fault_ends_the_job_with_its_cause_and_the_next_start_resumes(
    tiny_model, prompts, tmp_path
):
    (tmp_path / "user.py").write_text(USERS_CODE)
    output_dir = tmp_path / "run"
    config = sampling_config(
        tiny_model(),
        prompts,
        output_dir,
        parallel={"pipeline": 2},
        rewards=[f"{tmp_path}/user.py:reward"],
        loss={"policy": f"{tmp_path}/user.py:loss"},
        rollout={"filters": [f"{tmp_path}/user.py:filter_"], "hook_timeout": 1},
        train={"steps": 10_000, "stall_timeout": 8},
        checkpoint={"every": 1},
    )
    path = write_config(config, tmp_path / "config.yaml")

    def newest_step():
        names = [folder.name for folder in output_dir.glob("checkpoints/step_*")]
        return max((int(name.removeprefix("step_")) for name in names), default=0)

    for fault, staleness, cause in FAULTS:
        start = newest_step()
        with stand_in.serving("vllm", tiny_model()) as url:
            overrides = [
                "rollout.source=vllm",
                f"rollout.urls=[{url}]",
                f"rollout.max_staleness={staleness}",
                "server={timeout: 3, retries: 1}",
            ]
            with commands.started(*MEGATRON_RL, "train", path, *overrides, "--nproc=4") as job:
                commands.wait_until(lambda: newest_step() > start or job.poll() is not None)  # noqa: B023
                assert job.poll() is None, job.communicate()
                family = psutil.Process(job.pid).children(recursive=True)
                plant(fault, job, url, tmp_path)
                status = 130 if fault == "Ctrl-C" else 1
                result = commands.finish(job, status=status, deadline=SECONDS_TO_END)
        (tmp_path / fault).unlink()

        last_words = result.stdout if fault == "Ctrl-C" else result.stderr
        assert cause in last_words.splitlines()[-1], f"{fault}: {result.stderr}"
        assert not start or f"resumed from {output_dir}/checkpoints/step_{start}\n" in result.stdout
        _, alive = psutil.wait_procs(family, timeout=5)
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive), fault

    steps = [metrics["step"] for metrics in read_metrics(output_dir)]
    assert steps == list(range(1, newest_step() + 1))
