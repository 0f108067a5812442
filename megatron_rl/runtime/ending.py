"""Ending a process that has failed, so that no peer waits for it."""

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

from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.messages import escape_control_codes

ECHO_DELAY_SECONDS = 5
LAUNCHER_VARIABLE = "MEGATRON_RL_LAUNCHER"

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Read error)|remote process exited"
)


def is_lost_peer(error: BaseException) -> bool:
    """Whether a collective raised it because another rank has gone. Users' code loses peers too."""
    if not isinstance(error, RuntimeError) or isinstance(error, RunError):
        return False
    *_, package = "", *_packages_in(error.__traceback__)
    return package in ("torch", "megatron", "megatron_rl") and bool(_LOST_PEER.search(str(error)))


def exit_with_the_launcher() -> None:
    """torchrun gives each rank a session of its own, which would outlive a `kill -9`."""
    if (launcher := os.environ.pop(LAUNCHER_VARIABLE, None)) is None:
        return

    def watch() -> None:
        while os.getppid() == int(launcher):
            time.sleep(0.5)
        end_process("error: the launcher has ended", 1)

    threading.Thread(target=watch, daemon=True).start()


def exit_when_a_thread_crashes(only_ours: bool = False) -> None:
    """By default the process would go on, and wait for ever for that thread's work."""

    def report_and_exit(crash: threading.ExceptHookArgs) -> None:
        callers = (name for name in _packages_in(crash.exc_traceback) if name != "threading")
        if only_ours and next(callers, None) != "megatron_rl":
            threading.__excepthook__(crash)
        elif crash.exc_type is not SystemExit:
            end_process("".join(traceback.format_exception(crash.exc_value)).rstrip(), 1)

    threading.excepthook = report_and_exit


def end_process(cause: str, status: int, is_echo: bool = False) -> NoReturn:
    """Without a normal exit's waiting for threads, or for collectives that peers may never join.

    An echo of another rank's error is held back, so that the first cause is printed last.
    """
    cause = escape_control_codes(cause)
    if is_echo:
        time.sleep(ECHO_DELAY_SECONDS)
    # torchrun prints the earliest of these last, as the root cause.
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": cause, "timestamp": int(time.time())}
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps({"message": {"message": cause, "extraInfo": details}}))
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    with contextlib.suppress(OSError):
        if not (is_echo and path):
            print(cause, file=sys.stderr, flush=True)
    os._exit(status)


def _packages_in(trace: TracebackType | None) -> list[str]:
    """That of each frame, from the outermost on."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace))
    return [module.partition(".")[0] for module in modules]
