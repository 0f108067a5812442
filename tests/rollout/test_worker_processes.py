"""Workers and all processes that they start end with their owner. A suspension is no timeout."""

import os
import signal
import subprocess
import sys
import time

import pytest

from megatron_rl.runtime.errors import ProcessLost
from megatron_rl.runtime.supervised import SupervisedProcess
from megatron_rl.runtime.worker import Worker
from tests.support import commands
from tests.support.liveness import is_running

# This plays the trainer's part. It runs an agent exactly as a run does, but needs no model.
TRAINER = """
import asyncio, os, re, subprocess, sys
from megatron_rl.config import RolloutConfig
from megatron_rl.rollout.agents.host import AgentHost
from megatron_rl.rollout.episode_processes import EpisodeProcesses

def agent(base_url):
    child = subprocess.Popen(["/bin/sleep", "600"], start_new_session=True, env={})
    # The shell exits at once, so its background job is an orphan, as a daemon is.
    script = "/bin/sleep 600 >/dev/null & echo $!"
    daemon = subprocess.check_output(["/bin/sh", "-c", script], start_new_session=True, env={})
    print(os.getpid(), child.pid, int(daemon), flush=True)
    re.match("(a*)*b", "a" * 60)  # This holds the GIL, so no other thread of the worker can run.

async def main():
    config = RolloutConfig(agent=agent)
    processes = EpisodeProcesses(AgentHost, [config.agent], config)
    async with processes.open_episode(0, False) as episode:
        await episode.ask(AgentHost.run, {"base_url": "http://127.0.0.1/v1"}, 0)

asyncio.run(main())
"""

SUSPENDED_OWNER = """
import asyncio, os, sys, time
from megatron_rl.runtime.worker import Worker

def wait_for_file(_, path):
    print("waiting", flush=True)
    while not os.path.exists(path):
        time.sleep(0.05)
    return "finished"

print(asyncio.run(Worker("the worker", dict).ask(wait_for_file, sys.argv[1], timeout=3)))
"""


def test_an_agents_children_in_new_sessions_end_when_the_trainer_gets_sigkill():
    with commands.started(sys.executable, "-c", TRAINER) as trainer:
        pids = list(map(int, trainer.stdout.readline().split()))
        try:
            assert list(map(is_running, pids)) == [True] * 3
            os.killpg(trainer.pid, signal.SIGKILL)
            commands.wait_until(lambda: not any(map(is_running, pids)), 30)
        finally:
            for pid in filter(is_running, pids):
                os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("ending", ["closed", "crashed"])
def test_a_daemon_ends_with_the_worker_that_started_it(ending):
    worker = Worker("the worker", dict)
    # A lambda is pickled by value. Otherwise the worker would import this module, and so torch.
    command = ["/bin/sh", "-c", "/bin/sleep 600 >/dev/null & echo $!"]
    daemon = worker.call(
        lambda _: int(subprocess.check_output(command, start_new_session=True, env={}))
    )
    assert is_running(daemon)
    if ending == "closed":
        worker.close()
    else:
        with pytest.raises(ProcessLost, match="died, with status -9"):
            worker.call(lambda _: os.killpg(0, signal.SIGKILL))
    assert not is_running(daemon)


@pytest.mark.parametrize(
    ("on_sigterm", "grace_seconds", "status"), [("exit 7", 60, 7), ("", 0.2, -9)]
)
def test_terminate_sends_sigterm_and_kills_a_command_that_ignores_it(
    on_sigterm, grace_seconds, status, tmp_path
):
    script = f"trap '{on_sigterm}' TERM; touch {tmp_path}/ready; sleep 600 & wait"
    process = SupervisedProcess(["sh", "-c", script], os.environ)
    commands.wait_until((tmp_path / "ready").exists)
    assert process.poll() is None
    process.terminate(grace_seconds)
    assert process.poll() == status


def test_the_time_for_which_a_job_is_suspended_does_not_count_towards_a_timeout(tmp_path):
    with commands.started(sys.executable, "-c", SUSPENDED_OWNER, tmp_path / "go") as owner:
        assert owner.stdout.readline() == "waiting\n"
        owner.send_signal(signal.SIGSTOP)
        time.sleep(3.2)
        owner.send_signal(signal.SIGCONT)
        time.sleep(0.2)  # A limit on the wall clock would expire now.
        (tmp_path / "go").touch()
        assert commands.finish(owner).stdout == "finished\n"
