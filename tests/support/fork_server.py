"""Start Python programs by forking a server that has already imported torch and Megatron.

Those imports take about six seconds in every new process, and a fork takes milliseconds. A forked
program is a real process, with its own session, environment, working directory, standard streams
and exit status. It imports `megatron_rl` itself, since the server imports only other libraries.

    test ---request---> server
      ^                   | forks
      +--pid, status--- monitor
                          | forks, and waits for the exit status
                        program
                          | forks, if its command line has --nproc or --nproc-per-node
                        ranks

Three things differ from a new interpreter. The libraries have already read their environment
variables, their import-time warnings are not printed, and all programs share one hash seed.
`tests.support.commands` decides which commands are forked.

Usage:
    python fork_server.py serve LISTENING_DESCRIPTOR
    python fork_server.py run SOCKET_PATH [PYTHON_ARGUMENT ...]
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import re
import runpy
import select
import signal
import site
import socket
import struct
import subprocess
import sys
import tempfile
import types
from pathlib import Path

PRELOADED_MODULES = (
    "aiohttp.web",
    "megatron.core.dist_checkpointing.strategies.torch",
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.core.optimizer",
    "megatron.core.transformer.moe.moe_layer",
    "pydantic.main",
    "rich.progress",
    "torch.distributed.run",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "typer",
)
# The server is started with this long variable, to leave room for `_replace_environment`.
PADDING = {"FORK_SERVER_PADDING": " " * 100_000}

_INTEGER = struct.Struct("i")


class ForkedProcess(subprocess.Popen):
    """A `Popen` for `[python, *arguments]` whose process is forked by the server.

    Args:
        address: The path of the server's Unix socket.
        command: The interpreter, followed by `-m MODULE`, `-c CODE` or a script, and arguments.
        **options: `Popen`'s `cwd`, `env`, `stdin`, `stdout`, `stderr` and `text`. The process
            always gets a new session.
    """

    def __init__(self, address, command, **options):
        self._monitor = socket.socket(socket.AF_UNIX)
        self._monitor.connect(str(address))
        super().__init__(command, **options)

    def _execute_child(self, command, _executable, _preexec, _close, _passed, cwd, env, *others):
        pipe_ends = others[3:9]
        stdin, _, _, stdout, _, stderr = pipe_ends
        # Popen gives -1 for a stream that the child is to inherit.
        streams = [
            number if end == -1 else end for number, end in enumerate([stdin, stdout, stderr])
        ]
        _send_request(self._monitor, command[1:], cwd, env, streams)
        self._close_pipe_fds(*pipe_ends)
        self.pid = _receive_integer(self._monitor)

    def poll(self):
        """Return the exit status, or None if the process is still running."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        """Wait until the monitor reports the exit status, and return it."""
        if self.returncode is None:
            seconds = None if timeout is None else max(timeout, 0)
            if not select.select([self._monitor], [], [], seconds)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = _receive_integer(self._monitor)
            self._monitor.close()
        return self.returncode


def _send_request(connection, arguments, cwd, environment, streams):
    request = {
        "arguments": list(arguments),
        "cwd": str(cwd or os.getcwd()),
        "environment": dict(os.environ if environment is None else environment),
    }
    payload = json.dumps(request).encode()
    socket.send_fds(connection, [_INTEGER.pack(len(payload))], streams)
    connection.sendall(payload)


def _receive_request(connection):
    """Return the next request with its three streams, or None if the peer has gone."""
    header, streams, _, _ = socket.recv_fds(connection, _INTEGER.size, 3)
    if not header:
        return None
    payload = connection.recv(_INTEGER.unpack(header)[0], socket.MSG_WAITALL)
    return json.loads(payload) | {"streams": streams}


def _receive_integer(connection):
    packed = connection.recv(_INTEGER.size, socket.MSG_WAITALL)
    if not packed:
        raise ConnectionError("the fork server closed the connection without an answer")
    return _INTEGER.unpack(packed)[0]


def _serve(listener):
    """Fork a monitor for each connection. Only a program's process returns, with its request."""
    gc.disable()
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps finished monitors.
    # The standard input is a pipe from the test process, and is readable once that has ended.
    while 0 not in select.select([0, listener], [], [])[0]:
        connection, _ = listener.accept()
        with connection:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return _fork_and_monitor(connection)
    os._exit(0)


def _fork_and_monitor(connection):
    """Fork the program, and report its pid and then its exit status. Only the program returns."""
    request = _receive_request(connection)
    if request is None:
        os._exit(0)
    # The program holds the write end. Its closing shows that the new session exists.
    session_made, making_session = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.setsid()
        os.close(session_made)
        os.close(making_session)
        return request
    for descriptor in (making_session, *request["streams"]):
        os.close(descriptor)
    os.read(session_made, 1)
    connection.sendall(_INTEGER.pack(pid))

    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if select.select([connection], [], [], 0.05)[0]:  # Whoever asked for it has ended.
            os.killpg(pid, signal.SIGTERM)
            os._exit(0)
    connection.sendall(_INTEGER.pack(os.waitstatus_to_exitcode(ended[1])))
    os._exit(0)


def _fork_spare_ranks(request):
    """Fork a child for each rank that the program will start, and make torchrun use them.

    The ranks must be children of their launcher, which waits for them and whose death they
    watch. They are forked before the launcher runs, so they inherit none of its threads or state.

    Returns:
        The request that the calling process is to run: `request` in the launcher, and what
        torchrun asks for in a rank.
    """
    option = re.search(r"--nproc(?:-per-node)?[= ](\d+)", " ".join(request["arguments"]))
    spares = []
    for _ in range(int(option[1]) if option else 0):
        launcher_end, rank_end = socket.socketpair()
        pid = os.fork()
        if pid == 0:
            for connection in (launcher_end, *(connection for _, connection in spares)):
                connection.close()
            for descriptor in request["streams"]:
                os.close(descriptor)
            os.setsid()
            with rank_end:
                return _receive_request(rank_end) or os._exit(0)
        rank_end.close()
        spares.append((pid, launcher_end))

    class SpareRank(subprocess.Popen):
        def _execute_child(self, command, _executable, _preexec, _close, _passed, cwd, env, *_):
            self.pid, connection = spares.pop()
            self._child_created = True
            with connection:
                _send_request(connection, command[1:], cwd, env, [0, 1, 2])

    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

    if spares:
        subprocess_handler.Popen = SpareRank
    return request


def _replace_environment(variables):
    """Replace the environment, also in /proc/PID/environ, where tests and `ps` read it."""
    os.environ.clear()
    os.environ.update(variables)
    # Fields 50 and 51 of the stat file are the addresses of the block that /proc shows.
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, end = map(int, fields[47:49])
    block = b"".join(name + b"=" + value + b"\0" for name, value in os.environb.items())
    ctypes.memmove(start, block.ljust(end - start, b"\0"), end - start)


def _set_up_process(request):
    """Give this process what a new interpreter would have taken from its parent."""
    for number, descriptor in enumerate(request["streams"]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["cwd"])
    _replace_environment(request["environment"])
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    if python_path := os.environ.get("PYTHONPATH"):
        sys.path[:0] = map(os.path.abspath, python_path.split(os.pathsep))
        sys.modules.pop("sitecustomize", None)
        site.execsitecustomize()


def _run_as_main(arguments):
    """Do what `python ARGUMENTS` does."""
    if arguments[0] == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        arguments = arguments[1:]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(arguments[1], vars(main))
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "run":
        sys.exit(ForkedProcess(sys.argv[2], [sys.executable, *sys.argv[3:]]).wait())
    program = _fork_spare_ranks(_serve(socket.socket(fileno=int(sys.argv[2]))))
    _set_up_process(program)
    try:
        _run_as_main(program["arguments"])
    finally:
        # Unfreezing at exit would collect, and so copy, all of the server's objects: 1.7 s.
        atexit.unregister(gc.unfreeze)
