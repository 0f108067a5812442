"""Servers that fail, restart or join late, while a run samples from them or sends them weights."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_rl.config.training import ModelConfig
from megatron_rl.inference.servers.http import ServerError
from tests.servers.training import (
    after_each_step,
    assert_on_policy,
    each_transport,
    has_sent_adapter,
    train,
)
from tests.support import commands, models, stand_in
from tests.support.pool_session import PROMPT, run_session
from tests.support.ports import free_port
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import read_metrics

pytestmark = pytest.mark.slow


def count_requests(url):
    """Return how many of a session's sampling requests a stand-in has had."""
    return stand_in.statistics(url)["prompts"].count(PROMPT.tolist())


def _sample_three_times(session):
    session.send(0)
    for _ in range(3):
        session.check_sampling(1)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_request_is_repeated_after_an_error_an_abort_or_a_cut_reply(kind, served):
    # A health check and the repeated request follow each failure, so each request fails once.
    config = served(kind, {"error_at": 1, "abort_at": 4, "cut_at": 7})
    run_session(_sample_three_times, config)
    assert count_requests(config.rollout.urls[0]) == 6


def _fail_the_first_server(session, faults):
    """Plant faults in the first server after one update, and go on for two more updates."""
    session.send(0)
    stand_in.plant(session.config.rollout.urls[0], **faults)
    session.check_sampling()
    for version in (1, 2):
        session.send(version)
        session.check_sampling()


@pytest.mark.parametrize(
    ("kind", "sync", "faults"),
    [
        ("vllm", "disk", {"exit_after": 1}),
        ("sglang", "collective", {"exit_after": 1}),
        ("sglang", "disk", {"exit_in_update": True}),
        ("sglang", "collective", {"exit_in_update": True}),
        ("vllm", "collective", {"refuse_weights": True}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else None,
)
def test_when_one_of_two_servers_fails_the_other_answers_with_the_current_weights(
    kind, sync, faults, served
):
    config = served(kind, {}, {}, server={"weight_sync": sync, "retries": 4})
    run_session(_fail_the_first_server, config, faults)
    # The second server has had at least half of the first four requests, and all later ones.
    assert count_requests(config.rollout.urls[1]) >= 2 + 4 + 4


def _error_after_refused_updates(session):
    with pytest.raises(ServerError) as raised:
        _fail_the_first_server(session, {"refuse_weights": True})
    return str(raised.value)


def test_a_lone_server_that_keeps_refusing_weights_is_given_up(served):
    config = served("sglang", {}, server={"weight_sync": "collective", "retries": 1})
    message = run_session(_error_after_refused_updates, config)
    assert "no server is left" in message
    assert "update_weights_from_distributed refused" in message


def _sample_until_the_late_server_has_joined(session, folder):
    session.send(0)
    session.check_sampling(2)
    (folder / "connected").touch()
    commands.wait_until((folder / "started").exists)
    for version in itertools.count(1):
        time.sleep(0.2)  # This gives the health check time to find the server.
        session.check_sampling(2)
        if count_requests(session.config.rollout.urls[1]):
            return
        session.send(version)


@each_transport
def test_a_server_that_comes_late_samples_only_with_the_current_weights(
    sync, served, tiny_model, tmp_path
):
    config = served("sglang", {}, server={"weight_sync": sync, "retries": 0})
    port = free_port()
    config.rollout.urls.append(f"http://127.0.0.1:{port}")
    with ThreadPoolExecutor() as pool:
        run = pool.submit(run_session, _sample_until_the_late_server_has_joined, config, tmp_path)
        commands.wait_until(lambda: run.done() or (tmp_path / "connected").exists())
        with stand_in.serving("sglang", tiny_model(), port, stand_in.KEYS):
            (tmp_path / "started").touch()
            run.result()


def _train_and_plant_after_step_1(config, faults):
    def plant(step):
        if step == 1:
            stand_in.plant(config.rollout.urls[0], **faults)

    with after_each_step(plant):
        train(config)


def with_lora(config):
    """Return a copy of a config that trains a LoRA adapter with the default settings."""
    return config.model_copy(update={"model": ModelConfig(path=config.model.path, lora={})})


def test_a_server_that_has_lost_its_adapter_gets_it_again(served):
    config = with_lora(served("sglang", {}, train={"steps": 4}))
    run_ranks(1, _train_and_plant_after_step_1, config, {"restart": True})
    assert has_sent_adapter(config)
    assert_on_policy(config.output_dir, steps=4)


def test_a_server_that_was_started_from_other_weights_gets_no_adapter(served, tmp_path):
    other = models.save("llama", tmp_path / "other")
    config = with_lora(served("sglang", {}, model=other, train={"steps": 2}))
    run_ranks(1, train, config)
    assert not has_sent_adapter(config)
    assert_on_policy(config.output_dir, steps=2)


def test_with_no_server_left_the_run_saves_and_fails_on_every_rank(served):
    config = served("vllm", {}, server={"retries": 1}, checkpoint={"every": 100})
    for error in rank_errors(2, _train_and_plant_after_step_1, config, {"exit_after": 0}):
        assert f"no server is left: {config.rollout.urls[0]}" in str(error)
    assert len(read_metrics(config.output_dir)) == 1
    assert [path.name for path in (config.output_dir / "checkpoints").iterdir()] == ["step_1"]
