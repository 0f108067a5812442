"""How a run ends when something is wrong."""

import contextlib
import importlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NoReturn

ECHO_DELAY_SECONDS = 5


class UserError(ValueError):
    """A mistake in the config, the data or the layout. The message names the cause."""

    exit_status = 2


class RunError(RuntimeError):
    """A run that cannot go on: a full disk, no signal to train on, a diverged gradient."""

    exit_status = 1


class PeerError(RunError):
    """Another rank failed. Carries that rank's message and exit status."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


OnProblem = Callable[[UserError], None] | None
"""Takes a bad row's error, so that reading can go on. With None, the error is raised."""


@contextlib.contextmanager
def reported(on_problem: OnProblem) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if on_problem is None:
            raise
        on_problem(error)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs {error.name}: install the `{extra}` extra, "
            f"as in `pip install '.[{extra}]'` in a checkout of megatron_rl"
        ) from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}. What was saved before is untouched"
        ) from error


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
