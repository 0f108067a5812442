"""`launch/torchrun.sh` restarts a job that has lost a rank or a node, and no other job."""

import contextlib
import os
import signal
import socket
import sys
import threading

import psutil
import pytest

from megatron_rl.orchestrator import run_folder
from megatron_rl.orchestrator.stopping import start_of_job
from megatron_rl.runtime.outcome import RESTART_VARIABLE
from tests.support import commands
from tests.support.ports import free_port

SCRIPT = "launch/torchrun.sh", "config.yaml"


def cluster(nodes):
    """Return the variables that all nodes of a job on loopback share."""
    return {"NODES": str(nodes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}


@contextlib.contextmanager
def started_nodes(variables, command=SCRIPT):
    """Start the script for each node of a job, and yield the processes."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(commands.started(*command, NODE_RANK=str(node), **variables))
            for node in range(int(variables["NODES"]))
        ]


def last_line(result):
    return result.stderr.splitlines()[-1]


def test_each_kind_of_loss_is_restarted_and_leaves_no_process(scripted):
    plan = ["die", "stall", "lose the loader", "finish"]
    result = commands.run(*SCRIPT, **scripted.variables(plan))
    assert "restart 1 of 3, because a rank or its torchrun was killed" in result.stderr
    assert "restart 2 of 3, because no rank has moved\n" in result.stderr
    assert "restart 3 of 3, because the loader died\n" in result.stderr
    assert [start["is_restart"] for start in scripted.starts()] == [False, True, True, True]
    assert not any(psutil.pid_exists(start["leftover"]) for start in scripted.starts())
    (job_start,) = {start["job_start"] for start in scripted.starts()}
    assert job_start.isdigit()


def test_max_minutes_counts_from_the_start_of_the_script(monkeypatch):
    monkeypatch.setenv("MEGATRON_RL_JOB_START", "1234")
    assert start_of_job() == 1234


@pytest.mark.parametrize(
    ("plan", "variables", "status", "message"),
    [
        (["stall", "stall"], {"MAX_RESTARTS": "1"}, 75, "no rank has moved"),
        (["lose the servers"] * 2, {"MAX_RESTARTS": "1"}, 75, "no server is left"),
        (["die"], {"COMMAND": "verify"}, 75, "was killed"),
        (["die", "mistake"], {}, 2, "a row has no prompt"),
        (["bad option"], {}, 2, "the command line is wrong"),
        (["fill the disk"], {}, 1, "the disk is full"),
        (["die after STOP"], {}, 1, "after its stop file had appeared"),
        ([], {"MAX_RESTARTS": "many"}, 2, "MAX_RESTARTS must be a whole number"),
        ([], {"NODES": "2", "NODE_RANK": "2"}, 2, "NODE_RANK counts from 0"),
        ([], {"NODES": "3", "NODE_RANK": "0", "JOIN_SECONDS": "1"}, 75, "for node 1, node 2."),
    ],
)
def test_the_script_ends_with_the_cause(plan, variables, status, message, scripted):
    variables = scripted.variables(plan) | cluster(1) | variables
    result = commands.run(*SCRIPT, status=status, **variables)
    assert message in last_line(result)
    assert len(scripted.starts()) == len(plan)


@pytest.mark.parametrize(
    ("action", "status"), [("stop at a signal", 0), ("die at a signal", 1)], ids=["saved", "not"]
)
def test_a_signal_on_one_node_is_followed_by_no_restart_on_any(action, status, scripted):
    with started_nodes(scripted.variables([action], ["die"]) | cluster(2)) as nodes:
        commands.wait_until(scripted.starts)
        nodes[0].send_signal(signal.SIGTERM)
        for node in nodes:
            commands.finish(node, status)
    assert len(scripted.starts(0)) == len(scripted.starts(1)) == 1


def test_all_nodes_restart_together_and_all_end_with_one_nodes_mistake(scripted):
    plans = ["die", "stall"], ["finish", "die"], ["die", "mistake"]
    with started_nodes(scripted.variables(*plans) | cluster(3)) as nodes:
        for node in nodes:
            assert last_line(commands.finish(node, 2)) == "error: a row has no prompt"
    ports = [
        [word for start in scripted.starts(node) for word in start["arguments"] if "port" in word]
        for node in range(3)
    ]
    assert ports[0] == ports[1] == ports[2]
    assert len(set(ports[0])) == 2


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_rejoins_and_the_restarts_stay_bounded(lost, scripted):
    plans = [["die when told", "die"]] * 2
    variables = scripted.variables(*plans) | cluster(2) | {"MAX_RESTARTS": "1"}
    with started_nodes(variables) as nodes:
        commands.wait_until(lambda: scripted.starts(0) and scripted.starts(1))
        nodes[lost].kill()
        commands.wait_until(lambda: not psutil.pid_exists(scripted.starts(lost)[0]["leftover"]))
        (scripted.folder / "die").touch()
        rejoined = commands.run(*SCRIPT, NODE_RANK=str(lost), status=75, **variables)
        survivor = commands.finish(nodes[1 - lost], 75)
    assert f"restart 1 of 1, because node {lost} was lost" in survivor.stderr
    assert "giving up after restart 1" in rejoined.stderr
    assert [start["is_restart"] for start in scripted.starts(lost)] == [False, True]


IMPATIENT_NODE = """
import sys
from megatron_rl.runtime import nodes, restarts

nodes.SILENT_SECONDS = 2
restarts.SECONDS_TO_END = 0.2
sys.exit(restarts.main())
"""


@pytest.mark.parametrize("hanging", [0, 1])
def test_ranks_that_wait_for_a_failed_node_are_killed(hanging, scripted):
    """The nodes are started without the script, to shorten their patience."""
    plans = [["die at a signal" if node == hanging else "mistake"] for node in range(2)]
    options = f"--nodes=2 --master-addr=127.0.0.1 --master-port={free_port()} --max-restarts=3"
    line = f'exec "$0" -c "$1" {options} --join-seconds=60 --node-rank=$NODE_RANK unused'
    command = "sh", "-c", line, sys.executable, IMPATIENT_NODE
    variables = scripted.variables(*plans) | {"NODES": "2"}
    with started_nodes(variables, command) as nodes:
        for node in nodes:
            commands.finish(node, 2, deadline=60)


CUT_NETWORK = """
ip link set lo up
options="--nodes=2 --master-addr=127.0.0.1 --master-port=29500 --max-restarts=0 --join-seconds=60"
for node in 0 1; do
  NODE_RANK=$node "$0" -c "$1" $options --node-rank=$node unused &
done
until test -e "$FOLDER/starts_0.jsonl" -a -e "$FOLDER/starts_1.jsonl"; do sleep 0.1; done
ip link set lo down
wait
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")
def test_a_node_that_falls_silent_without_closing_its_connection_is_lost(scripted):
    command = "unshare", "--net", "sh", "-c", CUT_NETWORK, sys.executable, IMPATIENT_NODE
    variables = scripted.variables(["die at a signal"], ["die at a signal"])
    errors = commands.run(*command, deadline=60, **variables).stderr
    assert "node 0 was lost" in errors
    assert "node 1 was lost" in errors


def test_a_master_port_that_is_in_use_is_named(scripted):
    variables = scripted.variables([]) | cluster(2) | {"NODE_RANK": "0"}
    with socket.create_server(("127.0.0.1", int(variables["MASTER_PORT"]))):
        result = commands.run(*SCRIPT, status=2, **variables)
    assert "set another MASTER_PORT" in last_line(result)


def test_a_restart_waits_for_the_lock_of_the_failed_start(tmp_path, monkeypatch):
    monkeypatch.setenv(RESTART_VARIABLE, "1")
    with contextlib.ExitStack() as failed_start:
        failed_start.enter_context(run_folder.claimed(tmp_path))
        is_released = threading.Event()
        threading.Timer(0.1, lambda: (is_released.set(), failed_start.close())).start()
        with run_folder.claimed(tmp_path):
            assert is_released.is_set()


# This filter runs on rank 0. It holds step 2 up for as long as the file `hold` exists, and it drops
# every group if the file `drop` exists.
OBEDIENT_FILTER = """
import pathlib, time

def obey(group, folder):
    folder = pathlib.Path(folder)
    if (folder / "drop").exists():
        return []
    metrics = folder / "run" / "metrics.jsonl"
    while (folder / "hold").exists() and metrics.exists() and metrics.read_text():
        time.sleep(0.05)
    return group
"""


def obedient_command(job, folder):
    """Return the command that trains with `OBEDIENT_FILTER`, and saves after every step."""
    (folder / "filters.py").write_text(OBEDIENT_FILTER)
    obey = {f"{folder}/filters.py:obey": {"folder": str(folder)}}
    filters = f"rollout.filters=[mask_truncated, {obey}]"
    return "launch/torchrun.sh", job.path, filters, "checkpoint.every=1"


@pytest.mark.slow
def test_sigterm_lets_real_ranks_save_and_the_script_then_succeeds(job, tmp_path):
    (tmp_path / "hold").touch()
    with commands.started(*obedient_command(job, tmp_path), RANKS_PER_NODE="1") as script:
        commands.wait_until((job.output_dir / "checkpoints" / "step_1").exists)
        script.send_signal(signal.SIGTERM)
        next(line for line in script.stderr if "closing signal SIGTERM" in line)
        (tmp_path / "hold").unlink()
        result = commands.finish(script)
    assert "by SIGTERM" in result.stdout
    assert "resumed from" not in result.stdout


@pytest.mark.slow
def test_a_real_run_error_is_not_restarted(job, tmp_path):
    (tmp_path / "drop").touch()
    command = *obedient_command(job, tmp_path), "rollout.max_empty_steps=1"
    variables = {"RANKS_PER_NODE": "2", "PATH": commands.path_with_forked_programs()}
    result = commands.run(*command, status=1, **variables)
    assert "had nothing to train on" in last_line(result)
    assert "restart 1" not in result.stderr


@pytest.mark.slow
def test_a_real_mistake_on_the_second_node_ends_both(job):
    """Only the second node lacks the model, so the ranks find out after they have connected."""
    variables = cluster(2) | {"RANKS_PER_NODE": "1", "PATH": commands.path_with_forked_programs()}
    line = 'exec "$@" $(test $NODE_RANK = 1 && echo model.path=$0)'
    command = "sh", "-c", line, job.path.parent, "launch/torchrun.sh", job.path
    with started_nodes(variables, command) as nodes:
        for node in nodes:
            result = commands.finish(node, 2)
            assert "config.json" in last_line(result)
            assert "restart 1" not in result.stderr
