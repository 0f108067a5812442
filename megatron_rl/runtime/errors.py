"""The package's exception classes, and helpers that raise them with a clear message."""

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
# Code in these folders is ours, the standard library's or an installed package's, not the user's.
_LIBRARY_FOLDERS = (
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


class UserError(ValueError):
    """A mistake in the config, the data or the parallel layout, which the user can correct.

    The command line prints its message without a traceback, and exits with status 2.
    """

    exit_status = 2

    def __str__(self) -> str:
        return escape_control_codes(super().__str__())


class RunError(RuntimeError):
    """A failure that stops a run, such as a full disk, a lost server or a diverged gradient.

    The command line exits with status 1.
    """

    exit_status = 1
    is_transient = False
    """Whether a new start may get past this error, so that the launch scripts restart the job."""

    def __str__(self) -> str:
        return escape_control_codes(super().__str__())


class PeerError(RunError):
    """The error that a rank raises because another rank of the job has failed.

    Args:
        message: The message of the rank that failed.
        exit_status: That rank's exit status, with which this one should exit too.
    """

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class CallFailed(RunError):
    """A failed call into a user's code or a worker process. Its message ends with the cause."""

    kind = "CallFailed"
    """This word names the cause in metrics, such as `exit_status/KeyError`."""

    @classmethod
    def from_exception(cls, error: BaseException) -> "CallFailed":
        """Wrap an exception in a `CallFailed` whose message is the exception's traceback.

        The traceback is kept as text, because the exception itself may not survive pickling on its
        way to another process. `kind` is set to the name of the exception's class.
        """
        lines = traceback.format_exception(type(error), error, _traceback_from_user_code(error))
        failure = cls("".join(lines).rstrip())
        failure.kind = type(error).__name__
        return failure


def _traceback_from_user_code(error: BaseException) -> TracebackType | None:
    """Return an error's traceback from the first frame in the user's code on.

    If no frame is the user's, the whole traceback is returned. A syntax error in a user's file
    needs no frames, since its message names the file and the line.
    """
    trace = error.__traceback__
    while trace and not is_user_file(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    if trace:
        return trace
    if isinstance(error, SyntaxError) and error.filename and is_user_file(error.filename):
        return None
    return error.__traceback__


def is_user_file(file: str) -> bool:
    """Return whether a source file is neither ours nor that of an installed library."""
    is_library = any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
    return not is_library and not file.startswith(("<frozen ", "<string>"))


class CallTimedOut(CallFailed):
    """A call into a user's code or a worker that passed its time limit, and may still run."""

    kind = "Timeout"


class ProcessLost(CallFailed):
    """A call whose process died or was killed. Another call in that process may be the cause."""

    kind = "ProcessLost"
    is_transient = True


OnProblem = Callable[[UserError], None] | None
"""A reader passes each bad row's error to this callback and reads on. With None, it raises."""


def report(error: UserError, on_problem: OnProblem) -> None:
    """Pass the error of a bad row of data to `on_problem`, or raise it if that is None."""
    if on_problem is None:
        raise error
    on_problem(error)


@contextlib.contextmanager
def reported(on_problem: OnProblem) -> Iterator[None]:
    """Catch a `UserError` in the block and pass it to `on_problem`, or raise it if that is None."""
    try:
        yield
    except UserError as error:
        report(error, on_problem)


def warn_once(problem: str, origin: str) -> None:
    """Warn of a problem the first time that it occurs in a run, and ignore its repetitions.

    Args:
        problem: The text of the warning. Calls with the same text count as one problem.
        origin: Where the problem occurred, such as a file and a line, which the warning names.
    """
    if problem not in _warned:
        _warned.add(problem)
        log.warning(f"{problem} (first: {origin})")


def forget_warnings() -> None:
    """Reset `warn_once`, so that a second run in the same process gives its warnings again."""
    _warned.clear()


def read_settings(path: Path) -> Any:
    """Return the parsed contents of a JSON file, such as a model's `config.json`.

    Raises:
        UserError: The file cannot be read, or is not valid JSON.
    """
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON, or is cut short: {error}") from error


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import and return an optional dependency.

    Args:
        module: The name of the module to import.
        extra: The extra of this package that installs the module.
        purpose: The feature that needs the module, as the subject of the error message.

    Raises:
        UserError: The module is not installed. The message says how to install it.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs {error.name}: install the `{extra}` extra, "
            f"by adding it to what you installed, as in `pip install '.[{extra}]'`"
        ) from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block, such as a full disk, into a `RunError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}. What was saved before is untouched"
        ) from error
