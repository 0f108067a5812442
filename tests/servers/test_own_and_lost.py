"""A run starts two real servers itself, and loses one of them while it samples."""

import json
import os
import signal
import threading
from unittest import mock

import psutil
import pytest

from megatron_rl.orchestrator.run import Run
from tests.servers.processes import VARIABLES, assert_isolated, own_command
from tests.servers.training import REAL, SIZES, assert_on_policy, train
from tests.support import commands, models
from tests.support.ranks import run_ranks
from tests.support.runs import read_metrics, sampling_config


def _train_and_kill_a_server(config):
    """In step 2, once that server has a request."""
    publish, family = Run.publish, []

    def kill_when_asked(server):
        port = int(next(w for w in server.cmdline() if w.startswith("--port="))[7:])
        own = psutil.Process().net_connections
        commands.wait_until(lambda: any(each.raddr and each.raddr.port == port for each in own()))
        os.killpg(os.getpgid(server.pid), signal.SIGKILL)

    def publish_then_kill(run):
        publish(run)
        if run.step == 1 and run.control.rank == 0:
            family.extend(psutil.Process().children(recursive=True))
            server = next(each for each in family if "--host=127.0.0.1" in each.cmdline())
            # The step's prompts are rendered on this thread, so it must not be held up.
            threading.Thread(target=kill_when_asked, args=[server], daemon=True).start()

    with (
        mock.patch.object(Run, "publish", publish_then_kill),
        mock.patch("megatron_rl.inference.servers.roster.log") as log,
    ):
        # With the ranks' empty list of GPUs, vLLM would expect one to turn up later.
        train(config, keys=VARIABLES | {"CUDA_VISIBLE_DEVICES": "-1"})
    _, alive = psutil.wait_procs(family, timeout=5)
    left = [each.cmdline() for each in alive if each.status() != psutil.STATUS_ZOMBIE]
    return str(log.warning.call_args_list), left


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", REAL)
def test_the_other_takes_its_requests_and_neither_outlives_the_run(kind, prompts, tmp_path):
    assert_isolated()
    # Its config calls a head tied that is not, which the servers must be told.
    model = models.save(
        "llama", tmp_path / "model", **SIZES, mlp_bias=False, tie_word_embeddings=False
    )
    written = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(written | {"tie_word_embeddings": True}))
    config = sampling_config(
        model,
        prompts,
        tmp_path / "run",
        rollout={"source": kind, "max_new_tokens": 100},
        server={"command": own_command(kind), "devices": [0, 1]},
        rewards=["tests.support.hooks:noisy"],
        optimizer={"lr": 0.03},
        parallel={"tensor": 2},
    )
    (warnings, left), _ = run_ranks(2, _train_and_kill_a_server, config, deadline=800)
    assert "until it answers again" in warnings
    assert not left
    assert_on_policy(config.output_dir)
    assert not any(step["unscored_trajectories"] for step in read_metrics(config.output_dir))
