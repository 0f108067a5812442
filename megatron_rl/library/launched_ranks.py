"""The ranks of a `Trainer` in a script that torchrun or Slurm has started on several ranks.

Only rank 0 goes on with the script. The other ranks stop at the first `Trainer`, serve each trainer
that rank 0 opens, and exit when rank 0 does. So the user's loop needs to know nothing of ranks: it
computes rewards, draws random numbers and writes files once.
"""

import atexit
import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from megatron_rl.config import Config
from megatron_rl.runtime.activity import waiting
from megatron_rl.runtime.ending import is_lost_peer
from megatron_rl.runtime.errors import PeerError, UserError
from megatron_rl.runtime.messages import hide_megatron_warnings

if TYPE_CHECKING:
    from megatron_rl.parallel.control import Control


class _Followers:
    """Rank 0's connection to the other ranks, which lasts from the first trainer until its exit."""

    control: "Control | None" = None
    trainer: "LaunchedRanks | None" = None
    are_lost = False
    owns_world = False
    """Whether we created torch's default process group. If the script did, it destroys it too."""


def refuse_on_rank_zero_alone() -> None:
    """Raise a `UserError` if the other ranks no longer run the script, and so would never join."""
    if _Followers.control is not None:
        raise UserError(
            "since the first Trainer, only rank 0 runs this script, and `train` needs every rank. "
            "Call it before any Trainer, or in another job"
        )


@contextlib.contextmanager
def _in_torchs_default_modes() -> Iterator[None]:
    """Suspend the script's `no_grad`, `inference_mode` or `autocast` for a block."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device, enabled=False):
        yield


class LaunchedRanks:
    """Holds the `Session` in rank 0's own process. On the other ranks, creating it never returns.

    Raises:
        SystemExit: On the other ranks, with status 0, when rank 0's script has ended.
    """

    def __init__(self, config: Config) -> None:
        if _Followers.trainer is not None:
            raise UserError("under a launcher only one Trainer can be open: close the first")
        if _Followers.are_lost:
            raise UserError("an earlier Trainer has lost its ranks, so the job must be restarted")
        hide_megatron_warnings()
        from megatron_rl.orchestrator.own_loop.session import leading
        from megatron_rl.parallel.job import restoring_generators

        self._restoring_generators = restoring_generators
        self._thread = threading.current_thread()
        self._job = contextlib.ExitStack()
        self._idle = contextlib.ExitStack()
        control = _Followers.control or _connect(config)
        if control.rank != 0:
            _serve_trainers(control)
        control.broadcast(config)
        with restoring_generators(), _in_torchs_default_modes():
            self._session = self._job.enter_context(leading(config))
        _Followers.trainer = self
        # The loop's own work is not the watchdog's business, however long it stands still.
        self._idle.enter_context(waiting())

    @property
    def is_open(self) -> bool:
        """Whether the ranks have been neither closed nor ended by a failure."""
        return _Followers.trainer is self

    def call(self, method: str, *arguments: Any) -> Any:
        """Return the result of a method of the `Session`.

        An interrupt ends the job, and so does an error after which the ranks are out of step.
        """
        if threading.current_thread() is not self._thread:
            raise UserError("under a launcher, call a Trainer from the thread that created it")
        self._idle.close()
        try:
            with _in_torchs_default_modes():
                return getattr(self._session, method)(*arguments)
        except BaseException as error:
            if not (isinstance(error, Exception) and self._session.is_usable()):
                _Followers.are_lost = True
                _Followers.trainer = None
                self._job.__exit__(type(error), error, error.__traceback__)
            raise
        finally:
            if self.is_open:
                self._idle.enter_context(waiting())

    def close(self) -> None:
        """Free the model on every rank. The other ranks then wait for the next trainer."""
        if not self.is_open:
            return
        _Followers.trainer = None
        self._idle.close()
        # The job puts the random generators back to where it began, but the loop has used them.
        with self._restoring_generators():
            self._job.close()


def _connect(config: Config) -> "Control":
    """Connect the ranks for the rest of the script. Every rank calls this once."""
    from megatron_rl.inference.servers.sampler import match_nccl_to_servers
    from megatron_rl.parallel.control import Control
    from megatron_rl.parallel.world import connect_ranks

    match_nccl_to_servers(config)
    _Followers.owns_world = connect_ranks()
    _Followers.control = Control()
    if _Followers.control.rank == 0:
        atexit.register(dismiss_other_ranks)
    return _Followers.control


def dismiss_other_ranks() -> None:
    """Close any open trainer, and let the other ranks exit. Rank 0 calls this as it exits."""
    import torch.distributed as dist

    if _Followers.trainer is not None:
        _Followers.trainer.close()
    if _Followers.control is not None and not _Followers.are_lost and dist.is_initialized():
        _Followers.control.broadcast(None)
        _disconnect()
    _Followers.control = None


def _disconnect() -> None:
    import torch.distributed as dist

    if _Followers.owns_world:
        dist.destroy_process_group()


def _serve_trainers(control: "Control") -> NoReturn:
    from megatron_rl.orchestrator.own_loop.session import follow

    try:
        while config := control.broadcast(None):
            # Rank 0 raises these errors too, and its script may catch them and try again.
            with contextlib.suppress(UserError, PeerError), _in_torchs_default_modes():
                follow(config)
    except RuntimeError as error:
        if not is_lost_peer(error):
            raise
        # Rank 0 has gone without a word. Its own exit status says whether the job has failed.
    else:
        _disconnect()
    raise SystemExit(0)
