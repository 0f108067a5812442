"""Reuse process groups between `RolloutLoader`s, so that a new loader for every step leaks none.

A loader cannot simply destroy its process groups when it is freed: closing a group can wait for the
other ranks, and each rank frees the loader at a different time. Instead, a freed loader's groups go
back to a pool. Two loaders that exist at once never share groups, so threads may read them
concurrently.
"""

import copy
import sys
import weakref

import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from megatron_rl.parallel.control import Control


class _ControlPool:
    """The `Control`s that loaders have used in one distributed job, numbered alike on all ranks."""

    def __init__(self) -> None:
        self.coordinator = Control()
        """The ranks choose the next `Control` to lend over this one, which is never lent."""
        self._controls: list[Control] = []
        self._layouts: list[list[int]] = []
        """Entry i lists every rank's data-parallel rank at the time that control i was created."""
        self._idle: set[int] = set()

    def lend(self, data_parallel_rank: int) -> Control:
        """Return an idle `Control` for the current layout, or a new one. All ranks call this."""
        # Another rank may still hold a loader that this rank has freed, so the ranks must agree.
        reports = self.coordinator.all_gather((data_parallel_rank, self._idle.copy()))
        layout = [replica for replica, _ in reports]
        idle_everywhere = set.intersection(*(idle for _, idle in reports))
        reusable = [
            number
            for number in idle_everywhere
            if self._layouts[number] == layout and _is_open(self._controls[number])
        ]
        number = min(reusable) if reusable else self._add_control(layout)
        self._idle.discard(number)
        # The copy shares the process groups. Only the borrower refers to it, so it is freed with
        # the borrower, even if it holds an error whose traceback leads back to that borrower.
        borrowed = copy.copy(self._controls[number])
        weakref.finalize(borrowed, self._idle.add, number)
        return borrowed

    def _add_control(self, layout: list[int]) -> int:
        control = Control()
        control.find_replicas(layout[dist.get_rank()])
        self._controls.append(control)
        self._layouts.append(layout)
        return len(self._controls) - 1


# The key is the job's default process group, so a pool is freed when its job ends.
_pools: weakref.WeakKeyDictionary[dist.ProcessGroup, _ControlPool] = weakref.WeakKeyDictionary()


def borrow_control() -> Control:
    """Return a `Control` whose process groups are reused once the caller has dropped it.

    Every rank must call this function. The result's replicas are Megatron's data-parallel replicas
    if Megatron's model parallelism is initialized. Otherwise every rank is a replica.
    """
    job = dist.group.WORLD
    assert job is not None
    if job not in _pools or not _is_open(_pools[job].coordinator):
        _pools[job] = _ControlPool()
    return _pools[job].lend(_data_parallel_rank())


def _is_open(control: Control) -> bool:
    return control.group in _world.pg_map


def _data_parallel_rank() -> int:
    # Megatron is looked up and not imported, because the loader must also work without it.
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron and megatron.model_parallel_is_initialized():
        return megatron.get_data_parallel_rank()
    return dist.get_rank()
