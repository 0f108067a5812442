"""A small program that runs a command, and makes sure that nothing the command starts outlives it.

Usage: `python -I -S supervisor.py OWNER_PID REPORT_FD COMMAND...`. `SupervisedProcess` starts it.

The supervisor kills the command when the owner, which is its parent process, dies. When the
command ends for any reason, the supervisor kills all of the command's descendants. It writes two
lines to the file descriptor `REPORT_FD`: the command's process id, and later its exit status.

This has to be a separate process. A thread in the command could not run while users' code holds
the GIL, and could not clean up after the command has crashed. The file imports only the standard
library, so that it starts in a few milliseconds.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

POLL_SECONDS = 0.2
_PR_SET_CHILD_SUBREAPER = 36
# A scheduler may send these to every process of a job. The supervisor has to be the last to go.
_IGNORED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def wait_for_parent_death(parent_pid: int) -> None:
    """Block until the process `parent_pid`, which started this process, has died.

    The kernel gives an orphan a new parent, so this notices any death, including by SIGKILL.
    """
    while os.getppid() == parent_pid:
        time.sleep(POLL_SECONDS)


def supervise(owner_pid: int, report_fd: int, command: list[str]) -> None:
    """Run a command until it ends or its owner dies, and then kill all of its descendants.

    Args:
        owner_pid: The id of the process that started the supervisor.
        report_fd: The pipe that receives the command's process id and then its exit status.
        command: The program and its arguments.
    """
    if sys.platform == "linux":
        # A subreaper adopts every orphan among its descendants, even a daemon in a new session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(report_fd, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, `os.wait` gets no status.
    # Python ignores SIGPIPE and SIGXFSZ, and the command would inherit that.
    restored_signals = (signal.SIGPIPE, signal.SIGXFSZ)
    command_pid = os.posix_spawnp(
        command[0], command, os.environ, setpgroup=0, setsigdef=restored_signals
    )
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    _report(report_fd, command_pid)

    def kill_command_after_owner() -> None:
        wait_for_parent_death(owner_pid)
        _kill(command_pid)

    threading.Thread(target=kill_command_after_owner, daemon=True).start()
    ended_pid, wait_status = os.wait()
    while ended_pid != command_pid:  # An adopted orphan has ended.
        ended_pid, wait_status = os.wait()
    _report(report_fd, os.waitstatus_to_exitcode(wait_status))
    _kill(-command_pid)  # A negative id names the process group.
    _kill_descendants()


def _report(report_fd: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # The owner has died.
        os.write(report_fd, b"%d\n" % number)


def _kill(pid: int) -> bool:
    """Send SIGKILL, and return whether it could be sent."""
    try:
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _kill_descendants() -> None:
    """Kill one generation after another. The children of a killed process are adopted by us."""
    while killed := [pid for pid in _children() if _kill(pid)]:
        for pid in killed:
            os.waitpid(pid, 0)


def _children() -> list[int]:
    """Return the ids of this process's children, including those that it has adopted."""
    children = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            # The line is "pid (name) state parent_pid ...", and the name may hold any character.
            parent_pid = int(file.read().rpartition(b")")[2].split()[1])
            if parent_pid == os.getpid():
                children.append(int(name))
    return children


if __name__ == "__main__":
    supervise(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    os._exit(0)  # The owner is waiting, and there is nothing to finalize.
