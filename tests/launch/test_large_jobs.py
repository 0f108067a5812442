"""Faults that appear only with many ranks, several nodes or a large model, at a small size."""

import json
import os
import resource
import sys
import time
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

import megatron_rl
from megatron_rl import UserError
from megatron_rl.orchestrator import exporter
from megatron_rl.parallel import control as control_module
from megatron_rl.parallel.watchdog import Watchdog
from megatron_rl.parallel.world import joined_job
from megatron_rl.runtime.open_files import allow_connections_from
from tests.support import commands
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import file_config


def _train_with_a_slow_disk(config, marker):
    """Train, and return for each weight sent whether rank 0 had reached its own last weight."""
    send = dist.send
    write_adapter = exporter.write_adapter
    was_ready = []

    def delay_last_weight(weights):
        for name, tensor in weights:
            if name == "model.layers.0.mlp.down_proj.lora_B":
                time.sleep(0.3)
                marker.touch()
            yield name, tensor

    def recording_send(tensor, *arguments):
        if tensor.is_floating_point():
            was_ready.append(marker.exists())
        send(tensor, *arguments)

    def write_slowly(folder, weights, *arguments):
        write_adapter(folder, delay_last_weight(weights), *arguments)

    with (
        mock.patch.object(dist, "send", recording_send),
        mock.patch.object(exporter, "write_adapter", write_slowly),
    ):
        megatron_rl.train(config)
    return was_ready


def test_a_later_stage_sends_no_lora_factors_while_rank_0_is_busy_with_earlier_ones(
    tiny_model, rollout_file, tmp_path
):
    """An early send would time out on GPUs, where it connects the ranks with a short timeout."""
    config = file_config(
        tiny_model(),
        rollout_file("single_turn"),
        tmp_path / "run",
        model={"lora": {}},
        parallel={"pipeline": 2},
        train={"steps": 1},
    )
    _, was_ready = run_ranks(2, _train_with_a_slow_disk, config, tmp_path / "marker")
    assert was_ready
    assert all(was_ready)


def _join_with_few_spare_files():
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 8, hard_limit))
    with joined_job() as control, Watchdog(control, 60):
        return control.all_gather(control.rank)


def test_ranks_connect_whatever_the_soft_limit_on_open_files():
    assert run_ranks(4, _join_with_few_spare_files, deadline=60) == [[0, 1, 2, 3]] * 4


def _join_512_ranks_under_a_hard_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    allow_connections_from(512)


def test_too_low_a_hard_limit_on_open_files_is_reported():
    (error,) = rank_errors(1, _join_512_ranks_under_a_hard_limit)
    assert isinstance(error, UserError)
    assert "`ulimit -Hn` is 1024" in str(error)


@pytest.mark.slow
def test_the_control_plane_of_512_ranks_takes_steps_within_the_default_limit_on_open_files():
    """Linux's default is a soft limit of 1,024 files and a hard limit of 4,096."""
    program = sys.executable, "-m", "tests.launch.simulated_ranks", 512
    limits = 'ulimit -Sn 1024; ulimit -Hn 4096; exec "$@"'
    result = commands.run("sh", "-c", limits, "sh", *program, deadline=500)
    seen = json.loads(result.stdout.splitlines()[-1])

    # Each of the 64 replicas has 8 ranks, and was sent its number times that of the step.
    assert seen["totals"] == [step * 8 * sum(range(64)) for step in (1, 2)]
    assert seen["error"] == "rank 511 failed: its disk is full"
    assert seen["ranks_with_heartbeats"] == 512
    assert seen["neighbours"] == [(rank - 1) % 512 for rank in range(512)]
    first, *others = seen["open_files"]
    assert first < 1024
    assert max(others) < 100


def _train_with_connections_on_demand(config):
    with mock.patch.object(control_module, "LARGEST_FULL_MESH", 0):
        megatron_rl.train(config)


def test_ranks_that_connect_on_demand_train_correctly(job):
    """Large jobs connect like this."""
    parallel = job.config.parallel.model_copy(update={"pipeline": 2})
    config = job.config.model_copy(update={"parallel": parallel})
    run_ranks(4, _train_with_connections_on_demand, config)
    job.assert_matches_reference()


PRINT_TORCHRUNS_LIMIT = """
import os, resource
from megatron_rl.runtime.open_files import allow_connections_from

allow_connections_from(1)
print(*resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE))
"""


@pytest.mark.slow
def test_a_rank_raises_the_limit_of_the_torchrun_that_hosts_the_store(tmp_path):
    (tmp_path / "rank.py").write_text(PRINT_TORCHRUNS_LIMIT)
    torchrun = *commands.TORCHRUN, "--standalone", "--local-addr=127.0.0.1", tmp_path / "rank.py"
    result = commands.run("sh", "-c", 'ulimit -Sn 200; exec "$@"', "sh", *torchrun)
    soft_limit, hard_limit = result.stdout.split()
    assert soft_limit == hard_limit != "200"


# This script makes two nodes out of network namespaces, which are connected only to each other.
# As on a stock Debian, each node resolves its own name to loopback.
TWO_NODES = """
set -e
trap 'jobs -p | xargs --no-run-if-empty kill' EXIT
mount -t tmpfs none /run
for rank in 0 1; do ip netns add node$rank; done
ip link add cable0 netns node0 type veth peer name cable1 netns node1
for rank in 0 1; do
  ip -n node$rank address add 10.0.0.$((rank + 1))/24 dev cable$rank
  ip -n node$rank link set cable$rank up
  ip -n node$rank link set lo up
  other=$((1 - rank))
  printf '127.0.1.1 node%s\\n10.0.0.%s node%s\\n' $rank $((other + 1)) $other > $FOLDER/hosts$rank
  RANK=$rank ip netns exec node$rank unshare --uts --mount sh -ec '
    hostname node$RANK
    mount --bind $FOLDER/hosts$RANK /etc/hosts
    exec "$PYTHON" -c "$RANK_PROGRAM"' &
done
wait -n
wait -n
"""
RANK_PROGRAM = """
import os
from megatron_rl.parallel.world import joined_job

with joined_job() as control:
    interfaces = control.gather(os.environ.get("GLOO_SOCKET_IFNAME"))
    if interfaces:
        print("interfaces:", *interfaces)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")
def test_nodes_whose_names_resolve_to_loopback_find_each_other(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    result = commands.run(
        *("unshare", "--net", "--mount", "bash", "-c", TWO_NODES),
        FOLDER=str(tmp_path),
        PYTHON=sys.executable,
        RANK_PROGRAM=RANK_PROGRAM,
        WORLD_SIZE="2",
        MASTER_ADDR="node0",
        MASTER_PORT="29500",
        deadline=180,
    )
    assert "interfaces: cable0 cable1" in result.stdout
