"""Keys, limits, weight syncs, restarts and teaching, on one shared server of each kind.

The tests that take the plain `server` fixture also run on the stand-ins, which shows that those
behave like the real servers. `tests/inference` has the whole runs on stand-ins.
"""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from unittest import mock

import numpy as np
import psutil
import pytest

from megatron_rl import UserError
from megatron_rl.inference.servers.dialects import ROUTES_FLAG, Vllm
from megatron_rl.inference.servers.senders import Senders
from megatron_rl.inference.servers.updates import Updates
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.distributed.gpt import TreeGPTModel
from megatron_rl.parallel.world import joined_job
from tests.servers.processes import Server
from tests.servers.training import (
    REAL,
    SIZES,
    around_each_sync,
    assert_on_policy,
    config_for,
    each_transport,
    ratio_errors,
    train,
)
from tests.servers.wrong_weights import dropped_episodes, steps_that_say, train_for_warnings
from tests.support import commands, models
from tests.support.compare import assert_tensors_match
from tests.support.pool_session import (
    Session,
    call_in_session,
    check_update_in_flight,
    run_session,
)
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import file_config, read_metrics, train_watched
from tests.support.stand_in import KEYS
from tests.support.stand_in_model import LONGEST

VLLM_STAND_IN, SGLANG_STAND_IN = (
    pytest.param(name, marks=[pytest.mark.slow, pytest.mark.xdist_group(name)])
    for name in ("vllm_stand_in", "sglang_stand_in")
)
on_real_servers = pytest.mark.parametrize("server", REAL, indirect=True)
# CI runs the real SGLang but not the real vLLM, so vLLM's stand-in takes its place there.
on_real_servers_and_vllm_stand_in = pytest.mark.parametrize(
    "server", [*REAL, VLLM_STAND_IN], indirect=True
)


@pytest.fixture(scope="module", params=[*REAL, VLLM_STAND_IN, SGLANG_STAND_IN])
def server(request, tmp_path_factory):
    """Serve a Llama with tied embeddings. It has no `mlp_bias`, which SGLang would ignore."""
    folder = tmp_path_factory.mktemp("server")
    model = models.save("llama", folder / "model", **SIZES, mlp_bias=False)
    with Server(request.param, model, folder / "server.log") as started:
        yield started


@pytest.fixture
def configure(server, prompts, tmp_path):
    """Return a function that makes the config of a run on the shared server."""
    return lambda *sync, **changes: config_for(server, prompts, tmp_path / "run", *sync, **changes)


@on_real_servers
@pytest.mark.parametrize(("sync", "temperature"), [("disk", 1.0), ("collective", 0.7)])
def test_every_step_is_on_policy_and_no_key_reaches_a_file_or_a_command_line(
    sync, temperature, server, configure, tmp_path
):
    rollout = {"temperature": temperature, "save": True}
    config = configure(sync, rollout=rollout, parallel={"tensor": 2}, checkpoint={"every": 3})
    run_ranks(2, train, config)
    assert_on_policy(config.output_dir)

    files = [*tmp_path.rglob("*"), server.log]
    texts = [path.read_bytes().decode("latin1") for path in files if path.is_file()]
    texts += [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    assert not [text for text in texts if "secret" in text]


def _train_without_the_second_sync(config):
    with around_each_sync(lambda number, send: number == 2 or send()):
        return train_for_warnings(config)


@on_real_servers
@each_transport
def test_a_step_whose_sync_is_left_out_is_sampled_again(sync, server, configure):
    config = configure(sync)
    (warnings,) = run_ranks(1, _train_without_the_second_sync, config)
    assert steps_that_say(f"{server.url} has wrong weights", warnings) == [2]
    assert dropped_episodes(config) == [0, 8, 0]
    assert_on_policy(config.output_dir)


@on_real_servers
def test_with_asynchronous_rollouts_only_stale_steps_are_off_policy(server, configure):
    config = configure("collective", rollout={"max_staleness": 1}, train={"steps": 4})
    run_ranks(1, train, config)
    staleness = [step["staleness"] for step in read_metrics(config.output_dir)]
    assert (staleness[0], max(staleness)) == (0, 1)
    assert [error > 1e-3 for error in ratio_errors(config.output_dir)] == list(map(bool, staleness))


@on_real_servers
@each_transport
def test_a_running_request_goes_on_with_the_new_weights(sync, server, configure):
    run_session(check_update_in_flight, configure(sync), 240)


def _sleep_during_a_request(session):
    session.send(0)
    session.start_request(2).result()  # The server's first request is slower than the others.
    long_request = session.start_request(240)
    session.start_request(2).result()  # By now the long request has begun.
    assert not long_request.done()
    assert session.update(Updates.sleep).result() == []
    session.send(1)
    session.check_sampling(1)


def test_a_server_sleeps_although_a_request_is_running(server, configure):
    run_session(_sleep_during_a_request, configure())


def _sample_at_the_context_limit(session):
    session.send(0)
    tokens = session.config.rollout.max_new_tokens
    prompt = np.full(session.pool.context - tokens, 9)
    return session.pool.context, len(session.start_request(tokens, prompt).result().ids)


@pytest.mark.parametrize("max_new_tokens", [1, 20])
def test_the_longest_allowed_prompt_gets_its_whole_response(max_new_tokens, server, configure):
    config = configure(rollout={"max_new_tokens": max_new_tokens})
    context, sampled_tokens = run_session(_sample_at_the_context_limit, config)
    assert LONGEST - 6 < context <= LONGEST
    assert sampled_tokens == max_new_tokens


def _errors_before_the_model_loads(config, key_sets):
    """Start a run with each set of keys, and return the message with which each is refused."""
    messages = []
    with (
        joined_job(),
        mock.patch.object(TreeGPTModel, "__init__", side_effect=AssertionError("the model loads")),
    ):
        for keys in key_sets:
            with pytest.raises(UserError) as raised:
                train(config, keys)
            messages.append(str(raised.value))
    return messages


def test_a_missing_or_wrong_key_is_named_before_the_model_loads(server, configure):
    keys_by_message = {}
    for name in KEYS:
        if name.startswith(server.kind.upper()):
            keys_by_message[f"{name} is not set"] = KEYS | {name: ""}
            keys_by_message[f"{name} is wrong"] = KEYS | {name: "no-secret"}
    key_sets = list(keys_by_message.values())
    (messages,) = run_ranks(1, _errors_before_the_model_loads, configure(), key_sets)
    for expected, message in zip(keys_by_message, messages, strict=True):
        assert expected in message
        assert "secret" not in message


def _die_between_buckets(session):
    """Kill this process in its second sync, when only some of the weights have gone out."""

    session.send(0)
    read = session.reader.read
    numbers = itertools.count()

    def read_some_then_die(wanted):
        for block in read(wanted):
            if next(numbers) == 4:
                os.kill(os.getpid(), signal.SIGKILL)
            yield block

    session.reader.read = read_some_then_die
    session.send(1)


def _die_within_a_broadcast(session):
    """Kill this process in its second sync, while the server waits for a bucket."""

    def die():
        time.sleep(1)  # This lets the request to receive the bucket reach the server first.
        os.kill(os.getpid(), signal.SIGKILL)

    def start_dying(*_):
        Thread(target=die).start()

    session.send(0)
    with mock.patch.object(Senders, "start_broadcasting", start_dying):
        session.send(1)


def _send_and_check_two_versions(session):
    for version in (2, 3):
        session.send(version)
        session.check_sampling(1)


@pytest.mark.parametrize(
    ("die", "sync", "resumed_sync"),
    [
        (_die_between_buckets, "disk", "disk"),
        (_die_between_buckets, "collective", "disk"),
        (_die_between_buckets, "collective", "collective"),
        (_die_within_a_broadcast, "collective", "collective"),
    ],
)
def test_a_server_is_usable_after_a_trainer_was_killed_within_a_sync(
    die, sync, resumed_sync, configure
):
    assert rank_errors(1, call_in_session, die, configure(sync)) == [None]
    run_session(_send_and_check_two_versions, configure(resumed_sync))


def _with_the_teachers_key(kind, function, *arguments):
    os.environ["TEACHER_API_KEY"] = KEYS[f"{kind.upper()}_API_KEY"]
    return function(*arguments)


@on_real_servers
@pytest.mark.parametrize("top_k", [None, 5])
def test_a_teacher_on_a_server_gives_the_same_gradient_as_on_the_ranks(
    top_k, server, configure, tiny_model, rollout_file, tmp_path
):
    # Other tests have changed the server's weights, so it first gets the original ones back.
    run_session(Session.send, configure(), None)
    configs = [
        file_config(
            tiny_model(),
            rollout_file("unrewarded"),
            tmp_path / name,
            rollout={"temperature": 1.0},
            off_policy_correction={},
            distillation={"teacher": str(teacher), "top_k": top_k},
        )
        for name, teacher in (("server", server.url), ("local", server.model))
    ]
    served, local = run_ranks(1, _with_the_teachers_key, server.kind, train_watched, *configs)[0]
    for actual, expected in zip(served.gradients, local.gradients, strict=True):
        assert_tensors_match(actual, expected, "gradients")


@pytest.mark.parametrize("server", REAL[1:], indirect=True)
def test_a_top_k_over_vllms_limit_is_refused_with_the_flag_to_set(
    server, tiny_model, rollout_file, tmp_path
):
    settings = {
        "rollout": {"temperature": 1.0},
        "distillation": {"teacher": server.url, "top_k": 21},
    }
    config = file_config(tiny_model(), rollout_file("unrewarded"), tmp_path / "run", **settings)
    (error,) = rank_errors(1, _with_the_teachers_key, server.kind, train, config)
    assert "start it with --max-logprobs 21" in str(error)


@on_real_servers
def test_a_teacher_with_another_tokenizer_is_refused(server, rollout_file, tmp_path):
    student = models.save("llama", tmp_path / "student")
    tokenizer = student / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"~"', '"é"'))
    settings = {"rollout": {"temperature": 1.0}, "distillation": {"teacher": server.url}}
    config = file_config(student, rollout_file("unrewarded"), tmp_path / "run", **settings)
    (error,) = rank_errors(1, _with_the_teachers_key, server.kind, train, config)
    assert "the same ids give '~ab' there and 'éab' here" in str(error)


def _error_of_a_request(session, changes):
    session.send(0)
    with pytest.raises(UserError) as raised:
        session.start_request(2, **changes).result()
    return str(raised.value)


@on_real_servers
def test_a_server_that_cannot_report_what_is_replayed_is_refused_with_the_flag_to_set(
    server, configure, tiny_model
):
    routes = Architecture.read(tiny_model("mixtral")).route_shape
    changes_by_flag = {ROUTES_FLAG: {"routes": routes}}
    if server.kind == "vllm":
        changes_by_flag[Vllm.MASK_FLAG] = {"temperature": 1.0, "top_p": 0.9, "is_replayed": True}
    for flag, changes in changes_by_flag.items():
        assert f"start it with {flag}" in run_session(_error_of_a_request, configure(), changes)


def _train_and_pause_after_the_second_sync(config):
    def send_then_pause(number, send):
        send()
        if number == 2:
            (config.output_dir / "paused").touch()
            commands.wait_until((config.output_dir / "restarted").exists, 500)

    with around_each_sync(send_then_pause):
        train(config)


@on_real_servers_and_vllm_stand_in
def test_a_server_that_restarts_gets_the_weights_again(server, configure):
    """After its restart, the server has the original weights and has left the broadcast group."""
    config = configure("collective")
    with ThreadPoolExecutor() as pool:
        run = pool.submit(
            run_ranks, 1, _train_and_pause_after_the_second_sync, config, deadline=550
        )
        commands.wait_until(lambda: run.done() or (config.output_dir / "paused").exists())
        server.restart()
        (config.output_dir / "restarted").touch()
        run.result()
    assert_on_policy(config.output_dir)
