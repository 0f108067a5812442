"""Messages between rank 0 and the others: batches, results and errors.

They travel over gloo groups of their own with a very long timeout, so that a slow rollout cannot
trip NCCL's timeout. A rank that dies closes its sockets, which ends the wait at once, and the
watchdog ends a job that stands still.

Messages go to rank 0 directly, and come from it along a tree. So every call takes at most log N
rounds for N ranks, and in a large job only rank 0 is connected to all the others.
"""

import contextlib
import io
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_rl.runtime.errors import PeerError, RunError, UserError

LONGEST_WAIT = timedelta(days=7)
# In a job with more ranks than this, two ranks of a gloo group only connect when they first talk.
LARGEST_FULL_MESH = 32

_LAZY_GLOO_VARIABLE = "TORCH_GLOO_LAZY_INIT"
# This tag keeps the messages of `gather` apart from those of `send`.
_GATHER_TAG = 1

Item = TypeVar("Item")
Result = TypeVar("Result")


class Control:
    """Sends Python objects and errors between the ranks of a job.

    Creating it is a collective, and so is every method except `send` and `receive`: all ranks must
    call them in the same order.
    """

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        with connecting_on_demand(self.size):
            self.group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
            self.weights_group = dist.new_group(timeout=LONGEST_WAIT)
            """This group uses the devices' backend, for weights that may wait for a disk."""
        self.shared_failure: Exception | None = None
        """This is the last error that was raised on every rank, which leaves the ranks in step."""
        # This makes every connection that the group needs, so that a rank's death breaks one.
        self.all_reduce(None, len)

    def find_replicas(self, data_parallel_rank: int) -> None:
        """Group the ranks into replicas, which each hold one copy of the model.

        The ranks of a replica need the same data. Afterwards `replica` is this rank's replica, and
        `replicas` lists the ranks of each.
        """
        everyone = self.all_gather(data_parallel_rank)
        self.replica = data_parallel_rank
        self.replicas: list[list[int]] = [[] for _ in range(max(everyone) + 1)]
        for rank, replica in enumerate(everyone):
            self.replicas[replica].append(rank)
        with connecting_on_demand(self.size):
            self._replica_group, _ = dist.new_subgroups_by_enumeration(
                self.replicas, timeout=LONGEST_WAIT, backend="gloo"
            )
        # This makes the connections over which `scatter` passes a replica's part on.
        dist.broadcast(torch.zeros(1), self.replicas[self.replica][0], self._replica_group)

    def all_gather(self, item: Item) -> list[Item]:
        """Return every rank's item on every rank, in the order of the ranks."""
        return self.all_reduce(item, list)

    def all_reduce(self, item: Item, combine: Callable[[list[Item]], Result]) -> Result:
        """Have rank 0 call `combine` on the list of all ranks' items, and return that on all.

        Unlike `all_gather`, this sends each rank only the result. `combine` must not fail.
        """
        items = self.gather(item)
        result: Any = combine(items) if self.rank == 0 else None
        return self.broadcast(result)

    def gather(self, item: Item) -> list[Item]:
        """Return every rank's item on rank 0, and an empty list on the other ranks."""
        # torch's `gather_object` first passes the sizes round a ring of all ranks, which takes N
        # rounds, and then pads every item to the largest.
        size, data = serialize(item)
        if self.rank != 0:
            dist.gather(size, None, 0, self.group)
            dist.send(data, 0, self.group, _GATHER_TAG)
            return []
        sizes = [torch.empty_like(size) for _ in range(self.size)]
        dist.gather(size, sizes, 0, self.group)
        others = [torch.empty(int(length), dtype=torch.uint8) for length in sizes[1:]]
        receiving = [
            dist.irecv(buffer, rank, self.group, _GATHER_TAG)
            for rank, buffer in enumerate(others, 1)
        ]
        for request in filter(None, receiving):
            request.wait()
        return [_load(buffer) for buffer in (data, *others)]

    def broadcast(self, item: Item) -> Item:
        """Return rank 0's item on every rank. The other ranks' arguments are ignored."""
        if self.rank != 0:
            _, data = _receive(lambda tensor: dist.broadcast(tensor, 0, self.group))
            return _load(data)
        if self.size > 1:
            for tensor in serialize(item):
                dist.broadcast(tensor, 0, self.group)
        return item

    def send(self, item: Any, rank: int) -> None:
        """Send an item to one other rank, which must call `receive`."""
        for tensor in serialize(item):
            dist.send(tensor, rank, self.group)

    def receive(self, rank: int) -> Any:
        """Return the next item that one other rank sends with `send`."""
        _, data = _receive(lambda tensor: dist.recv(tensor, rank, self.group))
        return _load(data)

    def on_all_ranks(self, work: Callable[[], Result]) -> Result:
        """Run work that makes no collective call, and return this rank's own result.

        If the work fails on any rank, every rank raises, so none is left waiting for another.
        """
        result, error = _attempt(work)
        self.share(error)
        return result

    def share(self, error: Exception | None) -> None:
        """Raise on every rank if any rank passes an error. The others raise a `PeerError`."""
        report = None if error is None else describe_failure(error, self.rank)
        first = self.all_reduce(report, lambda reports: next(filter(None, reports), None))
        self._raise(error, first)

    def on_rank_zero(self, work: Callable[[], Result]) -> Result:
        """Run work on rank 0. Every rank gets its result, or raises its error."""
        result, error = _attempt(work if self.rank == 0 else lambda: None)
        report = None if error is None else describe_failure(error, 0)
        result, report = self.broadcast((result, report))
        self._raise(error, report)
        return result

    def scatter(self, make_parts: Callable[[], Sequence[Item]]) -> Item:
        """Have rank 0 make one part for each replica, and return this rank's replica's part."""
        parts: list[Item] = []
        self.on_rank_zero(lambda: parts.extend(make_parts()))
        leader = self.replicas[self.replica][0]
        sending = []
        message: list[torch.Tensor]
        if self.rank == 0:
            # The parts go out at the same time, so that no replica waits for those before it.
            for part, ranks in zip(parts[1:], self.replicas[1:], strict=True):
                sending += [dist.isend(piece, ranks[0], self.group) for piece in serialize(part)]
            message = serialize(parts[0]) if len(self.replicas[0]) > 1 else []
        elif self.rank == leader:
            message = _receive(lambda tensor: dist.recv(tensor, 0, group=self.group))
        else:
            message = _receive(lambda tensor: dist.broadcast(tensor, leader, self._replica_group))
        if self.rank == leader:
            # The first rank of a replica passes its part on, so rank 0 sends each part only once.
            for tensor in message:
                dist.broadcast(tensor, leader, self._replica_group)
        for request in filter(None, sending):
            request.wait()
        return _load(message[-1]) if self.rank else parts[0]

    def _raise(self, local_error: Exception | None, report: tuple[str, int] | None) -> None:
        if report is not None:
            self.shared_failure = local_error or PeerError(*report)
            raise self.shared_failure


@contextlib.contextmanager
def connecting_on_demand(world_size: int) -> Iterator[None]:
    """Make the gloo groups that a large job creates in the block connect ranks only when they talk.

    By default gloo connects every pair of ranks in every group, which is 130,816 connections for
    one group of 512. A small job keeps that, because a rank that waits for a dead one notices its
    death at once only if the two were connected. Otherwise the launcher or the watchdog must act.
    """
    if world_size <= LARGEST_FULL_MESH or _LAZY_GLOO_VARIABLE in os.environ:
        yield
        return
    os.environ[_LAZY_GLOO_VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY_GLOO_VARIABLE]


def serialize(item: Any) -> list[torch.Tensor]:
    """Pickle an item into two tensors to send: its size, of shape [1], and its bytes."""
    stream = io.BytesIO()
    pickle.dump(item, stream, pickle.HIGHEST_PROTOCOL)
    data = stream.getbuffer()  # This is writable, as torch wants, without a second copy.
    return [torch.tensor([len(data)]), torch.frombuffer(data, dtype=torch.uint8)]


def _load(data: torch.Tensor) -> Any:
    return pickle.loads(data.numpy().data)


def _receive(fill: Callable[[torch.Tensor], Any]) -> list[torch.Tensor]:
    size = torch.zeros(1, dtype=torch.int64)
    fill(size)
    data = torch.empty(int(size), dtype=torch.uint8)
    fill(data)
    return [size, data]


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def describe_failure(error: Exception, rank: int) -> tuple[str, int]:
    """Return the message and the exit status with which the other ranks report a rank's error."""
    if isinstance(error, PeerError):  # It already names the rank that failed first.
        return str(error), error.exit_status
    if isinstance(error, UserError | RunError):
        return f"rank {rank} failed: {error}", error.exit_status
    return f"rank {rank} failed: {type(error).__name__}: {error}", 1
