"""A run restarts a server of its own that dies or will not sleep, and takes it back into use."""

import re
from unittest import mock

import pytest

from megatron_rl.engine.trainable import Trainable
from megatron_rl.inference.servers.roster import MAX_RESTARTS
from tests.inference.conftest import running_servers
from tests.servers.training import after_each_step, assert_on_policy, train
from tests.servers.wrong_weights import dropped_episodes, wrong_tensor_after
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import read_metrics


def test_a_server_that_dies_and_fails_every_restart_has_its_log_shown(configure, server_command):
    command = server_command("vllm", {"exit_at_sleep": True})
    config = configure("vllm", server={"command": command, "retries": 1})
    (error,) = rank_errors(1, train, config)
    assert re.search(r"0\.log:.*the engine has died.*no server is left", str(error), re.DOTALL)
    # The proxy finds no stand-in when it is started again, and says so as it exits.
    log = (config.output_dir / "servers" / "0.log").read_text()
    assert log.count("every stand-in has a proxy already") == MAX_RESTARTS


def _train_and_count_servers(config):
    """Return how many servers were alive at each step's training pass."""
    take_step = Trainable.apply
    counts = []

    def count_then_step(*arguments):
        counts.append(len(running_servers()))
        take_step(*arguments)

    with mock.patch.object(Trainable, "apply", count_then_step):
        train(config)
    return counts


@pytest.mark.slow
def test_a_server_that_will_not_sleep_is_ended_and_restarted_between_training_passes(
    configure, server_command
):
    command = server_command("sglang", {"refuse_sleep": True}, {}, {})
    config = configure("sglang", server={"command": command, "devices": [0, 1]})
    assert run_ranks(1, _train_and_count_servers, config) == [[1, 2, 2]]
    assert_on_policy(config.output_dir)
    assert read_metrics(config.output_dir)[-1]["servers/passed"] == 2
    logs = [log.read_text().splitlines() for log in (config.output_dir / "servers").iterdir()]
    (restarted,) = [lines for lines in logs if str(lines).count("started with") == 2]
    assert restarted[-4].startswith("started with")
    assert restarted[-3:] == ["sleep", "wake", "sleep"]


def _train_and_kill_the_server_after_step_1(config):
    """Return the process id, the port and the keys of the server after the first and last step."""
    identities = []

    def describe_and_kill(step):
        if step in (1, config.train.steps):
            (server,) = running_servers()
            port = [word for word in server.cmdline() if word.startswith("--port=")]
            keys = [value for name, value in server.environ().items() if "_API_KEY" in name]
            identities.append((server.pid, port, keys))
            if step == 1:
                server.kill()

    with after_each_step(describe_and_kill):
        train(config)
    return identities


@pytest.mark.parametrize("staleness", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_run_waits_for_its_only_server_to_restart_with_the_same_address_and_keys(
    staleness, configure, server_command
):
    server = {"command": server_command("sglang", {}, {}), "retries": 0}
    rollout = {"max_staleness": staleness}
    config = configure("sglang", server=server, rollout=rollout, train={"steps": 4})
    ((first, last),) = run_ranks(1, _train_and_kill_the_server_after_step_1, config)
    assert first[0] != last[0]
    assert first[1:] == last[1:]
    *_, last_step = read_metrics(config.output_dir)
    assert (last_step["step"], last_step["servers/passed"]) == (4, 1)


def _train_with_a_wrong_tensor_in_step_1(config):
    spoilt = iter([False, True])  # The first sync is for the check at the start.
    with wrong_tensor_after(lambda _: next(spoilt, False), config, scale=2):
        train(config)


@pytest.mark.slow
@pytest.mark.parametrize("faults", [{}, {"refuse_sleep": True}], ids=["woken", "restarted"])
def test_a_lone_server_on_shared_gpus_comes_back_to_sample_a_spoilt_step_again(
    faults, configure, server_command
):
    config = configure("sglang", server={"command": server_command("sglang", faults, {})})
    run_ranks(1, _train_with_a_wrong_tensor_in_step_1, config)
    assert dropped_episodes(config) == [8, 0, 0]
    assert_on_policy(config.output_dir)
