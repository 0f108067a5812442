"""A real, private Slurm on loopback. Needs Debian's slurm-wlm, and root."""

import contextlib
import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from tests.support import commands
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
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
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes=ALL Default=YES
"""

# Holds the first step until the signal has been turned into a stop file.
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
    """Runs a Slurm command, and returns its output."""
    assert shutil.which("slurmctld"), "install Slurm: apt-get install slurm-wlm"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(64))
        host, ports = socket.gethostname().split(".")[0], (free_port(), free_port())
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(
            commands.started("munged", "-F", "-f", f"--socket={folder}/munge.socket", *files)
        )
        commands.wait_until((folder / "munge.socket").exists)
        for daemon in (["slurmctld"], ["slurmd", "-N", "localhost"]):
            stack.enter_context(commands.started(*daemon, "-D", **variables))

        def run(*command, **extra):
            return commands.run(*command, **variables, **extra).stdout.strip()

        commands.wait_until(lambda: run("sinfo", "-h", "-o", "%T") == "idle")
        try:
            yield run
        finally:
            run("scancel", "--partition=test")


def test_the_sbatch_script_through_a_signal_a_requeue_and_a_resume(slurm, job, tmp_path):
    (tmp_path / "own.py").write_text(WAITING_FILTER)
    waiting = {f"{tmp_path}/own.py:wait_for_stop": {"folder": str(job.output_dir)}}
    filters = f"rollout.filters=[mask_truncated, {waiting}]"
    log = tmp_path / "job.log"
    script = "launch/slurm.sbatch", job.path, job.output_dir, filters
    number = slurm("sbatch", "--parsable", f"--output={log}", *script, RANKS_PER_NODE="2")

    def state():
        return slurm("squeue", "-h", "--states=all", "-j", number, "-o", "%T")

    commands.wait_until((job.output_dir / "training").exists)
    slurm("scancel", "--batch", "--signal=USR1", number)
    commands.wait_until(lambda: state() not in ("RUNNING", "COMPLETING"))
    assert state() == "PENDING", log.read_text()
    assert "stopped after step 1 by the stop file" in log.read_text()

    slurm("scontrol", "update", f"JobId={number}", "StartTime=now")  # Slurm would wait a while
    commands.wait_until(lambda: state() in ("COMPLETED", "FAILED"), 240)
    assert state() == "COMPLETED", log.read_text()
    assert "resumed from" in log.read_text()
    job.assert_done_right()


def test_plain_srun(slurm, job):
    assert "on DP 2" in slurm("srun", "--ntasks=2", *commands.MEGATRON_RL, "train", job.path)
    job.assert_done_right()
