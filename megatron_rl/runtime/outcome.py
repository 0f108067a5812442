"""How one start of a job has ended, and how its ranks tell the launch script.

torchrun exits with status 1 whatever has happened to its ranks. So `runtime/restarts.py` names a
folder on each node, in which the ranks leave a report as they end. A killed rank leaves none.
"""

import contextlib
import enum
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_rl.runtime.errors import PeerError, RunError, UserError

# This environment variable names the folder for the reports.
REPORTS_VARIABLE = "MEGATRON_RL_REPORTS"
# The launch scripts set this environment variable when they restart a job.
RESTART_VARIABLE = "MEGATRON_RL_IS_RESTART"

_STOP_FILE_LINK = "stop_file"
_LONGEST_CAUSE = 4000

_reports_folder: Path | None = None


class Ending(enum.IntEnum):
    """The ways in which a start can end. If ranks or nodes differ, the highest one counts."""

    EXITED = enum.auto()
    """The ranks of one node have exited with status 0, which says nothing of the other nodes."""
    LOST = enum.auto()
    """A rank, a node or the servers were lost. Only this ending leads to a restart."""
    INTERRUPTED = enum.auto()
    """The run was asked to stop, and has ended before it could do so in order."""
    DONE = enum.auto()
    """The run has finished, or has stopped in order. Ranks that are lost later do not matter."""
    FAILED = enum.auto()
    """The run has raised a `RunError` that it would raise again."""
    MISTAKE = enum.auto()
    """The run has raised a `UserError`."""

    @property
    def exit_status(self) -> int:
        """The status with which the launch script exits. `launch/slurm.sbatch` relies on it."""
        return {
            Ending.LOST: os.EX_TEMPFAIL,
            Ending.INTERRUPTED: RunError.exit_status,
            Ending.FAILED: RunError.exit_status,
            Ending.MISTAKE: UserError.exit_status,
        }.get(self, 0)


class Outcome(NamedTuple):
    """The ending of a start, with its cause if that is known."""

    ending: Ending
    cause: str = ""


def decisive(outcomes: Iterable[Outcome]) -> Outcome:
    """Return the outcome that counts for the job: the first with the highest ending and a cause."""
    return max(outcomes, key=lambda outcome: (outcome.ending, bool(outcome.cause)))


@contextlib.contextmanager
def reporting_to_the_launch_script() -> Iterator[None]:
    """Make this rank write its reports, if a launch script has asked for them.

    The request is taken out of the environment, so that no child process answers it.
    """
    global _reports_folder
    folder = os.environ.pop(REPORTS_VARIABLE, None)
    _reports_folder = Path(folder) if folder else None
    try:
        yield
    except SystemExit as error:
        if error.code == UserError.exit_status:  # The parser of the command line exits like this.
            report_ending(Ending.MISTAKE, "the command line is wrong: see the message above")
        elif not error.code and os.environ.get("RANK") == "0":
            report_ending(Ending.DONE)
        raise


@contextlib.contextmanager
def reporting_run_errors() -> Iterator[None]:
    """Report a `RunError` that leaves the block, if a restart would meet it again."""
    try:
        yield
    except RunError as error:
        # A `PeerError` is reported by the rank on which it began.
        if not error.is_transient and not isinstance(error, PeerError):
            report_ending(Ending.FAILED, str(error))
        raise


def report_ending(ending: Ending, cause: str = "") -> None:
    """Tell the launch script how this rank ends. Without a launch script, this does nothing."""
    if _reports_folder is not None:
        # The ending is in the file's name, which even a full disk usually has room for.
        path = _reports_folder / f"{ending.name}.{os.getpid()}"
        with contextlib.suppress(OSError):
            path.write_bytes(cause[-_LONGEST_CAUSE:].encode(errors="replace"))


def report_stop_file(path: Path) -> None:
    """Tell the launch script which file asks the run to stop, so that it also stops restarts."""
    if _reports_folder is not None:
        with contextlib.suppress(OSError):
            (_reports_folder / _STOP_FILE_LINK).symlink_to(path.absolute())


def read_reports(folder: Path) -> list[Outcome]:
    """Return what the ranks of this node have reported, the earliest first."""
    paths = sorted(folder.glob("*.*"), key=lambda path: path.stat().st_mtime_ns)
    return [
        Outcome(Ending[path.stem], path.read_bytes().decode(errors="replace")) for path in paths
    ]


def has_stop_file(folder: Path) -> bool:
    """Return whether the stop file exists that was reported in this folder of reports."""
    return os.path.exists(folder / _STOP_FILE_LINK)
