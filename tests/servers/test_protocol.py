"""Keys, limits, syncs and restarts: the same tests for each real server and for its stand-in."""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest

from megatron_rl import UserError
from megatron_rl.inference.engine import Request
from megatron_rl.inference.servers.updates import Updates
from megatron_rl.inference.servers.weight_sync import ByBroadcast
from megatron_rl.orchestrator.servers import Servers
from tests.servers.processes import Server
from tests.servers.training import (
    REAL,
    SIZES,
    assert_on_policy,
    config_for,
    each_transport,
    ratio_errors,
    train,
)
from tests.support import commands, models
from tests.support.in_flight import (
    PROMPT,
    assert_sampled_across_versions,
    in_flight,
    pool_with_weights,
    weights_of,
)
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import read_metrics
from tests.support.stand_in import KEYS
from tests.support.stand_in_model import LONGEST

STAND_INS = [
    pytest.param(name, marks=[pytest.mark.slow, pytest.mark.xdist_group(name)])
    for name in ("sglang_stand_in", "vllm_stand_in")
]


@pytest.fixture(scope="module", params=[*REAL, *STAND_INS])
def server(request, tmp_path_factory):
    """Serves a Llama with tied embeddings. SGLang has no `mlp_bias`."""
    folder = tmp_path_factory.mktemp("server")
    model = models.save("llama", folder / "model", **SIZES, mlp_bias=False)
    with Server(request.param, model, folder / "server.log") as started:
        yield started


@pytest.fixture
def configure(server, prompts, tmp_path):
    return lambda *sync, **changes: config_for(server, prompts, tmp_path / "run", *sync, **changes)


@pytest.mark.parametrize(
    ("sync", "temperature"),
    [("disk", 1.0), ("disk", 0.7), ("collective", 1.0), ("collective", 0.7)],
)
def test_after_each_sync_each_tokens_ratio_is_1(sync, temperature, configure):
    config = configure(sync, rollout={"temperature": temperature}, parallel={"tensor": 2})
    run_ranks(2, train, config)
    assert_on_policy(config.output_dir)


def _train_without_the_second_sync(config):
    calls, send = itertools.count(1), Servers.send

    def but_second(*arguments, **keywords):
        return next(calls) == 2 or send(*arguments, **keywords)

    with mock.patch.object(Servers, "send", but_second):
        train(config)


@each_transport
def test_it_is_not_1_if_a_sync_is_left_out(sync, configure):
    config = configure(sync)
    run_ranks(1, _train_without_the_second_sync, config)
    before, without, after = ratio_errors(config.output_dir)
    assert max(before, after) < 1e-3
    assert without > 1e-1


def test_with_overlap_only_stale_steps_are_off_policy(configure):
    config = configure("collective", rollout={"max_staleness": 1}, train={"steps": 4})
    run_ranks(1, train, config)
    staleness = [step["staleness"] for step in read_metrics(config.output_dir)]
    assert (staleness[0], max(staleness)) == (0, 1)
    assert [error > 1e-3 for error in ratio_errors(config.output_dir)] == list(map(bool, staleness))


@each_transport
def test_a_running_request_goes_on_with_the_new_weights(sync, server, configure, tmp_path):
    (sampled,) = run_ranks(1, in_flight, configure(sync), server.model, tmp_path)
    assert_sampled_across_versions(sampled, tmp_path)


def _sleep_during_a_request(config, model):
    """Return the length of a response that is sampled after the server has woken."""
    with pool_with_weights(config, model) as (_, sync, generate, ask_servers):
        generate(Request(PROMPT, 2, 0.0, (), 0)).result()  # warms the server up
        abandoned = generate(Request(PROMPT, 240, 0.0, (), 0))
        generate(Request(PROMPT, 2, 0.0, (), 0)).result()  # by now the long one has begun
        assert not abandoned.done()
        assert ask_servers(Updates.sleep).result() == []
        sync.send(1, weights_of(model))
        return len(generate(Request(PROMPT, 4, 0.0, (), 0)).result().ids)


def test_a_server_sleeps_although_a_request_is_running(server, configure):
    assert run_ranks(1, _sleep_during_a_request, configure(), server.model) == [4]


def _sample_at_the_limit(config, model):
    limit = config.rollout.max_new_tokens
    with pool_with_weights(config, model) as (pool, _, generate, _):
        request = Request(np.full(pool.context - limit, 9), limit, 0.0, (), 0)
        return pool.context, len(generate(request).result().ids)


@pytest.mark.parametrize("max_new_tokens", [1, 20])
def test_the_longest_prompt_that_we_allow_gets_its_whole_response(
    max_new_tokens, server, configure
):
    config = configure(rollout={"max_new_tokens": max_new_tokens})
    ((context, sampled),) = run_ranks(1, _sample_at_the_limit, config, server.model)
    assert LONGEST - 6 < context <= LONGEST
    assert sampled == max_new_tokens


def _train_until_the_model_loads(config, keys):
    with mock.patch(
        "megatron_rl.orchestrator.run.Learner", side_effect=AssertionError("the model loads")
    ):
        train(config, keys)


@pytest.mark.parametrize(("value", "words"), [("", "{} is not set"), ("no-secret", "{} is wrong")])
def test_a_missing_or_wrong_key_is_named_before_the_model_loads(value, words, server, configure):
    for name in (name for name in KEYS if name.startswith(server.kind.upper())):
        (error,) = rank_errors(1, _train_until_the_model_loads, configure(), KEYS | {name: value})
        assert isinstance(error, UserError)
        assert words.format(name) in str(error)
        assert "secret" not in str(error)


def test_no_key_reaches_a_file_a_log_or_a_command_line(server, configure, tmp_path):
    config = configure(rollout={"save": True}, checkpoint={"every": 1}, train={"steps": 1})
    run_ranks(1, train, config)
    files = [*tmp_path.rglob("*"), server.log]
    texts = [path.read_bytes().decode("latin1") for path in files if path.is_file()]
    texts += [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    assert not [text for text in texts if "secret" in text]


def _train_and_die_within_the_third_sync(config):
    """With one bucket sent or written, of many."""
    syncs, send = itertools.count(1), Servers.send

    def cut_short(weights):
        yield from itertools.islice(weights, 4)
        os.kill(os.getpid(), signal.SIGKILL)

    def send_some(servers, weights, version):
        send(servers, cut_short(weights) if next(syncs) == 3 else weights, version)

    with mock.patch.object(Servers, "send", send_some):
        train(config)


def _train_and_die_within_a_broadcast(config):
    """While the server waits for a bucket of the third sync."""
    send = ByBroadcast._send_bucket

    def die(_):
        time.sleep(1)  # for the request to get there first
        os.kill(os.getpid(), signal.SIGKILL)

    def send_or_die(sync, bucket, rendezvous, group):
        is_due = (config.output_dir / "checkpoints" / "step_2").exists()
        send(sync, bucket, rendezvous, group._replace(broadcast=die) if is_due else group)

    with mock.patch.object(ByBroadcast, "_send_bucket", send_or_die):
        train(config)


@pytest.mark.parametrize(
    ("die", "sync", "resumed_sync"),
    [
        (_train_and_die_within_the_third_sync, "disk", "disk"),
        (_train_and_die_within_the_third_sync, "collective", "collective"),
        (_train_and_die_within_the_third_sync, "collective", "disk"),
        (_train_and_die_within_a_broadcast, "collective", "collective"),
    ],
)
def test_a_trainer_that_is_killed_within_a_sync_resumes(die, sync, resumed_sync, configure):
    settings = {"checkpoint": {"every": 1}, "train": {"steps": 4}}
    config = configure(sync, **settings)
    assert rank_errors(1, die, config) == [None]
    assert len(read_metrics(config.output_dir)) == 2
    run_ranks(1, train, configure(resumed_sync, **settings))
    assert_on_policy(config.output_dir, steps=4)


def _train_with_a_pause(config):
    """After the second sync, until the test has restarted the server."""
    calls, send = itertools.count(1), Servers.send

    def send_then_pause(*arguments, **keywords):
        send(*arguments, **keywords)
        if next(calls) == 2:
            (config.output_dir / "paused").touch()
            commands.wait_until((config.output_dir / "restarted").exists, 500)

    with mock.patch.object(Servers, "send", send_then_pause):
        train(config)


def test_a_server_that_restarts_gets_the_weights_again(server, configure):
    """It answers from its starting weights at first, and has left the broadcast's group."""
    config = configure("collective")
    with ThreadPoolExecutor() as pool:
        run = pool.submit(run_ranks, 1, _train_with_a_pause, config, deadline=550)
        commands.wait_until(lambda: run.done() or (config.output_dir / "paused").exists())
        server.restart()
        (config.output_dir / "restarted").touch()
        run.result()
    assert_on_policy(config.output_dir)
