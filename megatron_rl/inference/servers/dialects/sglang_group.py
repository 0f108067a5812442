"""The trainer's end of the torch process group in which it broadcasts weights to SGLang."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from megatron_rl.inference.servers.dialects.common import Rendezvous, WeightGroup


def connect(rendezvous: Rendezvous) -> WeightGroup:
    """Create the process group of the trainer and SGLang's workers, and wait until all have joined.

    torch has no public way to create a group with processes of another launch. So this makes the
    same private calls as SGLang does, which gives both ends the same keys in the store.
    """
    name: Any = rendezvous.name
    size = rendezvous.world_size
    timeout = timedelta(seconds=rendezvous.timeout)
    store = dist.TCPStore(rendezvous.master_address, rendezvous.master_port, size, True, timeout)
    backend = dist.Backend(_trainer_backend())
    group: Any
    with _default_group_unbound():
        group, _ = distributed_c10d._new_process_group_helper(
            size, 0, [], backend, dist.PrefixStore(name, store), name, timeout=timeout
        )
    distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    # Destroying an NCCL group would wait for a broadcast that a failed server never receives.
    is_nccl = torch.cuda.is_available()
    close = distributed_c10d._abort_process_group if is_nccl else dist.destroy_process_group
    return WeightGroup(
        lambda tensor, sender: dist.broadcast(tensor, sender, group), lambda: close(group)
    )


@contextlib.contextmanager
def _default_group_unbound() -> Iterator[None]:
    """Hide the device of the default process group during the block.

    If the default group is bound to a device, torch makes a new group by splitting that group's
    communicator. That cannot work here, because the servers are not in it.
    """
    world: Any = dist.group.WORLD
    device = world.bound_device_id
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = device


def _trainer_backend() -> str:
    """Return this torch's name for the backend that SGLang's workers call "nccl".

    From torch 2.15 on, "nccl" means a rewritten backend, which meets its peers under other keys
    of the store. SGLang switches back to the original one, whose lasting name is "nccl-legacy".
    """
    if not torch.cuda.is_available():
        return "gloo"
    return "nccl-legacy" if dist.is_backend_available("nccl-legacy") else "nccl"
