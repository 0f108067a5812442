"""Start a child process that cannot outlive this process, and whose descendants end with it."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO, Any

from megatron_rl.runtime import supervisor
from megatron_rl.runtime.deadlines import Deadline

# A process that is blocked on a dead disk ignores even SIGKILL. We wait only this long for it.
SECONDS_TO_DIE = 10


class SupervisedProcess:
    """A command that runs under `supervisor.py`, in a separate session.

    The command and everything that it starts are killed when this process dies, even by SIGKILL.
    The separate session keeps a Ctrl-C in the terminal from reaching the command.

    Args:
        command: The program and its arguments.
        environment: The command's environment variables.
        pass_fds: File descriptors that the command inherits.
        output: The file for the command's stdout and stderr. By default it inherits ours.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        pass_fds: Sequence[int] = (),
        output: IO[Any] | None = None,
    ) -> None:
        read_fd, write_fd = os.pipe()
        self._reports = os.fdopen(read_fd, "rb")
        program = [sys.executable, "-I", "-S", supervisor.__file__]
        try:
            self._supervisor = subprocess.Popen(
                [*program, str(os.getpid()), str(write_fd), *command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(write_fd, *pass_fds),
                start_new_session=True,
            )
        finally:
            os.close(write_fd)
        self._lock = threading.RLock()
        self._pid: int | None = None
        self._status: int | None = None

    @property
    def pid(self) -> int | None:
        """Return the command's process id, or None if the command could not be started."""
        with self._lock:
            if self._pid is None and not self._reports.closed:
                self._pid = self._read_report()
            return self._pid

    def poll(self) -> int | None:
        """Return the command's exit status, or None while it or a descendant is still running.

        As in `subprocess`, the status is -N if signal N killed the command.
        """
        with self._lock:
            if self._status is None and self._supervisor.poll() is not None:
                status = self._read_report() if self.pid is not None else None
                if status is None:
                    # The supervisor itself has failed or was killed, so we do what we can for it.
                    self._signal_group(signal.SIGKILL)
                    status = self._supervisor.returncode
                self._status = status
                self._reports.close()
            return self._status

    def send_signal(self, number: int) -> None:
        """Send a signal to the command alone. Do nothing if the command has ended."""
        if self.poll() is None and self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self, grace_seconds: float) -> None:
        """Send SIGTERM to the command's process group, and `kill` it after `grace_seconds`."""
        if self.poll() is None:
            self._signal_group(signal.SIGTERM)
            with Deadline(grace_seconds, self.kill):
                self._wait(grace_seconds + SECONDS_TO_DIE)
            self.kill()

    def kill(self) -> None:
        """Kill the command, and wait until the supervisor has killed all of its descendants."""
        self.send_signal(signal.SIGKILL)
        self._wait(SECONDS_TO_DIE)

    def _wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(seconds)
        self.poll()

    def _signal_group(self, number: int) -> None:
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def _read_report(self) -> int | None:
        line = self._reports.readline()
        return int(line) if line else None
