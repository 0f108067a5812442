"""Messages between rank 0 and the others: batches, results and errors.

They travel over gloo groups of their own with a long time-out, so that a slow rollout cannot
trip NCCL's. A rank that dies closes its sockets, which ends the wait at once.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from megatron_rl.runtime.errors import PeerError, RunError, UserError

LONGEST_WAIT = timedelta(days=7)

P = ParamSpec("P")
Held = TypeVar("Held")
Item = TypeVar("Item")
Result = TypeVar("Result")


class Control:
    """Every method but `send` and `receive` is a collective: all ranks call it, in order."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
        self.weights_group = dist.new_group(timeout=LONGEST_WAIT)
        """On the devices' own backend. Its senders may wait for rank 0's disk."""
        self.shared_failure: Exception | None = None
        """The last error that every rank was told of."""

    def find_replicas(self, data_parallel_rank: int) -> None:
        """Group the ranks that hold one copy of the model, and so need the same data."""
        everyone = self.all_gather(data_parallel_rank)
        self.replica = data_parallel_rank
        self.replicas = [
            [rank for rank, replica in enumerate(everyone) if replica == index]
            for index in range(max(everyone) + 1)
        ]
        self._replica_group, _ = dist.new_subgroups_by_enumeration(
            self.replicas, timeout=LONGEST_WAIT, backend="gloo"
        )

    def all_gather(self, item: Item) -> list[Item]:
        """Every rank's item on every rank, in the order of the ranks."""
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item, group=self.group)
        return items

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item on rank 0, and nothing elsewhere."""
        items: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(item, items, dst=0, group=self.group)
        return items or []

    def send(self, item: Any, rank: int) -> None:
        """Between two ranks alone. The other calls `receive`."""
        for tensor in serialize(item):
            dist.send(tensor, rank, self.group)

    def receive(self, rank: int) -> Any:
        _, data = _receive(lambda tensor: dist.recv(tensor, rank, self.group))
        return _load(data)

    def on_all_ranks(self, work: Callable[[], Result]) -> Result:
        """Run local work everywhere. If it fails anywhere, every rank raises."""
        result, error = _attempt(work)
        self.share(error)
        return result

    def share(self, error: Exception | None) -> None:
        """If any rank has an error, every rank raises."""
        reports = self.all_gather(None if error is None else describe_failure(error, self.rank))
        self._raise(error, next(filter(None, reports), None))

    def on_rank_zero(self, work: Callable[[], Result]) -> Result:
        """Run work on rank 0. Every rank gets its result, or raises its error."""
        result, error = _attempt(work) if self.rank == 0 else (None, None)
        outcome: list[Any] = [result, None if error is None else describe_failure(error, 0)]
        dist.broadcast_object_list(outcome, src=0, group=self.group)
        self._raise(error, outcome[1])
        return outcome[0]

    def scatter(self, make_parts: Callable[[], Sequence[Item]]) -> Item:
        """Rank 0 makes one part for each replica. Every rank gets its replica's."""
        parts: list[Item] = []
        self.on_rank_zero(lambda: parts.extend(make_parts()))
        leader = self.replicas[self.replica][0]
        sending = []
        message: list[torch.Tensor]
        if self.rank == 0:
            # All at once, so that no replica waits for those before it.
            for part, ranks in zip(parts[1:], self.replicas[1:], strict=True):
                sending += [dist.isend(each, ranks[0], self.group) for each in serialize(part)]
            message = serialize(parts[0]) if len(self.replicas[0]) > 1 else []
        elif self.rank == leader:
            message = _receive(lambda tensor: dist.recv(tensor, 0, group=self.group))
        else:
            message = _receive(lambda tensor: dist.broadcast(tensor, leader, self._replica_group))
        if self.rank == leader:
            # Its [1] size and [size] bytes, passed on so that rank 0 sends each part only once.
            for tensor in message:
                dist.broadcast(tensor, leader, self._replica_group)
        for request in filter(None, sending):
            request.wait()
        return _load(message[-1]) if self.rank else parts[0]

    def _raise(self, own: Exception | None, report: tuple[str, int] | None) -> None:
        if report is not None:
            self.shared_failure = own or PeerError(*report)
            raise self.shared_failure


class OnRankZero(Generic[Held]):
    """An object that lives on rank 0 alone, and that every rank calls in step."""

    def __init__(self, control: Control, build: Callable[[], Held]) -> None:
        self._control = control
        self._held: list[Held] = []
        control.on_rank_zero(lambda: self._held.append(build()))

    def call(
        self, method: Callable[Concatenate[Held, P], Result], /, *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        return self._control.on_rank_zero(lambda: method(self._held[0], *args, **kwargs))

    def scatter(
        self,
        method: Callable[Concatenate[Held, P], Sequence[Item]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Item:
        return self._control.scatter(lambda: method(self._held[0], *args, **kwargs))

    def derive(self, method: Callable[[Held], Result]) -> "OnRankZero[Result]":
        """Like `call`, but the result stays on rank 0."""
        return OnRankZero(self._control, lambda: method(self._held[0]))

    def consume(
        self, method: Callable[[Held, Iterator[Item]], None], stream: Iterator[Item]
    ) -> None:
        """Feed it a stream that all ranks produce together."""
        broken: list[Exception] = []

        def watched() -> Iterator[Item]:
            try:
                yield from stream
            except Exception as error:
                broken.append(error)
                raise

        def work() -> None:
            items = watched()
            try:
                for held in self._held:
                    method(held, items)
            finally:
                deque(items, maxlen=0)  # the others are still sending, even after an error

        _, error = _attempt(work)
        if broken:  # the others wait within the stream, where no collective could tell them
            raise broken[0]
        self._control.share(error)


def serialize(item: Any) -> list[torch.Tensor]:
    """A size and that many bytes. Flat arrays pickle at the speed of a copy."""
    pickle.dump(item, stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    data = stream.getbuffer()  # writable, as torch wants, without a second copy
    return [torch.tensor([len(data)]), torch.frombuffer(data, dtype=torch.uint8)]


def _load(data: torch.Tensor) -> Any:
    return pickle.loads(data.numpy().data)


def _receive(fill: Callable[[torch.Tensor], Any]) -> list[torch.Tensor]:
    fill(size := torch.zeros(1, dtype=torch.int64))
    fill(data := torch.empty(int(size), dtype=torch.uint8))
    return [size, data]


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def describe_failure(error: Exception, rank: int) -> tuple[str, int]:
    """A message for the other ranks, and an exit status."""
    if isinstance(error, UserError | RunError):
        return f"rank {rank} failed: {error}", error.exit_status
    return f"rank {rank} failed: {type(error).__name__}: {error}", 1
