"""The errors that end a run with a message rather than a traceback."""

import contextlib
import importlib
import json
import logging
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from megatron_rl.runtime.messages import escape_control_codes

log = logging.getLogger(__name__)

_warned: set[str] = set()
_NOT_USERS_FOLDERS = (
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


class UserError(ValueError):
    """A mistake in the config, the data or the layout. The message names the cause."""

    exit_status = 2

    def __str__(self) -> str:
        return escape_control_codes(super().__str__())


class RunError(RuntimeError):
    """A run that cannot go on: a full disk, no signal to train on, a diverged gradient."""

    exit_status = 1

    def __str__(self) -> str:
        return escape_control_codes(super().__str__())


class PeerError(RunError):
    """Another rank failed. Carries that rank's message and exit status."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class CallFailed(RunError):
    """A call of users' code, or of a worker, has failed. The message ends with the cause."""

    kind = "CallFailed"
    """One word for the cause, under which it is counted."""

    @classmethod
    def by(cls, error: BaseException) -> "CallFailed":
        """With the error's traceback as text, since the error itself may not travel."""
        lines = traceback.format_exception(type(error), error, _from_users_code(error))
        failure = cls("".join(lines).rstrip())
        failure.kind = type(error).__name__
        return failure


def _from_users_code(error: BaseException) -> TracebackType | None:
    """Without the frames that lead to the user's first. If none is theirs, all are kept."""
    trace = error.__traceback__
    while trace and not _is_users(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    if trace or (isinstance(error, SyntaxError) and error.filename and _is_users(error.filename)):
        return trace
    return error.__traceback__


def _is_users(file: str) -> bool:
    is_installed = any(Path(file).is_relative_to(folder) for folder in _NOT_USERS_FOLDERS)
    return not is_installed and not file.startswith(("<frozen ", "<string>"))


class CallTimedOut(CallFailed):
    """The call may still be running."""

    kind = "Timeout"


class ProcessLost(CallFailed):
    """The call's process died or was ended, perhaps for what another call did."""

    kind = "ProcessLost"


OnProblem = Callable[[UserError], None] | None
"""Takes a bad row's error, so that reading can go on. With None, the error is raised."""


def report(error: UserError, on_problem: OnProblem) -> None:
    """Hand a bad row's error to `on_problem`, or raise it if there is none."""
    if on_problem is None:
        raise error
    on_problem(error)


@contextlib.contextmanager
def reported(on_problem: OnProblem) -> Iterator[None]:
    """A `UserError` ends just this block, and goes to `report`."""
    try:
        yield
    except UserError as error:
        report(error, on_problem)


def warn_once(problem: str, origin: str) -> None:
    """For what many rows will have in common."""
    if problem not in _warned:
        _warned.add(problem)
        log.warning(f"{problem} (first: {origin})")


def forget_warnings() -> None:
    """So that a second run in one process gives its own."""
    _warned.clear()


def read_settings(path: Path) -> Any:
    """A JSON file of a model's folder."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON, or is cut short: {error}") from error


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs {error.name}: install the `{extra}` extra, "
            f"by adding it to what you installed, as in `pip install '.[{extra}]'`"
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
