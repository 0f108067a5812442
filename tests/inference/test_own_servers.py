"""The servers that a run starts for itself: their commands, keys, sleep and end.

`tests/servers/test_own_and_lost.py` has such a run with real servers.
"""

import json
import os
import signal
import sys

import httpx
import psutil
import pytest
import torch

from megatron_rl.inference.servers.managed import ManagedServers
from megatron_rl.inference.servers.placement import ServerPlacement
from megatron_rl.inference.servers.vllm_middleware.megatron_rl_vllm_auth import RequireApiKey
from tests.inference.conftest import running_servers
from tests.servers.training import after_each_step, assert_on_policy, train
from tests.support import stand_in
from tests.support.commands import wait_until
from tests.support.liveness import is_running
from tests.support.ranks import rank_errors, run_ranks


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
    assert servers
    wait_until(lambda: not any(is_running(server["pid"]) for server in servers), 10)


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
