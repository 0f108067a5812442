"""A run starts two real servers itself, and loses one of them while it samples."""

import json
import os
import signal
import threading
from unittest import mock

import psutil
import pytest

from tests.servers.processes import VARIABLES, assert_isolated, base_command
from tests.servers.training import (
    LARGE_UPDATES,
    REAL,
    SIZES,
    around_each_sync,
    assert_on_policy,
    train,
)
from tests.support import commands, models
from tests.support.ranks import run_ranks
from tests.support.runs import read_metrics, sampling_config


def _kill_when_it_has_a_request(server):
    port = int(next(word for word in server.cmdline() if word.startswith("--port="))[7:])

    def has_request():
        connections = psutil.Process().net_connections()
        return any(connection.raddr and connection.raddr.port == port for connection in connections)

    commands.wait_until(has_request)
    os.killpg(os.getpgid(server.pid), signal.SIGKILL)


def _train_and_kill_a_server(config):
    """Kill one server in step 2. Return the warnings, and the processes that outlive the run."""
    descendants = []

    def send_then_kill(number, send):
        send()
        # Sync 1 is for the check of the servers' logprobs. They then sleep, so step 1 needs sync 2.
        if number == 3:
            descendants.extend(psutil.Process().children(recursive=True))
            # A server is the child of its supervisor, whose arguments include the server's.
            supervisor = next(
                child
                for child in psutil.Process().children()
                if "--host=127.0.0.1" in child.cmdline()
            )
            (server,) = [
                child for child in supervisor.children() if "--host=127.0.0.1" in child.cmdline()
            ]
            # This thread goes on to make the step's requests, so another thread must wait for them.
            threading.Thread(target=_kill_when_it_has_a_request, args=[server], daemon=True).start()

    with (
        around_each_sync(send_then_kill),
        mock.patch("megatron_rl.inference.servers.roster.log") as log,
    ):
        # If the list of GPUs were empty, as it is for the ranks, vLLM would expect one later.
        train(config, VARIABLES | {"CUDA_VISIBLE_DEVICES": "-1"})
    _, alive = psutil.wait_procs(descendants, timeout=5)
    survivors = [child.cmdline() for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    return str(log.warning.call_args_list), survivors


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", REAL)
def test_the_other_server_takes_over_and_neither_outlives_the_run(kind, prompts, tmp_path):
    assert_isolated()
    # The config says that the output layer is tied, but it is not. The servers must be told so.
    model = models.save(
        "llama", tmp_path / "model", **SIZES, mlp_bias=False, tie_word_embeddings=False
    )
    settings = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(settings | {"tie_word_embeddings": True}))
    config = sampling_config(
        model,
        prompts,
        tmp_path / "run",
        rollout={"source": kind, "max_new_tokens": 100},
        server={"command": base_command(kind), "devices": [0, 1]},
        parallel={"tensor": 2},
        **LARGE_UPDATES,
    )
    (warnings, survivors), _ = run_ranks(2, _train_and_kill_a_server, config, deadline=800)
    assert "until it answers again" in warnings
    assert not survivors
    assert_on_policy(config.output_dir)
    assert not any(step["unscored_trajectories"] for step in read_metrics(config.output_dir))
