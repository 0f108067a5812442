"""Real ranks, with a deadline.

On CPUs they are forked from a server that has already imported torch and Megatron, so a launch
takes a fraction of a second. CUDA does not survive a fork, so on GPUs they start afresh.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from megatron_rl.config import ParallelConfig
from megatron_rl.parallel.world import joined_job, model_parallel
from tests.support.ports import free_port

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


class Ending(NamedTuple):
    result: object
    error: BaseException | None
    trace: str


def run_ranks(count, function, *arguments, deadline=240, gpu=False):
    """Each rank's result. Fails as soon as one rank raises."""
    endings = _launch(count, function, arguments, deadline, stop_at_error=True, gpu=gpu)
    for rank, ending in enumerate(endings):
        if ending and ending.error:
            pytest.fail(f"rank {rank} failed:\n{ending.trace}", pytrace=False)
    assert all(endings), "a rank died"
    return [ending.result for ending in endings]


def rank_errors(count, function, *arguments, deadline=120):
    """What each rank raised, with no launcher to end the others. None if it was killed."""
    return [
        ending and ending.error for ending in _launch(count, function, arguments, deadline, False)
    ]


def _launch(count, function, arguments, deadline, stop_at_error, gpu=False):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(count)]
        environment = {
            "WORLD_SIZE": str(count),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
        context = multiprocessing.get_context("spawn") if gpu else _context
        processes = []
        for rank in range(count):
            own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            if gpu and count > torch.cuda.device_count():
                own |= _on_a_shared_card(rank)
            processes.append(
                context.Process(target=_rank, args=(own, function, arguments, files[rank]))
            )
        give_up = time.monotonic() + deadline
        try:
            for process in processes:
                process.start()
            while any(process.is_alive() for process in processes):
                if stop_at_error and any(process.exitcode for process in processes):
                    break
                assert time.monotonic() < give_up, f"the ranks still ran after {deadline} s"
                time.sleep(0.02)
        finally:
            for process in processes:
                process.kill()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # stock Megatron's savers outlive it
                process.join()
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def _on_a_shared_card(rank):
    """NCCL refuses two ranks on one card, unless it takes them to be on different hosts."""
    return {
        "LOCAL_RANK": "0",
        "NCCL_HOSTID": f"rank-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }


def _rank(environment, function, arguments, file):
    os.setpgid(0, 0)
    os.environ.update(environment)
    if int(environment["WORLD_SIZE"]) > 1:
        torch.set_num_threads(1)
    try:
        ending = Ending(function(*arguments), None, "")
    except BaseException as error:
        ending = Ending(None, error, traceback.format_exc(limit=-8))
    file.with_suffix(".partial").write_bytes(pickle.dumps(ending))
    file.with_suffix(".partial").rename(file)
    os._exit(bool(ending.error))


@contextlib.contextmanager
def megatron_groups(**layout):
    """For use inside a rank."""
    with joined_job() as control, model_parallel(ParallelConfig(**layout), control):
        yield control
