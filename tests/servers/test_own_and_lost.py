"""A run starts two real servers itself. One gets a wrong tensor, and later one is killed."""

import json
import os
import signal
import threading

import psutil
import pytest

from tests.servers.processes import VARIABLES, assert_isolated, base_command
from tests.servers.training import (
    LARGE_UPDATES,
    REAL,
    SIZES,
    around_each_sync,
    assert_on_policy,
    server_test_settings,
)
from tests.servers.wrong_weights import (
    assert_updates_equal_those_of_saved_rollouts,
    dropped_episodes,
    steps_that_say,
    warnings_by_step,
    wrong_tensor_after,
)
from tests.support import commands, models, rollouts
from tests.support.ranks import run_ranks
from tests.support.runs import sampling_config, saved_rows, train_watched

STEPS = 8


def _kill_when_it_has_a_request(server):
    port = int(next(word for word in server.cmdline() if word.startswith("--port="))[7:])

    def has_request():
        connections = psutil.Process().net_connections()
        return any(connection.raddr and connection.raddr.port == port for connection in connections)

    commands.wait_until(has_request)
    os.killpg(os.getpgid(server.pid), signal.SIGKILL)


def _train_with_faults(config):
    """Give an SGLang a wrong tensor after step 3, and kill a server in step 6.

    Returns:
        The run's history, its warnings, and the processes that outlive it.
    """
    descendants = []

    def send_then_kill(number, send):
        send()
        descendants.extend(psutil.Process().children(recursive=True))
        # Sync 1 is for the check of the servers' logprobs. They then sleep, so step 1 needs sync 2.
        if number == 7:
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

    is_sglang = config.rollout.source == "sglang"
    with (
        # If the list of GPUs were empty, as it is for the ranks, vLLM would expect one later.
        server_test_settings(VARIABLES | {"CUDA_VISIBLE_DEVICES": "-1"}),
        around_each_sync(send_then_kill),
        wrong_tensor_after(lambda version: is_sglang and version == 3, config),
        warnings_by_step() as warnings,
    ):
        (history,) = train_watched(config)
    _, alive = psutil.wait_procs(descendants, timeout=5)
    survivors = [child.cmdline() for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    return history, warnings, survivors


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    """Return the config of one run on two ranks, and what `_train_with_faults` returns for it."""
    assert_isolated()
    folder = tmp_path_factory.mktemp("own")
    # The config says that the output layer is tied, but it is not. The servers must be told so.
    model = models.save(
        "llama", folder / "model", **SIZES, mlp_bias=False, tie_word_embeddings=False
    )
    settings = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(settings | {"tie_word_embeddings": True}))
    config = sampling_config(
        model,
        rollouts.write(folder / "q.jsonl", [{"prompt": f"{number} q"} for number in range(80)]),
        folder / "run",
        # The servers share 9 groups evenly, so one group has episodes from both.
        rollout={
            "source": request.param,
            "groups_per_step": 9,
            "max_new_tokens": 100,
            "save": True,
        },
        server={"command": base_command(request.param), "devices": [0, 1]},
        parallel={"tensor": 2},
        train={"steps": STEPS},
        **LARGE_UPDATES,
    )
    on_rank_zero, _ = run_ranks(2, _train_with_faults, config, deadline=800)
    return config, *on_rank_zero


@pytest.mark.timeout(900)
@pytest.mark.parametrize("run", REAL[:1], indirect=True)
def test_a_wrong_server_is_named_at_once_and_the_update_is_that_of_the_others_samples(run):
    config, history, warnings, _ = run
    print(*warnings, sep="\n")
    assert steps_that_say("has wrong weights: in its samples", warnings) == [4]
    assert steps_that_say("has passed a probe", warnings) == [5]
    assert dropped_episodes(config) == [0, 0, 0, 18, 0, 0, 0, 0]
    assert len(saved_rows(config, 4)) == 18
    assert_updates_equal_those_of_saved_rollouts(history, config, steps=4)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("run", REAL, indirect=True)
def test_a_lost_server_is_restarted_and_none_outlives_the_run(run):
    config, history, warnings, survivors = run
    assert steps_that_say("until it answers again", warnings) == [6]
    assert len(steps_that_say("has been restarted", warnings)) == 1
    assert history.metrics[-1]["servers/passed"] == 2
    assert not survivors
    assert_on_policy(config.output_dir, STEPS)
    assert not any(step["unscored_trajectories"] for step in history.metrics)
