"""A Slurm job on four hosts survives the loss of a server, and of a trainer host's processes.

The hosts are network namespaces. This test needs root and Debian's slurm-wlm.
"""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

import megatron_rl
from tests.support import commands, stand_in
from tests.support.ranks import run_ranks
from tests.support.runs import read_metrics, read_weights, sampling_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root"),
]

# This program replaces vLLM. It runs the tests' stand-in on the address of its host.
SERVER = """
import os, runpy, socket, socketserver, sys

bind = socketserver.TCPServer.server_bind

def bind_to_host(server):
    server.server_address = (socket.gethostname(), server.server_address[1])
    bind(server)

socketserver.TCPServer.server_bind = bind_to_host
for kind, value in {"pid": os.getpid(), "key": os.environ["VLLM_API_KEY"]}.items():
    with open(f"{os.environ['FOLDER']}/{socket.gethostname()}.{kind}", "w") as file:
        print(value, file=file)
sys.argv[1] = "vllm"
runpy.run_module("tests.support.stand_in", run_name="__main__")
"""

# This filter holds step N up for as long as the file `hold_N` exists.
HOLDING_FILTER = """
import pathlib, time

def hold(group, folder):
    folder = pathlib.Path(folder)
    metrics = folder / "run" / "metrics.jsonl"
    step = 1 + (len(metrics.read_text().splitlines()) if metrics.exists() else 0)
    (folder / f"reached_{step}").touch()
    while (folder / f"hold_{step}").exists():
        time.sleep(0.05)
    return group
"""

# This runs on the cluster's controller, whose PID namespace holds only the cluster's processes.
# node1 and node2 are the servers, and node3 and node4 train.
SCENARIO = """
set -eu
cd "$FOLDER"
wait_until() {
  until "$@"; do kill -0 "$job"; sleep 0.3; done
}
touch hold_2 hold_3 hold_4
sbatch --wait --nodes=4 --chdir="$OLDPWD" --output="$FOLDER/job.log" \\
  "$OLDPWD/launch/slurm_with_servers.sbatch" "$@" &
job=$!

wait_until test -e reached_2
kill -KILL "$(cat node2.pid)"
rm hold_2

# Step 3 is sampled by node1 alone, and step 4 by both servers again.
wait_until test -e reached_3
wait_until grep --quiet 'node2:8000 answers again' job.log
rm hold_3
wait_until test -e reached_4 -a -e run/checkpoints/step_2
curl --silent --noproxy '*' --header "Authorization: Bearer $(cat node1.key)" \\
  http://node2:8000/statistics >statistics.json

for pid in $(ip netns pids node3); do
  [[ $(cat "/proc/$pid/comm") == slurm* ]] || victims+=("$pid")
done
kill -KILL "${victims[@]}"
rm hold_4
wait "$job"
"""


def test_a_job_survives_the_loss_of_a_server_and_of_a_hosts_processes(
    tiny_model, prompts, tmp_path
):
    def config(name, **rollout):
        return sampling_config(
            tiny_model(),
            prompts,
            tmp_path / name,
            rollout=rollout,
            train={"steps": 5},
            checkpoint={"every": 2},
        )

    (tmp_path / "vllm").write_text(f"#!{sys.executable}{SERVER}")
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "filters.py").write_text(HOLDING_FILTER)
    hold = {f"{tmp_path}/filters.py:hold": {"folder": str(tmp_path)}}
    disturbed = config("run", filters=[hold])
    result = commands.run(
        *("unshare", "--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"),
        *(Path(__file__).with_name("four_hosts.sh"), "bash", "-c", SCENARIO, "scenario"),
        *(commands.write_config(disturbed, tmp_path / "config.yaml"), disturbed.output_dir),
        FOLDER=str(tmp_path),
        SERVER="vllm",
        SERVER_NODES="2",
        MODEL=str(tiny_model()),
        RANKS_PER_NODE="1",
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="cable",
        PATH=f"{tmp_path}:{commands.environment()['PATH']}",
        PYTHONPATH=str(commands.ROOT),
        status=None,
        deadline=500,
    )
    log = "".join(path.read_text() for path in tmp_path.glob("job.log"))
    assert result.returncode == 0, result.stderr + log
    assert "server restart 1 of 3, because http://node2:8000" in log
    assert "\nrestart 1 of 3\n" in log
    assert "restart 2" not in log
    assert f"resumed from {disturbed.output_dir}/checkpoints/step_2" in log
    served_after_restart = json.loads((tmp_path / "statistics.json").read_text())["prompts"]
    assert any(len(prompt) > 1 for prompt in served_after_restart)  # A health check has one token.

    with stand_in.serving("vllm", tiny_model()) as url:
        undisturbed = config("undisturbed", source="vllm", urls=[url], filters=[])
        run_ranks(2, megatron_rl.train, undisturbed)
    for name in ("step", "reward_mean", "loss", "grad_norm"):
        values = [step[name] for step in read_metrics(disturbed.output_dir)]
        assert values == [step[name] for step in read_metrics(undisturbed.output_dir)]
        assert any(values)
    weights = read_weights(disturbed.output_dir)
    torch.testing.assert_close(weights, read_weights(undisturbed.output_dir), rtol=0, atol=0)
