"""The sending ranks' side of a weight sync by broadcast. `broadcast.py` drives it from rank 0."""

import concurrent.futures
import functools
import math
import socket
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import torch
from torch import Tensor

from megatron_rl.engine.publishing.parts import Part, cut_evenly, total_bytes
from megatron_rl.engine.publishing.publisher import Format, Publisher
from megatron_rl.inference.servers.dialects import DIALECTS, Rendezvous, TensorSpec, WeightGroup
from megatron_rl.inference.servers.http import ServerError
from megatron_rl.parallel.commands import Commandable, command
from megatron_rl.parallel.world import local_device
from megatron_rl.runtime.activity import waiting
from megatron_rl.runtime.errors import UserError

BUCKET_BYTES = 2**29
# Each sender costs an SGLang worker one more NCCL communicator, and its buffers.
MOST_SENDERS = 4


class SenderSettings(NamedTuple):
    """What the sending ranks must know about a run's servers."""

    kind: str
    format: Format
    timeout: float
    nccl_library: str | None

    def create_senders(self, publisher: Publisher) -> "Senders":
        """Create this rank's `Senders`. All ranks must do so together."""
        return Senders(self, publisher)


class Senders(Commandable):
    """The few ranks that assemble buckets of weights, and broadcast them to the servers.

    A collective with the servers never ends if one of them refuses it. So each runs on a thread
    that can be abandoned, and the commands that start one return at once. Every method is called on
    rank 0, and raises `ServerError` if a sender's collective has failed.
    """

    def __init__(self, settings: SenderSettings, publisher: Publisher) -> None:
        super().__init__(publisher.commands)
        self._settings = settings
        self._dialect = DIALECTS[settings.kind]
        self._publisher = publisher
        parts = publisher.parts(settings.format)
        changing = [part for part in parts if not part.is_frozen]
        self.has_frozen_weights = len(changing) < len(parts)
        self._buckets = {True: _cut_into_buckets(parts), False: _cut_into_buckets(changing)}
        size = self.control.size
        count = min(MOST_SENDERS, size, len(self._buckets[True]))
        self.ranks = [number * size // count for number in range(count)]
        """The senders are spread over the job, so that they use different nodes' network cards."""
        self._connect: Callable[[], WeightGroup] | None = None
        self._members: Sequence[int] = ()
        self._group: Future[WeightGroup] | None = None
        self._running: Future[Any] | None = None
        self._tensors: list[Tensor] = []

    def round_count(self, with_frozen: bool) -> int:
        """Return the number of rounds of a sync, in each of which every sender sends a bucket."""
        return math.ceil(len(self._buckets[with_frozen]) / len(self.ranks))

    def open_group(self, host: int, size: int, url: str) -> tuple[str, dict[str, Any]]:
        """Have one rank prepare a group of `size` processes, in which it will be the first.

        Args:
            host: That rank.
            size: The number of senders and of servers' workers in the group.
            url: The address of one of the servers, which must be able to reach the host.

        Returns:
            The group's name, and the fields that tell the others how to join it.
        """
        name = f"megatron_rl_{uuid.uuid4().hex}"
        invitation = self._open_group(host, name, size, url)
        if isinstance(invitation, str):
            raise ServerError(f"the broadcast to the servers cannot start: {invitation}")
        return name, invitation

    @command
    def start_connecting(self, members: Sequence[int], invitation: dict[str, Any]) -> None:
        """Have the listed ranks join the group that the first of them has opened."""
        rank = self.control.rank
        if rank not in members:
            return
        connect = self._connect or functools.partial(
            self._dialect.join_as_sender,
            invitation,
            members.index(rank),
            self._settings.nccl_library,
        )
        self._members = members
        self._running = _start_on_a_thread(connect)
        self._group = self._running

    def assemble(self, number: int, with_frozen: bool) -> dict[int, list[TensorSpec]]:
        """Have each sender assemble its bucket of a round, and return their tensors by sender.

        Raises:
            UserError: The frozen tensors could not be read from the starting model's files.
        """
        buckets = {}
        for rank, outcome in self._assemble(number, with_frozen).items():
            if isinstance(outcome, str):
                raise UserError(outcome)
            if outcome:
                buckets[rank] = outcome
        return buckets

    @command
    def start_broadcasting(self, sender: int, bucket: Sequence[TensorSpec]) -> None:
        """Have one sender broadcast the bucket that it has assembled.

        Call this only when the servers are about to be asked for that bucket. On a GPU, a broadcast
        that nobody receives blocks the sender's later work.
        """
        if self._group is None or self._running is None or sender not in self._members:
            return
        group = self._group.result()
        previous = self._running
        source = self._members.index(sender)
        tensors: Iterable[Tensor]
        if sender == self.control.rank:
            tensors = self._tensors
            self._tensors = []
        else:  # Every member of a group takes part in its broadcasts, also in another sender's.
            tensors = map(_empty, bucket)

        def broadcast() -> None:
            previous.result()
            for tensor in tensors:
                group.broadcast(tensor, source)

        self._running = _start_on_a_thread(broadcast)

    def check(self) -> None:
        """Raise if a sender's running collective has failed, and do not wait for it."""
        _raise_any(self._failures(must_finish=False))

    def finish(self) -> None:
        """Wait for the senders' running collectives, once the servers have finished their side."""
        _raise_any(self._failures(must_finish=True))

    @command
    def leave_groups(self) -> None:
        """Have the senders abandon any running collective, and close their groups."""
        if self._group is not None:
            self._group.add_done_callback(_close_on_a_thread)
        self._connect = None
        self._group = None
        self._running = None
        self._tensors = []

    @command
    def _open_group(self, host: int, name: str, size: int, url: str) -> Any:
        """Return the invitation to the host's new group, or else the reason why there is none."""
        settings = self._settings
        outcome: dict[str, Any] | str | None = None
        if self.control.rank == host:
            try:
                address, port = _address_seen_by(url)
                outcome, self._connect = self._dialect.open_group(
                    Rendezvous(address, port, size, name, settings.timeout, settings.nccl_library)
                )
            except (OSError, RuntimeError) as error:
                outcome = str(error)
        return self._report(outcome).get(host)

    @command
    def _assemble(self, number: int, with_frozen: bool) -> dict[int, list[TensorSpec] | str]:
        """Return each sender's list of tensors, or else the reason why it has none."""
        control = self.control
        publisher = self._publisher
        first = number * len(self.ranks)
        buckets = self._buckets[with_frozen][first : first + len(self.ranks)]
        bucket_of = dict(zip(self.ranks, buckets, strict=False))
        blocks = publisher.read([bucket_of.get(rank, ()) for rank in range(control.size)])
        listing = []
        failure = None
        try:
            parts = bucket_of.get(control.rank, ())
            for name, tensor in publisher.tensors(parts, blocks, self._settings.format):
                dtype = str(tensor.dtype).removeprefix("torch.")
                listing.append(TensorSpec(name, dtype, list(tensor.shape)))
                self._tensors.append(tensor.to(local_device()).contiguous())
        except UserError as error:
            failure = str(error)
        deque(blocks, maxlen=0)  # The other senders may still need pieces from this rank.
        return self._report(failure or listing)

    @command
    def _failures(self, must_finish: bool) -> dict[int, str | None]:
        """Return what has gone wrong with each sender's running collective."""
        timeout = self._settings.timeout
        running = self._running
        failure = None
        with waiting():
            if running is not None:
                concurrent.futures.wait([running], timeout if must_finish else 0)
                if running.done() and running.exception():
                    failure = f"failed on rank {self.control.rank}: {running.exception()}"
                elif must_finish and not running.done():
                    failure = f"took over {timeout:g} s on rank {self.control.rank}"
            return self._report(failure)

    def _report(self, item: Any) -> dict[int, Any]:
        """Return each sender's item on rank 0. A gather would involve every rank of the job."""
        control = self.control
        if control.rank == 0:
            return {rank: control.receive(rank) if rank else item for rank in self.ranks}
        if control.rank in self.ranks:
            control.send(item, 0)
        return {}


def _raise_any(failures: dict[int, str | None]) -> None:
    for failure in filter(None, failures.values()):
        raise ServerError(f"the broadcast to the servers {failure}")


def _cut_into_buckets(parts: Sequence[Part]) -> list[list[Part]]:
    return cut_evenly(parts, math.ceil(total_bytes(parts) / BUCKET_BYTES))


def _empty(spec: TensorSpec) -> Tensor:
    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=local_device())


def _start_on_a_thread(work: Callable[[], Any]) -> Future[Any]:
    """Start work on this rank's GPU, on a thread that does not keep the process alive."""
    outcome: Future[Any] = Future()
    gpu = torch.cuda.current_device() if torch.cuda.is_available() else -1

    def run() -> None:
        try:
            with torch.cuda.device(gpu):
                outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _close_on_a_thread(connected: Future[WeightGroup]) -> None:
    """Close a group if it was ever formed. That may wait for a server that has died."""
    if connected.exception() is None:
        _start_on_a_thread(connected.result().close)


def _address_seen_by(url: str) -> tuple[str, int]:
    """Return this machine's address on the route to a server, and a free port there."""
    (family, *_, place), *_ = socket.getaddrinfo(urlsplit(url).hostname, 1, type=socket.SOCK_DGRAM)
    with socket.socket(family, socket.SOCK_DGRAM) as route, socket.socket(family) as listener:
        route.connect(place)  # For UDP this only looks the route up, and sends nothing.
        listener.bind((route.getsockname()[0], 0))
        return listener.getsockname()[:2]
