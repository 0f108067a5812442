"""The Slurm scripts work on a real, private Slurm cluster of two nodes on loopback.

These tests need root and Debian's slurm-wlm.
"""

import contextlib
import json
import os
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import commands, stand_in
from tests.support.own_loops import tiny_grpo
from tests.support.ports import free_port
from tests.support.runs import read_metrics, sampling_config

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
NodeName=127.0.0.1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=127.0.0.2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=test Nodes=ALL Default=YES
"""

# This filter delays the first step until the batch script has turned the signal into a stop file.
WAITING_FILTER = """
import os, pathlib, time

def wait_for_stop(group, folder):
    folder = pathlib.Path(folder)
    (folder / "training").touch()
    while "SLURM_RESTART_COUNT" not in os.environ and not (folder / "STOP").exists():
        time.sleep(0.1)
    return group
"""


@pytest.fixture(scope="module")
def slurm():
    """Start the Slurm daemons, and yield a function that runs a command and returns its output."""
    assert shutil.which("slurmctld"), "install Slurm: apt-get install slurm-wlm"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(64))
        host = socket.gethostname().split(".")[0]
        ports = [free_port() for _ in range(3)]
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(
            commands.started("munged", "-F", "-f", f"--socket={folder}/munge.socket", *files)
        )
        commands.wait_until((folder / "munge.socket").exists)
        for daemon in (["slurmctld"], ["slurmd", "-N", "127.0.0.1"], ["slurmd", "-N", "127.0.0.2"]):
            stack.enter_context(commands.started(*daemon, "-D", **variables))

        def run(*command, **extra):
            return commands.run(*command, **variables, **extra).stdout.strip()

        commands.wait_until(lambda: run("sinfo", "-h", "-o", "%T") == "idle")
        try:
            yield run
        finally:
            run("scancel", "--partition=test")


def test_the_sbatch_script_stops_on_a_signal_requeues_and_resumes(slurm, job, tmp_path):
    (tmp_path / "filters.py").write_text(WAITING_FILTER)
    waiting = {f"{tmp_path}/filters.py:wait_for_stop": {"folder": str(job.output_dir)}}
    filters = f"rollout.filters=[mask_truncated, {waiting}]"
    log = tmp_path / "job.log"
    script = "launch/slurm.sbatch", job.path, job.output_dir, filters
    variables = {"RANKS_PER_NODE": "1", "PATH": commands.path_with_forked_programs()}
    job_id = slurm("sbatch", "--parsable", f"--output={log}", "--nodes=2", *script, **variables)

    def state():
        return slurm("squeue", "-h", "--states=all", "-j", job_id, "-o", "%T")

    commands.wait_until((job.output_dir / "training").exists)
    slurm("scancel", "--batch", "--signal=USR1", job_id)
    commands.wait_until(lambda: state() not in ("RUNNING", "COMPLETING"))
    assert state() == "PENDING", log.read_text()
    assert "stopped after step 1 by the stop file" in log.read_text()

    commands.wait_until(lambda: state() in ("COMPLETED", "FAILED"), 240)
    assert state() == "COMPLETED", log.read_text()
    assert "resumed from" in log.read_text()
    assert log.read_text().count("on DP 2") == 2
    job.assert_matches_reference()


class Submitted:
    """A `ScriptedJob` that has been submitted to both nodes with `launch/slurm.sbatch`."""

    def __init__(self, slurm, scripted, *plans, **variables):
        self._slurm = slurm
        self.log = scripted.folder / "job.log"
        options = "--parsable", f"--output={self.log}", "--nodes=2"
        script = "launch/slurm.sbatch", "config.yaml", scripted.folder
        self.id = slurm("sbatch", *options, *script, **scripted.variables(*plans), **variables)

    def field(self, name):
        return self._slurm("squeue", "-h", "--states=all", "-j", self.id, "-O", name)

    def wait_for(self, *states):
        commands.wait_until(lambda: time.sleep(0.3) or self.field("State") in states)

    def exit_status(self):
        self.wait_for("COMPLETED", "FAILED")
        return os.waitstatus_to_exitcode(int(self.field("exit_code")))


@pytest.mark.parametrize(
    ("last_action", "status", "message"),
    [
        ("mistake", 2, "error: a row has no prompt"),
        ("fill the disk", 1, "error: the disk is full"),
    ],
)
def test_a_job_restarts_after_a_loss_and_not_after_an_error(
    last_action, status, message, slurm, scripted
):
    job = Submitted(slurm, scripted, ["die", "die"], ["die", last_action])
    assert job.exit_status() == status
    assert message in job.log.read_text()
    assert [start["is_restart"] for start in scripted.starts(0)] == [False, True]
    assert job.field("RestartCnt") == "0"


def test_a_node_that_goes_down_counts_as_a_restart_and_preemption_does_not(slurm, scripted):
    plan = ["die at a signal", "die at a signal", "die"]
    job = Submitted(slurm, scripted, plan, plan, MAX_RESTARTS="1")
    commands.wait_until(lambda: len(scripted.starts(0)) == len(scripted.starts(1)) == 1)
    slurm("scontrol", "requeue", job.id)  # Preemption does the same to a job.
    commands.wait_until(lambda: len(scripted.starts(0)) == len(scripted.starts(1)) == 2)
    assert "restart 1" not in job.log.read_text()

    slurm("scontrol", "update", "NodeName=127.0.0.2", "State=DOWN", "Reason=test")
    try:
        job.wait_for("PENDING")
    finally:
        slurm("scontrol", "update", "NodeName=127.0.0.2", "State=RESUME")
    assert job.exit_status() == 75
    assert "restart 1 of 1" in job.log.read_text()
    assert "giving up after 1 restarts" in job.log.read_text()
    assert len(scripted.starts(0)) == 3


def test_a_cancelled_job_is_not_restarted(slurm, scripted):
    job = Submitted(slurm, scripted, ["die at a signal"], ["die at a signal"])
    commands.wait_until(lambda: scripted.starts(0) and scripted.starts(1))
    slurm("scancel", job.id)
    job.wait_for("CANCELLED")
    assert "restart 1" not in job.log.read_text()
    assert len(scripted.starts(0)) == 1


def test_a_server_that_cannot_start_fails_the_job(slurm, scripted):
    (scripted.folder / "vllm").write_text("#!/bin/sh\necho vllm is broken; exit 1")
    (scripted.folder / "vllm").chmod(0o755)
    log = scripted.folder / "job.log"
    script = "launch/slurm_with_servers.sbatch", "config.yaml", scripted.folder
    variables = {"SERVER": "vllm", "MODEL": "model", "SERVER_PORT": str(free_port())}
    options = "--wait", "--nodes=2", f"--output={log}"
    slurm("sbatch", *options, *script, status=2, **variables, **scripted.variables([]))
    assert log.read_text().count("vllm is broken") == 1
    assert "exited during its start-up" in log.read_text()
    assert not scripted.starts()


def test_plain_srun_trains_on_two_nodes(slurm, job):
    assert "on DP 2" in slurm("srun", "--nodes=2", *commands.MEGATRON_RL, "train", job.path)
    job.assert_matches_reference()


def test_a_users_own_loop_runs_once_on_two_nodes(slurm, tiny_model, tmp_path):
    script = tmp_path / "grpo.py"
    script.write_text(tiny_grpo(tiny_model(), tmp_path / "run"))
    printed = slurm("srun", "--nodes=2", sys.executable, script)
    assert "on DP 2" in printed
    assert printed.count("step 2: reward") == 1
    assert (tmp_path / "run" / "model" / "config.json").exists()


# This program replaces vLLM or SGLang. It records its keys, its arguments and any key that `ps`
# shows, and then runs the tests' stand-in server.
RECORDING_SERVER = """
import json, os, runpy, sys, psutil

kind = os.environ["SERVER"]
keys = [key for name, key in os.environ.items() if name.startswith(kind.upper()) and "KEY" in name]
shown = [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
with open(os.environ["NOTES"], "w") as notes:
    keys_shown = [key for key in keys if key in str(shown)]
    json.dump({"keys": keys, "keys_shown": keys_shown, "arguments": sys.argv}, notes)
sys.argv[1] = kind  # for `serve` or `--model-path`
runpy.run_module("tests.support.stand_in", run_name="__main__")
"""


@pytest.mark.parametrize(("kind", "key_count"), [("vllm", 1), ("sglang", 2)])
def test_one_job_runs_the_trainer_and_servers_with_new_secret_keys(
    kind, key_count, slurm, tiny_model, prompts, tmp_path
):
    (tmp_path / "vllm").write_text(f"#!{sys.executable}{RECORDING_SERVER}")
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang" / "launch_server.py").write_text(RECORDING_SERVER)
    config = commands.write_config(
        sampling_config("set by the script", prompts, "unused"), tmp_path / "config.yaml"
    )
    slurm(
        *("sbatch", "--wait", "--nodes=2", f"--output={tmp_path}/job.log"),
        *("launch/slurm_with_servers.sbatch", config, tmp_path / "run"),
        SERVER=kind,
        SERVER_OPTIONS="""--weight-transfer-config '{"backend": "nccl"}' """,
        SERVER_PORT=str(free_port()),
        MODEL=str(tiny_model()),
        RANKS_PER_NODE="1",
        PATH=f"{tmp_path}:{commands.path_with_forked_programs()}",
        PYTHONPATH=f"{tmp_path}:{commands.ROOT}",
        NOTES=str(tmp_path / "notes.json"),
        **stand_in.KEYS,  # The script must replace keys that the user's shell still has.
    )
    ratios = [step["is_ratio_max"] for step in read_metrics(tmp_path / "run")]
    assert ratios == pytest.approx([1, 1, 1], abs=1e-4)

    notes = json.loads((tmp_path / "notes.json").read_text())
    assert [len(key) for key in set(notes["keys"])] == [64] * key_count
    assert not notes["keys_shown"]
    assert '{"backend": "nccl"}' in notes["arguments"]
    assert ("--middleware" in notes["arguments"]) == (kind == "vllm")
    for path in (tmp_path / "job.log", tmp_path / "run" / "config.yaml"):
        assert not [key for key in notes["keys"] if key in path.read_text()]
