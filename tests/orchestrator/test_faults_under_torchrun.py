"""Four real ranks under torchrun. Each start hits one fault, and the next start resumes."""

import os
import signal

import psutil
import pytest

from tests.support import commands, stand_in
from tests.support.commands import MEGATRON_RL, write_config
from tests.support.runs import read_metrics, sampling_config

pytestmark = pytest.mark.slow

HOOKS = """
import os, pathlib, threading, time

def armed(name):
    return (pathlib.Path(os.environ["FAULTS"]) / name).exists()

def reward(completions, **_):
    while armed("stuck reward"):
        time.sleep(1)
    return [len(set(text[0]["content"])) for text in completions]

def crash():
    raise OSError("the thread's own words")

def filter_(group):
    if armed("raising filter"):
        raise KeyError("the filter's own words")
    if armed("resetting filter"):
        raise ConnectionResetError("Connection reset by peer, in the filter")
    if armed("crashing thread"):
        threading.Thread(target=crash).start()
        time.sleep(600)
    return group
"""
# Planted through sitecustomize, since no hook of a user's runs on the other ranks.
ON_RANK_2 = """
import os, pathlib, sys

def watch(event, arguments):
    if event == "pickle.find_class" and arguments[1] == "Pack" and armed.exists():
        raise MemoryError("rank 2's own words")

armed = pathlib.Path(os.environ["FAULTS"]) / "raising rank"
if os.environ.get("RANK") == "2":
    sys.addaudithook(watch)
"""
# The documented bound, for the time-outs below.
SECONDS_TO_END = 60


def workers_of(job):
    return {int(child.environ()["RANK"]): child for child in psutil.Process(job.pid).children()}


FAULTS = [
    ("raising filter", 1, "the filter's own words"),
    ("resetting filter", 0, "Connection reset by peer, in the filter"),
    ("crashing thread", 0, "the thread's own words"),
    ("raising rank", 0, "rank 2's own words"),
    ("killed rank", 0, "rank 3 was killed by SIGKILL"),
    ("frozen rank", 0, "rank 3 has given no sign of life for 15 s"),
    ("stuck reward", 0, "was ended after 2 s"),
    ("dead server", 1, "no server is left"),
    ("silent server", 0, "no answer in 5 s"),
    ("Ctrl-C", 1, "by SIGINT"),
]


@pytest.mark.timeout(1200)
def test_each_fault_ends_the_job_with_its_cause_and_the_next_start_resumes(
    tiny_model, prompts, tmp_path
):
    (tmp_path / "own.py").write_text(HOOKS)
    (tmp_path / "sitecustomize.py").write_text(ON_RANK_2)
    output_dir, variables = tmp_path / "run", {"FAULTS": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    config = sampling_config(
        tiny_model(),
        prompts,
        output_dir,
        parallel={"pipeline": 2},
        rewards=[f"{tmp_path}/own.py:reward"],
        rollout={"filters": [f"{tmp_path}/own.py:filter_"], "hook_timeout": 2},
        train={"steps": 10_000, "stall_timeout": 15},
        checkpoint={"every": 1},
    )
    path = write_config(config, tmp_path / "config.yaml")

    def newest():
        return max(
            (int(each.name[5:]) for each in output_dir.glob("checkpoints/step_*")), default=0
        )

    for fault, staleness, cause in FAULTS:
        before = newest()
        with stand_in.serving("vllm", tiny_model()) as url:
            overrides = [
                "rollout.source=vllm",
                f"rollout.urls=[{url}]",
                f"rollout.max_staleness={staleness}",
            ]
            command = (
                *MEGATRON_RL,
                "train",
                path,
                *overrides,
                "server={timeout: 5, retries: 1}",
                "--nproc=4",
            )
            with commands.started(*command, **variables) as job:
                commands.wait_until(lambda: newest() > before or job.poll() is not None)  # noqa: B023
                assert job.poll() is None, job.communicate()
                family = psutil.Process(job.pid).children(recursive=True)
                (tmp_path / fault).touch()
                if fault == "killed rank":
                    workers_of(job)[3].kill()
                elif fault == "frozen rank":
                    workers_of(job)[3].suspend()
                elif fault == "Ctrl-C":
                    os.killpg(job.pid, signal.SIGINT)
                elif fault.endswith("server"):
                    stand_in.plant(
                        url, **{"exit_after" if fault == "dead server" else "silent_after": 0}
                    )
                result = commands.finish(
                    job, status=130 if fault == "Ctrl-C" else 1, deadline=SECONDS_TO_END
                )
        (tmp_path / fault).unlink()

        last_words = result.stdout if fault == "Ctrl-C" else result.stderr
        assert cause in last_words.splitlines()[-1], f"{fault}: {result.stderr}"
        assert (
            not before or f"resumed from {output_dir}/checkpoints/step_{before}\n" in result.stdout
        )
        _, alive = psutil.wait_procs(family, timeout=5)
        assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE], fault

    assert [step["step"] for step in read_metrics(output_dir)] == list(range(1, newest() + 1))
