"""Servers that die and return, in the middle of a run."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from megatron_rl.config.training import ModelConfig
from megatron_rl.orchestrator.run import Run
from tests.servers.training import assert_on_policy, each_transport, train
from tests.support import commands, models, stand_in
from tests.support.ports import free_port
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import read_metrics, saved_rows

NOISY = ["tests.support.hooks:noisy"]


@each_transport
def test_a_dead_servers_requests_move_to_the_other(sync, served):
    config = served("sglang", {"exit_after": 10}, {}, rewards=NOISY, server={"weight_sync": sync})
    run_ranks(1, train, config)
    assert_on_policy(config.output_dir)
    assert [len(saved_rows(config, step)) for step in (1, 2, 3)] == [8, 8, 4]
    assert not any(step["unscored_trajectories"] for step in read_metrics(config.output_dir))


def _train_and_plant(config, faults):
    """On the first server, after the first step."""
    report = Run.report

    def report_then_plant(run, metrics):
        report(run, metrics)
        if run.step == 1:
            stand_in.plant(config.rollout.urls[0], **faults)

    with mock.patch.object(Run, "report", report_then_plant):
        train(config)


@pytest.mark.parametrize(
    ("kind", "sync", "fault"),
    [
        ("sglang", "disk", "exit_in_update"),
        ("sglang", "collective", "exit_in_update"),
        ("vllm", "collective", "refuse_weights"),
    ],
)
def test_a_server_that_fails_within_a_sync_leaves_the_other_whole(kind, sync, fault, served):
    config = served(kind, {}, {}, rewards=NOISY, server={"weight_sync": sync, "retries": 4})
    run_ranks(1, _train_and_plant, config, {fault: True}, deadline=120)
    assert_on_policy(config.output_dir)


def test_a_server_that_has_lost_its_adapter_gets_it_again(served):
    config = served("sglang", {}, rewards=NOISY, train={"steps": 4})
    config = config.model_copy(update={"model": ModelConfig(path=config.model.path, lora={})})
    run_ranks(1, _train_and_plant, config, {"restart": True})
    assert (config.output_dir / "server_weights" / "adapter_config.json").exists()
    assert_on_policy(config.output_dir, steps=4)


def test_a_server_that_was_started_from_other_weights_gets_no_adapter(served, tmp_path):
    other = models.save("llama", tmp_path / "other")
    config = served("sglang", {}, model=other, rewards=NOISY)
    config = config.model_copy(update={"model": ModelConfig(path=config.model.path, lora={})})
    run_ranks(1, train, config)
    assert not (config.output_dir / "server_weights" / "adapter_config.json").exists()
    assert_on_policy(config.output_dir)


def test_a_lone_server_that_takes_no_weights_is_given_up(served):
    config = served("sglang", {}, server={"weight_sync": "collective", "retries": 1})
    (error,) = rank_errors(1, _train_and_plant, config, {"refuse_weights": True})
    assert "no server is left" in str(error)
    assert "update_weights_from_distributed refused" in str(error)


@pytest.mark.parametrize("staleness", [0, 1])
def test_with_no_server_left_the_run_saves_and_then_fails(staleness, served):
    settings = {"server": {"retries": 1}, "checkpoint": {"every": 100}, "train": {"steps": 9}}
    config = served("vllm", {}, rollout={"max_staleness": staleness}, **settings)
    for error in rank_errors(2, _train_and_plant, config, {"exit_after": 0}):
        assert f"no server is left: {config.rollout.urls[0]}" in str(error)
    (saved,) = (config.output_dir / "checkpoints").iterdir()
    assert saved.name == f"step_{len(read_metrics(config.output_dir))}"


def _train_until_the_second_has_sampled(config):
    report = Run.report

    def report_then_look(run, metrics):
        report(run, metrics)
        with contextlib.suppress(Exception):  # it is not up yet
            if len(stand_in.statistics(config.rollout.urls[1])["prompts"]) > 8:
                (config.output_dir / "STOP").touch()

    with mock.patch.object(Run, "report", report_then_look):
        train(config)


@each_transport
def test_a_server_that_comes_late_samples_only_with_the_current_weights(sync, served, tiny_model):
    settings = {"rewards": NOISY, "train": {"steps": 1000}, "optimizer": {"lr": 3e-3}}
    config = served(
        "sglang", {"delay": 0.2}, server={"weight_sync": sync, "retries": 0}, **settings
    )
    config.rollout.urls.append(f"http://127.0.0.1:{(port := free_port())}")
    with ThreadPoolExecutor() as pool:
        run = pool.submit(run_ranks, 1, _train_until_the_second_has_sampled, config, deadline=100)
        commands.wait_until(lambda: run.done() or (config.output_dir / "rollouts").exists())
        with stand_in.serving("sglang", tiny_model(), port, stand_in.KEYS):
            run.result()
    assert_on_policy(config.output_dir, steps=len(read_metrics(config.output_dir)))
