"""The errors that end a run with a message rather than a traceback."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType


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
