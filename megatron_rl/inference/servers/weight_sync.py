"""Rank 0's side of a weight sync: it sends the servers tensors, by disk or by a broadcast.

`updates.py` tells the servers when to pause, load and resume.
"""

import concurrent.futures
import functools
import itertools
import re
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

import torch
from torch import Tensor

from megatron_rl.checkpoint import atomic
from megatron_rl.checkpoint.hf import write_model
from megatron_rl.checkpoint.peft import write_adapter
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.config import Config
from megatron_rl.inference.servers.dialects import DIALECTS, Rendezvous, TensorSpec, WeightGroup
from megatron_rl.inference.servers.http import ServerError
from megatron_rl.inference.servers.updates import Receiver, Updates
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.model.weights import NamedTensors
from megatron_rl.runtime.activity import wait_for_result, waiting
from megatron_rl.runtime.background import Handle

Result = TypeVar("Result")
Bucket = list[tuple[str, Tensor]]

BUCKET_BYTES = 2**29


class WeightSync(Protocol):
    """A way to get new weights from rank 0 to the servers."""

    def send(self, version: int, weights: Iterator[tuple[str, Tensor]]) -> None:
        """Send weights, so that all later requests use them and are labelled with `version`."""

    def finish(self) -> None:
        """Wait until the servers have taken what was sent."""


def weight_sync(
    config: Config,
    source: ModelSource,
    model: Architecture,
    lora: Lora | None,
    updates: Handle[Updates],
    nccl_library: str | None = None,
) -> WeightSync:
    """Create the kind of sync that `server.weight_sync` names.

    With `lora`, only that adapter is sent. `nccl_library` is the path of the NCCL library that
    the servers have loaded, if it is known.
    """

    def write_all_weights(folder: Path, weights: NamedTensors) -> None:
        write_model(folder, source.as_published(weights, model), side_files, BUCKET_BYTES)

    if config.server.weight_sync == "collective":
        as_published = functools.partial(source.as_published, model=model)
        return ByBroadcast(config, as_published, updates, nccl_library)
    folder = config.output_dir.resolve() / "server_weights"
    if lora is None:
        side_files = SideFiles.of(source.hf_assets, config)
        return ThroughDisk(
            folder, write_all_weights, functools.partial(updates.submit, Updates.load_from_disk)
        )
    write = functools.partial(write_adapter, lora=lora, model=model)
    return ThroughDisk(folder, write, functools.partial(updates.submit, Updates.load_adapter))


class ThroughDisk:
    """Writes the weights to a shared folder, from which the servers load while training goes on.

    Args:
        folder: Where the servers read the weights.
        write: Writes tensors into a new folder.
        load: Starts the servers' loading, given the version and the folder.
    """

    def __init__(
        self,
        folder: Path,
        write: Callable[[Path, NamedTensors], None],
        load: Callable[[int, str], Future[None]],
    ) -> None:
        self._folder = folder
        self._write = write
        self._load = load
        self._loading: Future[None] | None = None

    def send(self, version: int, weights: NamedTensors) -> None:
        """Write the weights, and start the servers' loading without waiting for it."""
        with atomic.new_folder(self._folder) as partial:
            self._write(partial, weights)
            self.finish()  # The servers must have read the old files before they are replaced.
        self._loading = self._load(version, str(self._folder))

    def finish(self) -> None:
        """Wait until the servers have loaded the last weights that were written."""
        if self._loading is not None:
            wait_for_result(self._loading)


class ByBroadcast:
    """Broadcasts the weights from rank 0 to the servers' workers, in buckets of tensors.

    They form a process group for that, and a new one whenever a server is lost or comes back.
    """

    def __init__(
        self,
        config: Config,
        as_published: Callable[[NamedTensors], NamedTensors],
        updates: Handle[Updates],
        nccl_library: str | None,
    ) -> None:
        self._nccl_library = nccl_library
        self._as_published = as_published
        self._dialect = DIALECTS[config.rollout.source]
        self._updates = updates
        self._timeout = config.server.timeout
        self._group: tuple[Rendezvous, WeightGroup] | None = None
        self._receivers: list[Receiver] = []

    def send(self, version: int, weights: Iterator[tuple[str, Tensor]]) -> None:
        """Pause the servers, broadcast the weights, and let the servers resume."""
        updates = self._updates
        receivers = wait_for_result(updates.submit(Updates.begin_broadcast, version))
        if not receivers:
            return
        try:
            if self._group is None or receivers != self._receivers:
                self._leave_group()
                self._group = self._form_group(receivers)
            wait_for_result(updates.submit(Updates.open_broadcast))
            for bucket in _buckets(self._as_published(weights)):
                self._send_bucket(bucket, *self._group)
        except ServerError as error:
            cause = error
            if "NCCL" in str(error) and re.search("invalid (usage|argument)", str(error)):
                cause = ServerError(f"{error}\n{self._dialect.nccl_remedy}")
            wait_for_result(updates.submit(Updates.abandon_broadcast, cause))
            self._leave_group()  # This releases the servers that still wait in the group.
        else:
            wait_for_result(updates.submit(Updates.end_broadcast))

    def finish(self) -> None:
        """Do nothing, since a broadcast is complete when `send` returns."""

    def _form_group(self, receivers: Sequence[Receiver]) -> tuple[Rendezvous, WeightGroup]:
        *firsts, size = itertools.accumulate((one.workers for one in receivers), initial=1)
        ranks = {receiver.url: first for receiver, first in zip(receivers, firsts, strict=True)}
        name = f"megatron_rl_{uuid.uuid4().hex}"
        address, port = _address_seen_by(receivers[0].url)
        rendezvous = Rendezvous(address, port, size, name, self._timeout, self._nccl_library)
        self._receivers = [receiver._replace(is_new=False) for receiver in receivers]
        pending = self._dialect.open_group(rendezvous)
        joining = self._updates.submit(Updates.join_group, pending.invitation, ranks)
        return rendezvous, self._meanwhile(joining, pending.connect)

    def _leave_group(self) -> None:
        if self._group is not None:
            _, group = self._group
            self._group = None
            # Closing may wait for a server that has died, so it gets a thread.
            threading.Thread(target=group.close, daemon=True).start()

    def _send_bucket(self, bucket: Bucket, rendezvous: Rendezvous, group: WeightGroup) -> None:
        listing = [
            TensorSpec(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
            for name, tensor in bucket
        ]
        receiving = self._updates.submit(Updates.receive, rendezvous, listing)
        self._meanwhile(receiving, lambda: [group.broadcast(tensor) for _, tensor in bucket])

    def _meanwhile(self, servers: Future[None], collective: Callable[[], Result]) -> Result:
        """Run our side of a collective while the servers are asked for theirs.

        If a server refuses, the collective never ends. So it runs on a thread that can be left.
        """
        outcome: Future[Result] = Future()
        gpu = torch.cuda.current_device() if torch.cuda.is_available() else -1

        def run() -> None:
            try:
                with torch.cuda.device(gpu):
                    outcome.set_result(collective())
            except RuntimeError as error:
                outcome.set_exception(ServerError(f"the broadcast to the servers failed: {error}"))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        both: list[Future[Any]] = [servers, outcome]
        with waiting():
            concurrent.futures.wait(both, 2 * self._timeout, concurrent.futures.FIRST_EXCEPTION)
        if servers.done():
            servers.result()
        if not outcome.done():
            raise ServerError(f"the broadcast to the servers took over {2 * self._timeout:g} s")
        return outcome.result()


def _buckets(weights: Iterator[tuple[str, Tensor]]) -> Iterator[Bucket]:
    bucket: Bucket = []
    size = 0
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, tensor in weights:
        bucket.append((name, tensor.to(device).contiguous()))
        size += tensor.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket = []
            size = 0
    if bucket:
        yield bucket


def _address_seen_by(url: str) -> tuple[str, int]:
    """Return this machine's address on the route to a server, and a free port there."""
    (family, *_, place), *_ = socket.getaddrinfo(urlsplit(url).hostname, 1, type=socket.SOCK_DGRAM)
    with socket.socket(family, socket.SOCK_DGRAM) as route, socket.socket(family) as listener:
        route.connect(place)  # For UDP this only looks the route up, and sends nothing.
        listener.bind((route.getsockname()[0], 0))
        return listener.getsockname()[:2]
