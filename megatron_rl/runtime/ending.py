"""Ending a process that has failed, so that no peer waits for it."""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

ECHO_DELAY_SECONDS = 5


def exit_when_a_thread_crashes() -> None:
    """By default the process would go on, and wait for ever for that thread's work."""

    def report_and_exit(crash: threading.ExceptHookArgs) -> None:
        if crash.exc_type is not SystemExit:
            end_process("".join(traceback.format_exception(crash.exc_value)).rstrip(), 1)

    threading.excepthook = report_and_exit


def end_process(cause: str, status: int, is_echo: bool = False) -> NoReturn:
    """Without a normal exit's waiting for threads, or for collectives that peers may never join.

    An echo of another rank's error is held back, so that the first cause is printed last.
    """
    if is_echo:
        time.sleep(ECHO_DELAY_SECONDS)
    # torchrun prints the earliest of these last, as the root cause.
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": cause, "timestamp": int(time.time())}
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps({"message": {"message": cause, "extraInfo": details}}))
    sys.stdout.flush()
    if not (is_echo and path):
        print(cause, file=sys.stderr, flush=True)
    os._exit(status)
