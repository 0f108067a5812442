"""Run a function on real ranks, which are separate processes, under a deadline.

On CPUs the ranks are forked from a server that has already imported torch and Megatron. CUDA does
not survive a fork, so ranks on GPUs are started afresh.

A forked rank still spends a few tenths of a second on copying the pages that it touches. So the
ranks that ran a function marked with `reuses_ranks`, such as a plain training run, stay alive for
the next such call with the same world size. Every other function gets new processes, and may patch
or break whatever it likes in them.
"""

import atexit
import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist

import megatron_rl
from megatron_rl.config import ParallelConfig
from megatron_rl.parallel.world import joined_job, model_parallel
from tests.support.faults import train_with_fault
from tests.support.ports import free_port
from tests.support.runs import train_all, train_watched

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["tests.support.preload"])
# Code in these folders is trusted to carry nothing from one training run to the next.
_LIBRARY_FOLDERS = (sys.prefix, sys.base_prefix, *megatron_rl.__path__)

_reusing_functions = {megatron_rl.train, train_all, train_watched, train_with_fault}
_idle_ranks_by_world_size = {}


def run_ranks(count, function, *arguments, deadline=240, gpu=False):
    """Call `function(*arguments)` on several ranks, and fail the test as soon as one raises.

    Args:
        count: The world size. Each rank gets the environment variables that torchrun would set.
        function: A function that is defined at the top level of a module.
        *arguments: Its arguments, which are pickled.
        deadline: The seconds after which the ranks are killed and the test fails.
        gpu: Whether the ranks may use CUDA.

    Returns:
        What the function returned on each rank, in the order of the ranks.
    """
    if function in _reusing_functions and not gpu:
        outcomes = _call_on_reused_ranks(count, function, arguments, deadline)
    else:
        with contextlib.closing(_Ranks(count, _call_once, (function, arguments), gpu)) as ranks:
            outcomes = ranks.wait(deadline, stop_at_failure=True)
    for rank, outcome in enumerate(outcomes):
        if outcome and outcome.error:
            pytest.fail(f"rank {rank} failed:\n{outcome.traceback}", pytrace=False)
    assert all(outcomes), "a rank died"
    return [outcome.result for outcome in outcomes]


def rank_errors(count, function, *arguments, deadline=120):
    """Call `function(*arguments)` on new ranks, and return the exception that each one raised.

    No launcher ends the other ranks when one fails, so each must end by itself before the deadline.
    The entry of a rank that returned normally, or that was killed, is None.
    """
    with contextlib.closing(_Ranks(count, _call_once, (function, arguments))) as ranks:
        outcomes = ranks.wait(deadline, stop_at_failure=False)
    return [outcome and outcome.error for outcome in outcomes]


def reuses_ranks(function):
    """Mark a function that `run_ranks` may call on ranks that other tests have used and will use.

    The function must undo its own patches, and must not need a new process. Environment variables,
    warning filters and random generators are reset for it. The ranks are replaced if it fails, if
    it leaves a thread, a child process or a process group behind, or if it imports a user's module.
    """
    _reusing_functions.add(function)
    return function


@contextlib.contextmanager
def megatron_groups(**layout):
    """Join the job from inside a rank, and create Megatron's process groups for a layout.

    Args:
        **layout: Fields of `ParallelConfig`, such as `tensor=2`.

    Yields:
        The job's `Control`, which knows this rank's number.
    """
    with joined_job() as control, model_parallel(ParallelConfig(**layout), control):
        yield control


class _Outcome(NamedTuple):
    """How a call ended on one rank."""

    result: object = None
    error: BaseException | None = None
    traceback: str = ""
    is_reusable: bool = False


class _Ranks:
    """The processes of one job, each of which runs `main(connection, *arguments)`."""

    def __init__(self, count, main, arguments, gpu=False):
        context = multiprocessing.get_context("spawn") if gpu else _FORK_SERVER
        job_variables = {
            "WORLD_SIZE": str(count),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
        self.processes = []
        self.connections = []
        try:
            for rank in range(count):
                variables = job_variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                if gpu and count > torch.cuda.device_count():
                    variables |= _shared_gpu_variables(rank)
                connection, rank_end = context.Pipe()
                process = context.Process(
                    target=_start_rank, args=(variables, main, rank_end, *arguments)
                )
                with rank_end:
                    process.start()
                self.processes.append(process)
                self.connections.append(connection)
        except BaseException:
            self.close()
            raise

    def wait(self, deadline, stop_at_failure):
        """Return each rank's `_Outcome`, or None for a rank that has died or has not finished."""
        outcomes = [None] * len(self.processes)
        running = set(range(len(self.processes)))
        give_up_at = time.monotonic() + deadline
        while running:
            # A dead rank's children can hold its pipe open, so its exit is watched as well.
            rank_of = {self.connections[rank]: rank for rank in running}
            rank_of |= {self.processes[rank].sentinel: rank for rank in running}
            ready = multiprocessing.connection.wait(rank_of, give_up_at - time.monotonic())
            assert ready, f"the ranks still ran after {deadline} s"
            finished = {rank_of[handle] for handle in ready}
            running -= finished
            for rank in finished:
                outcomes[rank] = _receive_outcome(self.connections[rank])
            has_failed = any(not outcomes[rank] or outcomes[rank].error for rank in finished)
            if has_failed and stop_at_failure:
                break
        return outcomes

    def close(self):
        """Kill the ranks, and any children that have stayed in their process groups."""
        for process in self.processes:
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # stock Megatron's savers outlive a rank
        for process, connection in zip(self.processes, self.connections, strict=True):
            process.join()
            connection.close()


def _receive_outcome(connection):
    try:
        message = connection.recv_bytes() if connection.poll() else None
    except (EOFError, OSError):
        return None
    return message and pickle.loads(message)


def _call_on_reused_ranks(count, function, arguments, deadline):
    # The call is pickled by itself, since the rank needs `sys.path` in order to unpickle it.
    request = (os.getcwd(), sys.path, pickle.dumps((function, arguments)))
    ranks = _idle_ranks_by_world_size.pop(count, None) or _Ranks(count, _serve_calls, ())
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(ranks.close)
        for connection in ranks.connections:
            connection.send(request)
        outcomes = ranks.wait(deadline, stop_at_failure=True)
        if all(outcome and outcome.is_reusable for outcome in outcomes):
            _idle_ranks_by_world_size[count] = ranks
            cleanup.pop_all()
    return outcomes


@atexit.register
def _close_idle_ranks():
    """Kill the idle ranks, for which `multiprocessing` would otherwise wait at exit."""
    while _idle_ranks_by_world_size:
        _idle_ranks_by_world_size.popitem()[1].close()


def _shared_gpu_variables(rank):
    """Make NCCL believe that each rank has its own host, since it refuses two ranks on one GPU."""
    return {
        "LOCAL_RANK": "0",
        "NCCL_HOSTID": f"rank-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }


# The functions below run inside a rank.


def _start_rank(variables, main, *arguments):
    os.setpgid(0, 0)
    os.environ.update(variables)
    if int(variables["WORLD_SIZE"]) > 1:
        torch.set_num_threads(1)
        # Under this policy a thread that wakes up does not preempt a running one. With more ranks
        # than cores, gloo's threads would otherwise interrupt the main threads at every message.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    main(*arguments)


def _call(function, arguments):
    try:
        return _Outcome(result=function(*arguments))
    except BaseException as error:
        return _Outcome(error=error, traceback=traceback.format_exc(limit=-8))


def _call_once(connection, function, arguments):
    outcome = _call(function, arguments)
    # `Connection.send` would put tensors into shared memory, which is lost when this rank exits.
    connection.send_bytes(pickle.dumps(outcome))
    os._exit(bool(outcome.error))


def _serve_calls(connection):
    """Carry out calls until the test process closes the connection or dies."""
    variables = dict(os.environ)
    while True:
        try:
            folder, sys.path[:], call = connection.recv()
        except EOFError:
            os._exit(0)
        os.chdir(folder)
        function, arguments = pickle.loads(call)
        modules = set(sys.modules)
        threads = threading.active_count()
        # Or a resumed run could inherit the state that it ought to restore from its checkpoint.
        random.seed()
        np.random.seed()
        torch.default_generator.seed()
        with warnings.catch_warnings():
            outcome = _call(function, arguments)
        if not outcome.error:
            os.environ.clear()
            os.environ.update(variables)
            gc.collect()  # a closed process group keeps its threads while a model refers to it
            outcome = outcome._replace(is_reusable=_is_clean(modules, threads))
        sys.stdout.flush()
        connection.send_bytes(pickle.dumps(outcome))


def _is_clean(modules, threads):
    """Return whether a call left nothing behind, given the module names and threads before it."""
    new_files = [
        getattr(sys.modules[name], "__file__", None) for name in sys.modules.keys() - modules
    ]
    has_user_module = any(file and not file.startswith(_LIBRARY_FOLDERS) for file in new_files)
    has_new_thread = threading.active_count() > threads
    return not (has_user_module or has_new_thread or dist.is_initialized() or _has_children())


def _has_children():
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
