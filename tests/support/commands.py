"""The command line, as a user runs it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
MEGATRON_RL = [sys.executable, "-m", "megatron_rl"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def environment(**extra):
    return os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | extra


@contextlib.contextmanager
def started(*command, **variables):
    """In a process group of its own, which is ended whatever happens."""
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            # torchrun's workers have sessions of their own, and it ends them when asked.
            os.killpg(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(35)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(process, status=0, deadline=300):
    output, errors = process.communicate(timeout=deadline)
    assert status is None or process.returncode == status, output + errors
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(*command, status=0, deadline=300, **variables):
    with started(*command, **variables) as process:
        return finish(process, status, deadline)


def wait_until(condition, deadline=120):
    give_up = time.monotonic() + deadline
    while not condition():
        assert time.monotonic() < give_up, f"still false after {deadline} s"
        time.sleep(0.05)


def write_config(config, path):
    path.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return path
