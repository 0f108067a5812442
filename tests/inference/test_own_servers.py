"""The servers that a run starts for itself: their commands, keys, GPUs, sleep and end.

`tests/servers/test_own_and_lost.py` has such a run with real servers.
"""

import contextlib
import json
import os
import re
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
from megatron_rl.inference.servers.managed import ManagedServers
from megatron_rl.inference.servers.placement import ServerPlacement, place_servers
from megatron_rl.inference.servers.roster import MAX_RESTARTS
from megatron_rl.inference.servers.vllm_middleware.megatron_rl_vllm_auth import RequireApiKey
from megatron_rl.model.architecture import Architecture
from tests.servers.training import LARGE_UPDATES, after_each_step, assert_on_policy, train
from tests.servers.wrong_weights import dropped_episodes, wrong_tensor_after
from tests.support import stand_in, stand_in_proxy
from tests.support.commands import ROOT, wait_until
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import merge, read_metrics, sampling_config

PROXY = stand_in_proxy.__file__


@pytest.fixture
def configure(tiny_model, prompts, tmp_path):
    """Return a function that makes the config of a run which starts servers of a given kind."""

    def make(kind, **changes):
        settings = LARGE_UPDATES | {"rollout": {"source": kind, "max_new_tokens": 3}}
        return sampling_config(tiny_model(), prompts, tmp_path / "run", **merge(settings, changes))

    return make


@pytest.fixture
def server_command(tiny_model, tmp_path):
    """Return a function that starts a stand-in for each dict of faults, and returns a command.

    Each server that a run starts with that command is a proxy of one of those stand-ins.
    """
    with contextlib.ExitStack() as stack:

        def start(kind, *faults_by_server):
            urls = [
                stack.enter_context(stand_in.serving(kind, tiny_model(), **faults))
                for faults in faults_by_server
            ]
            return [sys.executable, "-I", "-S", PROXY, str(tmp_path), ",".join(urls)]

        yield start


def running_servers():
    """Return the processes of the servers that this rank has started, and that are still alive."""
    servers = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.cmdline()[1:4] == ["-I", "-S", PROXY]:
                servers.append(child)
    return servers


def _train_and_describe_servers(config, then_die=False):
    """After each step, write each server's process id, command, keys and addresses to a file."""

    def describe_servers(_):
        servers = [
            {
                "pid": server.pid,
                "command": server.cmdline(),
                "keys": [value for name, value in server.environ().items() if "_API_KEY" in name],
                "hosts": [
                    connection.laddr.ip
                    for connection in server.net_connections()
                    if connection.status == psutil.CONN_LISTEN
                ],
            }
            for server in running_servers()
        ]
        (config.output_dir.parent / "servers.json").write_text(json.dumps(servers))
        if then_die:
            os.kill(os.getpid(), signal.SIGKILL)

    with after_each_step(describe_servers):
        train(config, {})


def assert_ended(servers):
    """Assert that the processes of the described servers end soon, if they have not already."""

    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert servers
    wait_until(lambda: all(has_ended(server["pid"]) for server in servers), 10)


@pytest.mark.slow
def test_servers_start_with_fresh_keys_sleep_during_training_and_end_with_the_run(
    configure, server_command, tmp_path
):
    server = {"command": server_command("sglang", {}, {}), "devices": [0, 1]}
    config = configure("sglang", server=server, parallel={"tensor": 2})
    run_ranks(2, _train_and_describe_servers, config)
    assert_on_policy(config.output_dir)
    servers = json.loads((tmp_path / "servers.json").read_text())
    assert_ended(servers)
    assert [host for server in servers for host in server["hosts"]] == ["127.0.0.1"] * 2
    words = [word for server in servers for word in server["command"]]
    port_options = [word for word in words if word.startswith(("--port=", "--nccl-port="))]
    ports = {int(option.partition("=")[2]) for option in port_options}
    assert len(ports) == 4
    assert max(ports) < 22_000  # Another SGLang on the node may pick any port from there on.
    written = [path.read_bytes() for path in config.output_dir.rglob("*") if path.is_file()]
    assert len(set(servers[0]["keys"])) == 2
    for key in servers[0]["keys"]:
        assert len(key) == 64
        assert key not in str([*written, *words])
    for log in (config.output_dir / "servers").iterdir():
        events = [line for line in log.read_text().splitlines() if line in ("sleep", "wake")]
        # A server sleeps before the model loads, after its logprobs are checked, and in each step.
        assert events == ["sleep"] + ["wake", "sleep"] * 4


@pytest.mark.slow
def test_servers_keep_the_users_options_and_end_when_the_trainer_is_killed(
    configure, server_command, tmp_path
):
    command = [*server_command("vllm", {}), "--dtype=auto"]
    config = configure("vllm", server={"command": command}, rollout={"max_staleness": 1})
    assert rank_errors(1, _train_and_describe_servers, config, True) == [None]
    assert_ended(json.loads((tmp_path / "servers.json").read_text()))
    log = (config.output_dir / "servers" / "0.log").read_text()
    assert "--dtype=auto --tensor-parallel-size=1 --logprobs-mode=processed_logprobs" in log
    assert "float32" not in log
    assert "sleep" not in log.split()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sh -c 'echo out of memory, key $VLLM_API_KEY; exit 3'", r"key \$VLLM_API_KEY\n.*with 3"),
        ("no-such-program serve", r"no-such-program: .*not found\n.*server.command"),
    ],
    ids=["exits at once", "not installed"],
)
def test_a_server_that_fails_to_start_has_this_runs_log_shown(
    command, message, configure, tmp_path
):
    config = configure("vllm", server={"command": command})
    (config.output_dir / "servers").mkdir(parents=True)
    (config.output_dir / "servers" / "0.log").write_text("an earlier run's error\n")
    with pytest.raises(RuntimeError, match=message) as raised:
        ManagedServers(config, tmp_path, torch.float32, ServerPlacement([[0]], False))
    assert "an earlier run's" not in str(raised.value)


def test_a_server_that_dies_and_fails_every_restart_has_its_log_shown(configure, server_command):
    command = server_command("vllm", {"exit_at_sleep": True})
    config = configure("vllm", server={"command": command, "retries": 1})
    (error,) = rank_errors(1, train, config)
    assert re.search(r"0\.log:.*the engine has died.*no server is left", str(error), re.DOTALL)
    # The proxy finds no stand-in when it is started again, and says so as it exits.
    log = (config.output_dir / "servers" / "0.log").read_text()
    assert log.count("every stand-in has a proxy already") == MAX_RESTARTS


@pytest.mark.parametrize(
    ("options", "port_options"),
    [
        ("", 1),
        ("--nccl-port 9", 1),
        ("--dp 2", 0),
        ("--dp-size=2", 0),
        ("--data-parallel-size 2", 0),
    ],
)
def test_sglang_gets_an_nccl_port_unless_the_user_set_one_or_it_has_replicas(
    options, port_options, configure, tmp_path
):
    config = configure("sglang", server={"command": f"sh -c 'echo $@' sh {options}"})
    with pytest.raises(RuntimeError, match="--tp-size=1") as failure:
        ManagedServers(config, tmp_path, torch.float32, ServerPlacement([[0]], False, None))
    assert str(failure.value).count("--nccl-port") == port_options


def _printed_by(script, kind, configure, tmp_path, options="", **server):
    """Start a shell script in a server's place, and return what it printed."""
    config = configure(kind, server={"command": f"sh -c '{script}' sh {options}"} | server)
    with pytest.raises(RuntimeError, match="ended with 0") as failure:
        ManagedServers(config, tmp_path, torch.float32, ServerPlacement([[0]], False, None, 48))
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
    ("sync", "trainer_value", "server_value"),
    [("collective", None, "-2"), ("collective", "0", "0"), ("disk", None, "")],
)
def test_sglang_uses_cumem_as_the_trainer_does_if_they_broadcast(
    sync, trainer_value, server_value, configure, tmp_path, monkeypatch
):
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    if trainer_value:
        monkeypatch.setenv("NCCL_CUMEM_ENABLE", trainer_value)
    script = "echo [$NCCL_CUMEM_ENABLE]"
    assert f"[{server_value}]" in _printed_by(
        script, "sglang", configure, tmp_path, weight_sync=sync
    )


# This server has only the standard library, as if megatron_rl were not installed in its
# environment. It also maps a file that has the name of NCCL's library.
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
    """Start `BARE_VLLM` as a run's own server."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (tmp_path / "server.py").write_text(BARE_VLLM)
    (tmp_path / "libnccl.so.2").write_text("not empty")
    command = [sys.executable, "-S", f"{tmp_path}/server.py", f"--library={tmp_path}/libnccl.so.2"]
    config = configure("vllm", server={"command": command})
    with ManagedServers(config, tmp_path, torch.float32, ServerPlacement([[0]], False)) as servers:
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


@pytest.fixture
def place(configure, monkeypatch):
    """Return a function that places servers for four ranks, on a node that claims eight GPUs."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)

    def placed(gigabytes=80, shape="qwen3-1.7b", **changes):
        model = Architecture.read(ROOT / "tools/models" / shape)
        memory = SimpleNamespace(total_memory=gigabytes * 1e9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: memory)
        return place_servers(configure("vllm", **changes), model, 4, torch.bfloat16)

    return placed


def test_servers_share_the_trainers_gpus_unless_given_others(place):
    # The trainer keeps 6 + 12 / 4 bytes for each of 1.72e9 parameters, which is 0.19 of a GPU.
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
    # A GPU of 28 GB leaves 2.9 GB for the cache, and a token takes 115 kB.
    assert place(gigabytes=28, rollout={"max_new_tokens": 24_000}).sleeps
    with pytest.raises(UserError, match="the cache for a sample of 26,000 tokens"):
        place(gigabytes=28, rollout={"max_new_tokens": 24_000}, data={"max_prompt_tokens": 2_000})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout": {"max_staleness": 1}}, "max_staleness needs servers on GPUs of their own"),
        ({"server": {"weight_sync": "collective", "devices": [3, 4]}}, "collective sync needs"),
        ({"server": {"devices": [8]}}, "names GPU 8, and this node shows 8"),
        ({"server": {"tensor_parallel": 3}}, "does not divide the trainer's 4 GPUs"),
        ({"gigabytes": 20}, "no room for a server"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(changes, message, place):
    with pytest.raises(UserError, match=message):
        place(**changes)


def test_a_job_on_several_nodes_cannot_start_its_own_servers(place, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match="on one node only"):
        place()
