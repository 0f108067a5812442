"""Run commands in separate processes, as a user would, and end them when the test is over.

A command that starts with `MEGATRON_RL` or `TORCHRUN` is forked from a server that has already
imported torch and Megatron (see `fork_server`), and so are its ranks. Pass `forked=False` to test
the start of a new interpreter, and `forked=True` to fork any other Python command.
"""

import atexit
import contextlib
import functools
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.support import fork_server

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
MEGATRON_RL = [sys.executable, "-m", "megatron_rl"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

# Libraries read the variables with these prefixes while they are imported.
_READ_AT_IMPORT = ("CUDA_", "HF_", "LD_", "MKL_", "NVIDIA_", "OMP_", "TORCH", "TRANSFORMERS_")


def environment(**extra):
    """Return this process's environment plus `extra`, with our Python's programs first in PATH."""
    return os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | extra


@contextlib.contextmanager
def started(*command, forked=None, **variables):
    """Start a command in the repository's root, and end its process group on leaving the block.

    Args:
        *command: The program and its arguments, which are converted to strings.
        forked: Whether to fork the process from the server. By default `MEGATRON_RL` and
            `TORCHRUN` commands are forked. A new interpreter is always started on a machine with
            a GPU, and if a variable that libraries read at import differs from the server's.
        **variables: Environment variables to add.

    Yields:
        The `subprocess.Popen`, in a new session, with text pipes for stdout and stderr.
    """
    command = list(map(str, command))
    options = {
        "cwd": ROOT,
        "env": environment(**variables),
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    if forked is None:
        forked = command[:3] in (MEGATRON_RL, TORCHRUN)
    if forked and _can_fork(options["env"]):
        process = fork_server.ForkedProcess(_server().address, command, **options)
    else:
        process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            # torchrun's ranks have their own sessions. SIGTERM makes it end them; SIGKILL cannot.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(35)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(process, status=0, deadline=300):
    """Wait for a process from `started`, check its exit status, and return its output.

    Args:
        process: The running process.
        status: The expected exit status, or None to accept any.
        deadline: The longest wait, in seconds.

    Returns:
        A `subprocess.CompletedProcess`.
    """
    output, errors = process.communicate(timeout=deadline)
    assert status is None or process.returncode == status, output + errors
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(*command, status=0, deadline=300, forked=None, **variables):
    """Run a command to its end. The arguments and result are those of `started` and `finish`."""
    with started(*command, forked=forked, **variables) as process:
        return finish(process, status, deadline)


def path_with_forked_programs():
    """Return a PATH for shell scripts, in which `megatron-rl` and `torchrun` are forked.

    Each is a small program that asks the server for the real one and returns its exit status.
    It passes on no signals, but the real program gets SIGTERM if the small one is ended.
    """
    path = environment()["PATH"]
    return f"{_server().address.parent}{os.pathsep}{path}" if _can_fork(os.environ) else path


def wait_until(condition, deadline=120):
    """Call `condition` until it returns true, and fail the test after `deadline` seconds."""
    give_up = time.monotonic() + deadline
    while not condition():
        assert time.monotonic() < give_up, f"the condition was still false after {deadline} s"
        time.sleep(0.05)


def write_config(config, path):
    """Write a `Config` to `path` as YAML, and return the path."""
    path.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return path


class _Server(NamedTuple):
    address: Path
    import_settings: dict[str, str]


def _import_settings(variables):
    return {
        name: value
        for name, value in variables.items()
        # torch itself sets the cache's folder in the test process, whenever it first needs it.
        if name.startswith(_READ_AT_IMPORT) and name != "TORCHINDUCTOR_CACHE_DIR"
    }


def _can_fork(variables):
    import torch  # Imported late, because the stand-in servers import this module without torch.

    if torch.cuda.is_available():  # CUDA does not survive a fork.
        return False
    return _import_settings(variables) == _server().import_settings


@functools.cache
def _server():
    """Start this test process's fork server. Requests wait in the socket while it imports."""
    folder = Path(tempfile.mkdtemp())  # Only this user can open it, and so reach the socket.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    address = folder / "socket"
    # -P keeps tests/support off the module search path.
    program = [sys.executable, "-P", fork_server.__file__]
    for name, command in {"megatron-rl": MEGATRON_RL, "torchrun": TORCHRUN}.items():
        client = shlex.join([*program, "run", str(address), *command[1:]])
        (folder / name).write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        (folder / name).chmod(0o755)

    # The command line sets TORCH_CPP_LOG_LEVEL before it imports torch, so the server must too.
    variables = environment(TORCH_CPP_LOG_LEVEL="ERROR", **fork_server.PADDING)
    variables.pop("PYTHONPATH", None)  # Each forked program adds its own.
    with socket.create_server(str(address), family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [*program, "serve", str(listener.fileno())],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(server.communicate)  # This closes its standard input, which ends it.
    return _Server(address, _import_settings(os.environ))
