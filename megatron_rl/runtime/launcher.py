"""Starting ranks on this machine, and reading a process's rank from its launcher's variables."""

import logging
import os
import re
import signal
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron_rl.runtime.ending import LAUNCHER_VARIABLE
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.imports import without_collection
from megatron_rl.runtime.server_keys import server_keys


class RankInfo(NamedTuple):
    """A process's rank in the job and on its node. The defaults describe a single process."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def rank_info(environ: Mapping[str, str] = os.environ) -> RankInfo:
    """Return this process's rank, the job's size and the local rank, from the environment.

    torchrun and deepspeed set RANK and WORLD_SIZE, and plain srun sets Slurm's variables. With
    neither in `environ`, the process is rank 0 of 1.
    """
    if "RANK" in environ and "WORLD_SIZE" in environ:
        local_rank = int(environ.get("LOCAL_RANK", 0))
        return RankInfo(int(environ["RANK"]), int(environ["WORLD_SIZE"]), local_rank)
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, but it is one process.
    if "SLURM_STEP_NUM_TASKS" in environ:
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
        return RankInfo(*(int(environ[name]) for name in names))
    return RankInfo()


def rendezvous(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the MASTER_ADDR and MASTER_PORT at which the job's ranks find each other.

    Values in `environ` come first. Under srun, the address defaults to the step's first node, and
    the port is derived from the ids of the job and the step. The address never defaults to
    localhost, because the ranks of other nodes would hang there.

    Raises:
        UserError: One of the two is not set, and the job was not started by srun.
    """
    address = {name: environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in environ}
    if "SLURM_STEP_NODELIST" in environ:
        step_number = int(environ["SLURM_JOB_ID"]) * 16 + int(environ.get("SLURM_STEP_ID", 0))
        address.setdefault("MASTER_ADDR", _first_host(environ["SLURM_STEP_NODELIST"]))
        address.setdefault("MASTER_PORT", str(20000 + step_number % 10000))
    if len(address) < 2:
        raise UserError("several ranks need MASTER_ADDR and MASTER_PORT: start them with torchrun")
    return address


def _first_host(node_list: str) -> str:
    """Return the first host of a Slurm node list, such as `n01` for `n[01-02],m7`.

    `scontrol` could expand the list, but a container seldom has that program.
    """
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def check_nproc(nproc: object) -> None:
    """Raise a `UserError` unless a caller's `nproc` is a number of ranks that it may start."""
    if type(nproc) is not int or nproc < 1:
        raise UserError(f"nproc must be a whole number from 1 up, not {nproc!r}")
    if nproc > 1 and rank_info().world_size > 1:
        raise UserError("nproc starts ranks, and a launcher has already started these")


def run_local_ranks(processes: int, arguments: list[str]) -> int:
    """Run a `megatron-rl` command on several ranks of this machine, under torchrun.

    Args:
        processes: The number of ranks to start.
        arguments: The command line of each rank, without the program's name.

    Returns:
        The exit status for this process: 0 on success, that of the first rank to fail (1 if a
        signal killed it), or 128 plus the number of a signal that stopped the launcher.
    """
    with without_collection():
        from torch.distributed import run as torchrun
        from torch.distributed.elastic.multiprocessing import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # The ranks print their own errors. torchrun's long report of them would hide the cause.
    logging.disable(logging.ERROR)
    share_cores(processes)
    # After Ctrl-C, the ranks finish their step and save. torchrun would give them only 30 s.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")
    os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
    # This process runs no users' code, and each rank hides the keys again as it starts.
    os.environ.update(server_keys())
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    parsed = torchrun.parse_args([*options, "-m", "megatron_rl", *arguments])
    # Under nohup, SIGHUP is ignored. torchrun's handler for it would end the job after all.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        parsed.signals_to_handle = "SIGTERM,SIGINT,SIGQUIT"
    try:
        torchrun.run(parsed)
    except ChildFailedError as error:
        # torchrun itself ends the survivors with SIGTERM, so such a rank is not the cause.
        rank, failure = min(
            error.failures.items(),
            key=lambda item: (item[1].exitcode == -signal.SIGTERM, item[1].timestamp),
        )
        if failure.exitcode < 0:
            print(f"error: rank {rank} was killed by {failure.signal_name()}", file=sys.stderr)
        elif rank != 0 and (cause := _message(failure)).startswith("error: "):
            # Ranks other than 0 leave the printing of such an error to rank 0, which in this
            # case was not the first to fail.
            print(cause, file=sys.stderr)
        return max(failure.exitcode, 1)
    except SignalException as error:
        return 128 + error.sigval
    return 0


def _message(failure: Any) -> str:
    """Return the error message that torchrun recorded for a failed rank."""
    return failure.message["message"] if isinstance(failure.message, dict) else failure.message


def share_cores(ranks: int) -> None:
    """Limit each of this machine's ranks to an equal share of its cores, unless the user chose."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // ranks, 1)))


def usable_cores() -> int:
    """Return the number of cores that this process may run on, which Slurm often limits."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
