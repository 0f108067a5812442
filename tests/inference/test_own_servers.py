"""A run that starts its servers itself. `tests/servers` does so with real ones."""

import json
import os
import signal
import sys
from types import SimpleNamespace
from unittest import mock

import httpx
import psutil
import pytest
import torch

from megatron_rl import UserError
from megatron_rl.engine.trainable import Trainable
from megatron_rl.inference.servers.own import OwnServers
from megatron_rl.inference.servers.placement import Placement, place_servers
from megatron_rl.inference.servers.vllm_middleware.megatron_rl_vllm_auth import RequireApiKey
from megatron_rl.model.architecture import Architecture
from megatron_rl.orchestrator.run import Run
from tests.servers.training import assert_on_policy, train
from tests.support import stand_in
from tests.support.commands import ROOT, wait_until
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import merge, sampling_config

STAND_IN = [sys.executable, "-m", "tests.support.stand_in"]


@pytest.fixture
def configure(tiny_model, prompts, tmp_path):
    def make(kind, *options, **changes):
        settings = {
            "rollout": {"source": kind},
            "server": {"command": [*STAND_IN, kind, *options]},
            "rewards": ["tests.support.hooks:noisy"],
            "optimizer": {"lr": 0.03},
        }
        return sampling_config(tiny_model(), prompts, tmp_path / "run", **merge(settings, changes))

    return make


def _train(config):
    train(config, keys={"PYTHONPATH": str(ROOT)})


def _train_and_look(config, then_die=False):
    """Notes each server's process id, command line, keys and addresses."""
    report = Run.report

    def look(run, metrics):
        report(run, metrics)
        children = psutil.Process().children(recursive=True)
        found = [
            {
                "pid": child.pid,
                "command": child.cmdline(),
                "keys": [value for name, value in child.environ().items() if "_API_KEY" in name],
                "hosts": [each.laddr.ip for each in child.net_connections() if not each.raddr],
            }
            for child in children
            if "tests.support.stand_in" in child.cmdline()
        ]
        if found:
            (config.output_dir.parent / "found.json").write_text(json.dumps(found))
        if then_die:
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(Run, "report", look):
        _train(config)


def assert_ended(found):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert found
    wait_until(lambda: all(is_gone(each["pid"]) for each in found), 10)


@pytest.mark.slow
def test_they_start_with_fresh_keys_sleep_through_training_and_end(configure, tmp_path):
    config = configure("sglang", server={"devices": [0, 1]}, parallel={"tensor": 2})
    run_ranks(2, _train_and_look, config)
    assert_on_policy(config.output_dir)
    found = json.loads((tmp_path / "found.json").read_text())
    assert_ended(found)
    assert [host for each in found for host in each["hosts"]] == ["127.0.0.1"] * 2
    words = [word for each in found for word in each["command"]]
    ports = {int(w.partition("=")[2]) for w in words if w.startswith(("--port=", "--nccl-port="))}
    assert len(ports) == 4
    assert max(ports) < 22_000  # from there on, any other SGLang on the node may draw one
    written = [path.read_bytes() for path in config.output_dir.rglob("*") if path.is_file()]
    assert len(set(found[0]["keys"])) == 2
    for key in found[0]["keys"]:
        assert len(key) == 64
        assert key not in str([*written, *(each["command"] for each in found)])
    for log in (config.output_dir / "servers").iterdir():
        naps = [line for line in log.read_text().splitlines() if line in ("sleep", "wake")]
        # Before the model loads, after the probe, and after each of three steps' sampling.
        assert naps == ["sleep"] + ["wake", "sleep"] * 4


@pytest.mark.slow
def test_they_end_with_a_trainer_that_is_killed_and_keep_the_users_options(configure, tmp_path):
    config = configure("vllm", "--dtype=auto", rollout={"max_staleness": 1})
    assert rank_errors(1, _train_and_look, config, True) == [None]
    assert_ended(json.loads((tmp_path / "found.json").read_text()))
    log = (config.output_dir / "servers" / "0.log").read_text()
    assert "--dtype=auto --tensor-parallel-size=1 --logprobs-mode=processed_logprobs" in log
    assert "float32" not in log
    assert "sleep" not in log


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("sh -c 'echo out of memory, key $VLLM_API_KEY; exit 3'", r"key \$VLLM_API_KEY\n.*with 3"),
        ("no-such-program serve", r"no-such-program: .*not found\n.*server.command"),
        (
            [*STAND_IN, "vllm", '--faults={"exit_at_sleep": true}'],
            r"(?s)0.log:.*started with.*no server is left",
        ),
    ],
    ids=["fails at once", "not installed", "dies later"],
)
def test_a_failure_shows_the_log(command, words, configure):
    config = configure("vllm", server={"command": command, "retries": 1})
    (config.output_dir / "servers").mkdir(parents=True)
    (config.output_dir / "servers" / "0.log").write_text("an earlier run's error\n")
    (error,) = rank_errors(1, _train, config)
    assert "an earlier run's" not in str(error)
    with pytest.raises(RuntimeError, match=words):
        raise error


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ("", 1),
        ("--nccl-port 9", 1),
        ("--dp 2", 0),
        ("--dp-size=2", 0),
        ("--data-parallel-size 2", 0),
    ],
)
def test_sglang_gets_a_port_for_its_ranks_unless_it_has_one_or_needs_several(
    options, given, configure, tmp_path
):
    config = configure("sglang", server={"command": f"sh -c 'echo $@' sh {options}"})
    with pytest.raises(RuntimeError, match="--tp-size=1") as failure:
        OwnServers(config, tmp_path, torch.float32, Placement([[0]], False, None))
    assert str(failure.value).count("--nccl-port") == given


def _printed_by(script, kind, configure, tmp_path, options="", **server):
    """Start a shell script in a server's place, and return what it printed."""
    config = configure(kind, server={"command": f"sh -c '{script}' sh {options}"} | server)
    with pytest.raises(RuntimeError, match="ended with 0") as failure:
        OwnServers(config, tmp_path, torch.float32, Placement([[0]], False, None, 48))
    return str(failure.value)


def test_vllm_gets_limits_that_its_cache_can_hold_unless_the_user_sets_them(configure, tmp_path):
    printed = _printed_by("echo $@", "vllm", configure, tmp_path)
    assert "--max-model-len=auto --max-num-seqs=48" in printed
    options = "--max-model-len 9 --max_num_seqs=7"
    printed = _printed_by("echo $@", "vllm", configure, tmp_path, options)
    assert "=auto" not in printed
    assert "=48" not in printed


def test_servers_do_not_inherit_the_trainers_tuning(configure, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", "1")
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    script = (
        "echo [$PYTORCH_CUDA_ALLOC_CONF$PYTORCH_ALLOC_CONF$CUDA_DEVICE_MAX_CONNECTIONS"
        "$TORCH_DIST_USE_NCCL2$NCCL_DEBUG]"
    )
    assert "[WARN]" in _printed_by(script, "sglang", configure, tmp_path)


@pytest.mark.parametrize(
    ("sync", "trainers", "servers"),
    [("collective", None, "-2"), ("collective", "0", "0"), ("disk", None, "")],
)
def test_sglang_uses_cumem_as_the_trainer_does_if_they_broadcast(
    sync, trainers, servers, configure, tmp_path, monkeypatch
):
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    if trainers:
        monkeypatch.setenv("NCCL_CUMEM_ENABLE", trainers)
    script = "echo [$NCCL_CUMEM_ENABLE]"
    assert f"[{servers}]" in _printed_by(script, "sglang", configure, tmp_path, weight_sync=sync)


# Serves with the standard library alone, as if megatron_rl were not installed. It has also mapped
# a file with the name of NCCL's library.
BARE_VLLM = """
import asyncio, http.server, mmap, pkgutil, sys

options = dict(word.split("=", 1) for word in sys.argv if "=" in word)
library = open(options["--library"], "rb")
mapped = mmap.mmap(library.fileno(), 0, access=mmap.ACCESS_READ)

async def accept(scope, receive, send):
    await send({"status": 200})

app = pkgutil.resolve_name(options["--middleware"])(accept)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        async def send(message):
            if "status" in message:
                self.send_response(message["status"])
                self.end_headers()

        headers = [(name.lower().encode(), value.encode()) for name, value in self.headers.items()]
        asyncio.run(app({"type": "http", "path": self.path, "headers": headers}, None, send))

http.server.HTTPServer(("127.0.0.1", int(options["--port"])), Handler).serve_forever()
"""


@pytest.fixture
def bare_vllm(configure, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (tmp_path / "server.py").write_text(BARE_VLLM)
    (tmp_path / "libnccl.so.2").write_text("not empty")
    command = [sys.executable, "-S", f"{tmp_path}/server.py", f"--library={tmp_path}/libnccl.so.2"]
    config = configure("vllm", server={"command": command})
    with OwnServers(config, tmp_path, torch.float32, Placement([[0]], False)) as servers:
        yield servers


def test_vllm_asks_for_its_key_on_every_route_but_health(bare_vllm):
    def status(route, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.get(bare_vllm.urls[0] + route, headers=headers, trust_env=False).status_code

    assert status("/health") == 200
    for route in ("/collective_rpc", "/update_weights", "/v1/models", "/health/other"):
        assert status(route) == 401
        assert status(route, "another key") == 401
        assert status(route, bare_vllm.secrets["VLLM_API_KEY"]) == 200


def test_the_middleware_refuses_everyone_if_the_server_has_no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    for headers in ({}, {"Authorization": "Bearer "}):
        assert stand_in.status_from(RequireApiKey, "/update_weights", headers) == 401


def test_the_servers_nccl_library_is_found(bare_vllm, tmp_path):
    assert bare_vllm.nccl_library() == str(tmp_path.resolve() / "libnccl.so.2")


# Only the first of the two servers refuses to sleep. `mkdir` succeeds once.
ONE_REFUSES_SLEEP = """
mkdir "$0" && exec "$@" '--faults={"refuse_sleep": true}'
exec "$@"
"""


def _train_and_count_servers(config):
    """Return how many servers were alive at each step's training pass."""
    take_step = Trainable.apply
    counts = []

    def count_then_step(*arguments):
        children = psutil.Process().children()
        alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
        counts.append(sum("tests.support.stand_in" in child.cmdline() for child in alive))
        take_step(*arguments)

    with mock.patch.object(Trainable, "apply", count_then_step):
        _train(config)
    return counts


@pytest.mark.slow
def test_a_server_that_will_not_sleep_is_ended_before_training(configure, tmp_path):
    command = ["sh", "-c", ONE_REFUSES_SLEEP, str(tmp_path / "first"), *STAND_IN, "sglang"]
    config = configure("sglang", server={"command": command, "devices": [0, 1]})
    assert run_ranks(1, _train_and_count_servers, config) == [[1, 1, 1]]
    assert_on_policy(config.output_dir)


@pytest.fixture
def place(configure, monkeypatch):
    """For Qwen3-1.7B on four ranks, of a node that claims eight GPUs."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)

    def placed(gigabytes=80, shape="qwen3-1.7b", **changes):
        model = Architecture.read(ROOT / "tools/models" / shape)
        memory = SimpleNamespace(total_memory=gigabytes * 1e9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: memory)
        return place_servers(configure("vllm", **changes), model, 4, torch.bfloat16)

    return placed


def test_servers_share_the_trainers_gpus_unless_given_others(place):
    # 1.72e9 parameters keep 6 + 12 / 4 bytes each on a GPU, which is 0.19 of it.
    assert place(server={"tensor_parallel": 2}) == ([[0, 1], [2, 3]], True, 0.66, 256)
    apart = place(server={"devices": [4, 7]}, rollout={"max_staleness": 1})
    assert apart == ([[4], [7]], False, None, 256)


def test_a_hybrid_runs_no_more_sequences_than_it_has_states_for(place):
    # Qwen3.5-9B has 17.9 GB of weights, and 24 layers that each keep 2.2 MB for a sequence.
    # 85% of 32 GB, less the weights and 2 GB to work in, holds 138 such states.
    hybrid = {"shape": "qwen3.5-9b", "server": {"devices": [4]}}
    assert place(gigabytes=32, **hybrid).max_sequences == 138
    assert place(gigabytes=80, **hybrid).max_sequences == 256


def test_a_shared_gpu_must_hold_the_cache_of_the_longest_sample(place):
    # That leaves 2.9 GB for the cache, and a token takes 115 kB.
    assert place(gigabytes=28, rollout={"max_new_tokens": 24_000}).sleeps
    with pytest.raises(UserError, match="the cache for a sample of 26,000 tokens"):
        place(gigabytes=28, rollout={"max_new_tokens": 24_000}, data={"max_prompt_tokens": 2_000})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rollout": {"max_staleness": 1}}, "max_staleness needs servers on GPUs of their own"),
        ({"server": {"weight_sync": "collective", "devices": [3, 4]}}, "collective sync needs"),
        ({"server": {"devices": [8]}}, "names GPU 8, and this node shows 8"),
        ({"server": {"tensor_parallel": 3}}, "does not divide the trainer's 4 GPUs"),
        ({"gigabytes": 20}, "no room for a server"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(changes, words, place):
    with pytest.raises(UserError, match=words):
        place(**changes)


def test_several_nodes_are_refused(place, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match="on one node only"):
        place()
