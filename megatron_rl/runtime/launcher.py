"""Starting local ranks, and learning from any launcher which rank this process is."""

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


class Placement(NamedTuple):
    """This process's rank in the job and on its node. The defaults are a process alone."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def placement(environ: Mapping[str, str] = os.environ) -> Placement:
    """torchrun and deepspeed set RANK. Plain srun sets only Slurm's own variables."""
    if "RANK" in environ and "WORLD_SIZE" in environ:
        local_rank = int(environ.get("LOCAL_RANK", 0))
        return Placement(int(environ["RANK"]), int(environ["WORLD_SIZE"]), local_rank)
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, but it is one process.
    if "SLURM_STEP_NUM_TASKS" in environ:
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
        return Placement(*(int(environ[name]) for name in names))
    return Placement()


def rendezvous(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """MASTER_ADDR and MASTER_PORT. Never falls back to localhost, where other nodes would hang."""
    found = {name: environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in environ}
    if "SLURM_STEP_NODELIST" in environ:
        job = int(environ["SLURM_JOB_ID"]) * 16 + int(environ.get("SLURM_STEP_ID", 0))
        found.setdefault("MASTER_ADDR", _first_host(environ["SLURM_STEP_NODELIST"]))
        found.setdefault("MASTER_PORT", str(20000 + job % 10000))
    if len(found) < 2:
        raise UserError("several ranks need MASTER_ADDR and MASTER_PORT: start them with torchrun")
    return found


def _first_host(node_list: str) -> str:
    """`n[01-02],m7` gives `n01`. Parsed here, since a container seldom has scontrol."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def run_local_ranks(processes: int, arguments: list[str]) -> int:
    """Run `megatron-rl ARGUMENTS` under torchrun, and return the first failure's exit status."""
    with without_collection():
        from torch.distributed import run as torchrun
        from torch.distributed.elastic.multiprocessing import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # The ranks print their own errors. torchrun's account of them would bury the cause.
    logging.disable(logging.ERROR)
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // processes, 1)))
    # After Ctrl-C, the ranks finish their step and save. torchrun would give them only 30 s.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")
    os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
    # This process runs no users' code, and each rank hides the keys again as it starts.
    os.environ.update(server_keys())
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    parsed = torchrun.parse_args([*options, "-m", "megatron_rl", *arguments])
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # torchrun would undo nohup
        parsed.signals_to_handle = "SIGTERM,SIGINT,SIGQUIT"
    try:
        torchrun.run(parsed)
    except ChildFailedError as error:
        # torchrun itself ends the survivors with SIGTERM, so those are no cause.
        rank, first = min(
            error.failures.items(),
            key=lambda item: (item[1].exitcode == -signal.SIGTERM, item[1].timestamp),
        )
        if first.exitcode < 0:
            print(f"error: rank {rank} was killed by {first.signal_name()}", file=sys.stderr)
        elif rank != 0 and (cause := _message(first)).startswith("error: "):
            print(cause, file=sys.stderr)  # held back as an echo, and yet nothing came before it
        return max(first.exitcode, 1)
    except SignalException as error:
        return 128 + error.sigval
    return 0


def _message(failure: Any) -> str:
    return failure.message["message"] if isinstance(failure.message, dict) else failure.message
