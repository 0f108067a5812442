"""End a failed process at once, so that no other rank keeps waiting for it."""

import contextlib
import json
import os
import re
import sys
import threading
import time
import traceback
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from megatron_rl.runtime.errors import RunError, UserError
from megatron_rl.runtime.messages import escape_control_codes
from megatron_rl.runtime.outcome import Ending, report_ending
from megatron_rl.runtime.supervisor import wait_for_parent_death

# A rank that fails only because another rank has failed waits this long before it exits.
ECHO_DELAY_SECONDS = 5
# A failing process waits at most this long for its last message to be written.
SECONDS_TO_PRINT = 10
# A process of ours that starts ranks puts its process id in this environment variable.
LAUNCHER_VARIABLE = "MEGATRON_RL_LAUNCHER"

_LOST_PEER_MESSAGE = re.compile(
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Read error)|remote process exited"
)


def is_lost_peer(error: BaseException) -> bool:
    """Return whether a collective operation raised this error because another rank has died.

    Users' code can lose a network connection with the same message. So the error counts only if
    it was raised inside torch, Megatron or this package.
    """
    if not isinstance(error, RuntimeError) or isinstance(error, RunError):
        return False
    packages = _packages_in(error.__traceback__)
    if not packages or packages[-1] not in ("torch", "megatron", "megatron_rl"):
        return False
    return bool(_LOST_PEER_MESSAGE.search(str(error)))


def exit_with_the_launcher() -> None:
    """Make this process exit when the launcher named in `LAUNCHER_VARIABLE` dies.

    torchrun starts each rank in a separate session, so ranks would survive a `kill -9` of the
    launcher. Without the variable, this function does nothing.
    """
    launcher_pid = os.environ.pop(LAUNCHER_VARIABLE, None)
    if launcher_pid is None:
        return

    def watch() -> None:
        wait_for_parent_death(int(launcher_pid))
        end_process("error: the launcher has ended", 1)

    threading.Thread(target=watch, daemon=True).start()


def exit_when_a_thread_crashes(only_ours: bool = False) -> None:
    """Make an uncaught exception in any thread end the process, with its traceback.

    By default Python would keep running, and might wait for ever for that thread's work.

    Args:
        only_ours: Exit only for threads whose target function is in this package. A crash of any
            other thread is just printed.
    """

    def report_and_exit(crash: threading.ExceptHookArgs) -> None:
        packages = (name for name in _packages_in(crash.exc_traceback) if name != "threading")
        if only_ours and next(packages, None) != "megatron_rl":
            threading.__excepthook__(crash)
        elif crash.exc_type is not SystemExit:
            end_process("".join(traceback.format_exception(crash.exc_value)).rstrip(), 1)

    threading.excepthook = report_and_exit


def end_process(cause: str, status: int, is_echo: bool = False) -> NoReturn:
    """Print the cause of a failure, and exit the process without any cleanup.

    A normal exit would wait for threads, and for collectives that other ranks may never join.

    Args:
        cause: The message for stderr, for torchrun's error file and for the launch script.
        status: The exit status.
        is_echo: Whether this rank fails only because another rank has failed. It then waits for
            `ECHO_DELAY_SECONDS`, so that the launcher reports the other rank's error as the cause.
    """
    cause = escape_control_codes(cause)
    delay = ECHO_DELAY_SECONDS if is_echo else 0
    # The output may go to a full pipe or to the very disk that has blocked the run.
    last_resort = threading.Timer(delay + SECONDS_TO_PRINT, os._exit, [status])
    last_resort.daemon = True
    last_resort.start()
    # The report comes before the delay, during which the launcher may kill this process.
    if status == UserError.exit_status:
        report_ending(Ending.MISTAKE, _without_stacks(cause))
    elif not is_echo:
        report_ending(Ending.LOST, _without_stacks(cause))
    time.sleep(delay)
    # torchrun reads each rank's error file, and prints the earliest one last, as the root cause.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if error_file:
        details = {"py_callstack": cause, "timestamp": int(time.time())}
        content = {"message": {"message": cause, "extraInfo": details}}
        with contextlib.suppress(OSError):
            Path(error_file).write_text(json.dumps(content))
    flushing = threading.Thread(target=_flush_stdout, daemon=True)
    flushing.start()
    flushing.join(SECONDS_TO_PRINT / 2)
    with contextlib.suppress(OSError):
        if not (is_echo and error_file):
            print(cause, file=sys.stderr, flush=True)
    os._exit(status)


def _without_stacks(cause: str) -> str:
    """Return the message that follows `error: ` in a cause, or else a traceback's last line."""
    _, found, message = f"\n{cause}".partition("\nerror: ")
    return message if found else cause.rpartition("\n")[2]


def _flush_stdout() -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()


def _packages_in(trace: TracebackType | None) -> list[str]:
    """Return the top-level package of each frame in a traceback, outermost first."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace))
    return [module.partition(".")[0] for module in modules]
