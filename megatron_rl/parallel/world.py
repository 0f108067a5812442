"""Connect this process to the other ranks of the job, and create Megatron's process groups."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch.distributed.distributed_c10d import _get_default_store, _world

from megatron_rl.config import ParallelConfig
from megatron_rl.parallel.control import Control, connecting_on_demand
from megatron_rl.parallel.cpu import adapt_megatron_to_cpu
from megatron_rl.parallel.cpu_tuning import tuned_for_cpu
from megatron_rl.parallel.gpu_tuning import replace_slow_fallbacks
from megatron_rl.parallel.interfaces import choose_gloo_interface
from megatron_rl.runtime import launcher
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.open_files import allow_connections_from

# How long the ranks wait for each other to start. It equals torch's default timeout for NCCL.
JOIN_TIMEOUT = timedelta(minutes=10)

_join_counter = itertools.count()


def local_device() -> torch.device:
    """Return the GPU that `joined_job` chose for this rank, or the CPU if there is no GPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def nccl_may_have_started() -> bool:
    """Return whether this process has, or has had, a process group.

    NCCL reads its environment variables only once, so changing them afterwards may have no effect.
    """
    return dist.is_initialized() or _job_store.cache_info().currsize > 0


@contextlib.contextmanager
def joined_job() -> Iterator[Control]:
    """Connect to the other ranks for the duration of a block, and patch Megatron for this device.

    If the caller has already initialized `torch.distributed`, its default group is used and stays
    open. The process groups that are created inside the block are destroyed at its end, unless the
    block raises an error that the other ranks do not know about.

    Yields:
        The `Control` through which the ranks exchange Python objects and errors.

    Raises:
        UserError: The node has more ranks than GPUs, or the launcher has named no master address.
    """
    adapt_megatron_to_cpu()
    replace_slow_fallbacks()
    owns_world = connect_ranks()
    callers_groups = set(_world.pg_map)
    control = Control()
    all_ranks_leave = True
    try:
        with tuned_for_cpu():
            yield control
    except BaseException as error:
        all_ranks_leave = control.size == 1 or error is control.shared_failure
        raise
    finally:
        # Destroying a group waits for its other ranks. If this rank alone has failed, they may be
        # blocked in a collective, and that wait would never end.
        if all_ranks_leave:
            new_groups = [group for group in _world.pg_map if group not in callers_groups]
            for group in [None] if owns_world else new_groups:  # None destroys every group.
                dist.destroy_process_group(group)


def connect_ranks() -> bool:
    """Create torch's default process group unless it exists, and return whether it was created."""
    is_new = not dist.is_initialized()
    allow_connections_from(launcher.rank_info().world_size if is_new else dist.get_world_size())
    if is_new:
        _init_process_group(launcher.rank_info())
    elif dist.get_backend() == "nccl" and "MASTER_ADDR" in os.environ:
        # The caller has connected the GPUs, but our control groups also need gloo.
        store = _with_unused_prefix(_get_default_store())
        master = os.environ["MASTER_ADDR"]
        choose_gloo_interface(store, dist.get_rank(), dist.get_world_size(), master)
    return is_new


def _init_process_group(placement: launcher.RankInfo) -> None:
    """Choose this rank's GPU if there is one, and create torch's default process group."""
    backend = "gloo"
    if torch.cuda.is_available():
        backend = "nccl"
        visible = torch.cuda.device_count()
        # torchrun sets this, and shows every GPU to every rank.
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if ranks_here > visible or 1 < visible <= placement.local_rank:
            raise UserError(
                f"this node has more ranks than GPUs, of which it shows {visible}. Start one rank "
                "for each GPU, and check CUDA_VISIBLE_DEVICES"
            )
        # Slurm can bind each task to one GPU, which is then number 0.
        torch.cuda.set_device(placement.local_rank % visible)
    rank, size, _ = placement
    store = _with_unused_prefix(_job_store(rank, size))
    if size > 1:
        choose_gloo_interface(store, rank, size, os.environ["MASTER_ADDR"])
    with connecting_on_demand(size):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def _with_unused_prefix(store: dist.Store) -> dist.Store:
    """Return a view of the store in which no earlier run of this process has left any keys."""
    return dist.PrefixStore(f"megatron_rl/{next(_join_counter)}", store)


@functools.cache
def _job_store(rank: int, size: int) -> dist.Store:
    """Return the key-value store through which the ranks find each other.

    It stays open for the life of the process. If a script trains twice, a fast rank could otherwise
    connect to the first run's store just before rank 0 closes it.
    """
    if size == 1:
        return dist.HashStore()
    os.environ.update(launcher.rendezvous())
    return next(dist.rendezvous("env://", rank, size, timeout=JOIN_TIMEOUT))[0]


@contextlib.contextmanager
def model_parallel(layout: ParallelConfig, control: Control) -> Iterator[None]:
    """Create Megatron's process groups for the duration of a block. Every rank must enter it.

    Args:
        layout: The size of each kind of parallelism. The caller must have checked that they fit
            the model and the number of ranks.
        control: The job's `Control`, which is told which ranks form each data-parallel replica.
    """
    with connecting_on_demand(control.size):
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tensor,
            pipeline_model_parallel_size=layout.pipeline,
            virtual_pipeline_model_parallel_size=virtual_stages(layout),
            context_parallel_size=layout.context,
            expert_model_parallel_size=layout.expert,
            create_gloo_process_groups=False,
        )
    try:
        # Nothing in the model is random, but Megatron's layers expect the generators to exist.
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        control.find_replicas(parallel_state.get_data_parallel_rank())
        yield
    finally:
        parallel_state.destroy_model_parallel()


def virtual_stages(layout: ParallelConfig) -> int | None:
    """Return the layout's virtual pipeline size as Megatron expects it, which is None for 1."""
    return layout.virtual_pipeline if layout.virtual_pipeline > 1 else None
