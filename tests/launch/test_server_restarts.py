"""`launch/serve.sh` restarts a server that has died, and only one that has been healthy."""

import json
import os
import signal
import sys

import psutil
import pytest

from tests.support import commands
from tests.support.liveness import is_running
from tests.support.ports import free_port

# This program replaces vLLM. It starts a worker, and records itself at its first health check.
SERVER = """
import http.server, json, os, subprocess, sys

worker = subprocess.Popen(["sleep", "600"])

def record():
    with open(os.environ["RECORD"], "a") as file:
        facts = {"pid": os.getpid(), "worker": worker.pid, "key": os.environ["VLLM_API_KEY"]}
        print(json.dumps(facts), file=file)

if "--broken" in sys.argv:
    record()
    sys.exit(3)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()
        self.rfile.read()  # This returns when curl has gone.
        record()

port = int(sys.argv[sys.argv.index("--port") + 1])
http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


class Served:
    """The command and the variables that serve `SERVER`, and the record of its starts."""

    def __init__(self, folder):
        (folder / "vllm").write_text(f"#!{sys.executable}{SERVER}")
        (folder / "vllm").chmod(0o755)
        self._record = folder / "record.jsonl"
        self._record.touch()
        self.command = "launch/serve.sh", "vllm", "model", "127.0.0.1", free_port(), 1
        self.variables = {
            "PATH": f"{folder}:{commands.environment()['PATH']}",
            "RECORD": str(self._record),
            "VLLM_API_KEY": "secret",
        }

    def starts(self):
        return list(map(json.loads, self._record.read_text().splitlines()))

    def wait_for_start(self, number, script):
        """Return the record of a start, once the script has finished its health check."""
        commands.wait_until(lambda: len(self.starts()) == number)
        # What is left are the server, its worker, and the guard's shell with its `tail`.
        commands.wait_until(lambda: len(psutil.Process(script.pid).children(recursive=True)) == 4)
        return self.starts()[-1]

    def wait_until_all_have_ended(self):
        pids = [start[name] for start in self.starts() for name in ("pid", "worker")]
        commands.wait_until(lambda: not any(map(is_running, pids)), 20)


@pytest.fixture
def served(tmp_path):
    return Served(tmp_path)


def test_a_dead_server_is_restarted_with_its_key_a_bounded_number_of_times(served):
    with commands.started(*served.command, MAX_SERVER_RESTARTS="1", **served.variables) as script:
        for number in (1, 2):
            os.kill(served.wait_for_start(number, script)["pid"], signal.SIGKILL)
        errors = commands.finish(script, 128 + signal.SIGKILL).stderr
    assert "server restart 1 of 1" in errors
    assert "has no restart left" in errors
    assert [start["key"] for start in served.starts()] == ["secret"] * 2
    served.wait_until_all_have_ended()


def test_a_server_that_cannot_start_is_not_restarted(served):
    commands.run(*served.command, "--broken", status=3, **served.variables)
    assert len(served.starts()) == 1
    served.wait_until_all_have_ended()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_server_ends_for_good_with_its_script(number, served):
    with commands.started(*served.command, **served.variables) as script:
        served.wait_for_start(1, script)
        script.send_signal(number)
        script.wait(20)
        served.wait_until_all_have_ended()
    assert len(served.starts()) == 1
