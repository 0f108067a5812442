"""vLLM and SGLang servers as one engine."""

import asyncio
import itertools
import logging
import resource
import socket
import threading
import uuid
import zlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np
import torch
from torch import Tensor

from megatron_rl.checkpoint import atomic
from megatron_rl.checkpoint.hf import write_model
from megatron_rl.config import Config
from megatron_rl.inference.engine import Completion, Request, Sampling
from megatron_rl.inference.servers.dialects import DIALECTS, Broadcast, Bucket, Rendezvous
from megatron_rl.inference.servers.http import Server, ServerError, on_servers
from megatron_rl.runtime.errors import UserError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

BUCKET_BYTES = 2**29


class LostWeights(ServerError):
    """A server sampled from weights that this run did not give it."""


class ServerEngine:
    def __init__(self, config: Config, hf_assets: Path) -> None:
        self.urls, self.dialect = config.rollout.urls, DIALECTS[config.rollout.source]
        self._config, self._hf_assets = config.server, hf_assets
        self._folder = config.output_dir.resolve() / "server_weights"
        # One for the whole run: with overlap, another process samples from what this one sends.
        self._label = f"megatron-rl-{zlib.crc32(bytes(self._folder)):08x}"
        self._group: tuple[Rendezvous, Broadcast] | None = None
        self._has_synced = False
        self._on_each(self.dialect.check)
        longest_response = config.rollout.max_new_tokens
        self.context: int | None = min(
            self._on_each(lambda server: self.dialect.context_length(server, longest_response))
        )
        _allow_sockets(len(self.urls) * config.server.concurrency)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        # With one seed for all, a group's responses would be equal.
        seeds = np.random.default_rng(sampling.seed).integers(2**31, size=len(requests)).tolist()

        def ask_all(servers: list[Server]) -> list[Awaitable[Completion]]:
            return [
                self._complete(servers[group % len(servers)], ids.tolist(), sampling, seed)
                for (ids, group), seed in zip(requests, seeds, strict=True)
            ]

        try:
            return on_servers(self.urls, self._config, ask_all)
        except LostWeights as error:
            if self._config.weight_sync != "disk":  # a broadcast takes all ranks, which are busy
                raise
            log.warning(f"{error}. Loading the weights and sampling again")
        self.use_weights()
        return on_servers(self.urls, self._config, ask_all)

    def receive_weights(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        if not self._has_synced:
            self._on_each(self.dialect.close_abandoned_update)
            self._has_synced = True
        if self._config.weight_sync == "disk":
            with atomic.new_folder(self._folder) as partial:
                write_model(partial, weights, self._hf_assets)
            return
        # A server that has restarted has left the group.
        if self._group is None or set(self._on_each(self.dialect.label)) != {self._label}:
            self._group = self._form_group()
        self._on_each(self.dialect.begin_update)
        for bucket in _buckets(weights):
            self._send(bucket, *self._group)

    def use_weights(self) -> None:
        folder, label = str(self._folder), self._label
        if self._config.weight_sync == "disk":
            self._on_each(lambda server: self.dialect.load_from_disk(server, folder, label))
        else:
            self._on_each(lambda server: self.dialect.end_update(server, label))

    async def _complete(
        self, server: Server, ids: list[int], sampling: Sampling, seed: int
    ) -> Completion:
        completion, labels = await self.dialect.complete(server, ids, sampling, seed)
        if labels - {self._label}:
            raise LostWeights(
                f"{server.url} no longer has this run's weights: it has restarted, "
                "or another run is using it"
            )
        return completion

    def _form_group(self) -> tuple[Rendezvous, Broadcast]:
        *offsets, size = itertools.accumulate(self._on_each(self.dialect.workers), initial=1)
        offset_of = dict(zip(self.urls, offsets, strict=True))
        name = f"megatron_rl_{uuid.uuid4().hex}"
        rendezvous = Rendezvous(*_address_seen_by(self.urls[0]), size, name, self._config.timeout)
        broadcast = self._meanwhile(
            lambda: self.dialect.open_group(rendezvous),
            lambda server: self.dialect.join_group(server, rendezvous, offset_of[server.url]),
        )
        return rendezvous, broadcast

    def _send(self, bucket: Bucket, rendezvous: Rendezvous, broadcast: Broadcast) -> None:
        self._meanwhile(
            lambda: [broadcast(tensor) for _, tensor in bucket],
            lambda server: self.dialect.receive(server, rendezvous, bucket, self._label),
        )

    def _meanwhile(
        self, collective: Callable[[], Result], ask: Callable[[Server], Awaitable[Any]]
    ) -> Result:
        """A collective with a server that refused never ends, so it gets a thread we can leave."""
        outcome: Future[Result] = Future()
        gpu = torch.cuda.current_device() if torch.cuda.is_available() else -1

        def run() -> None:
            try:
                with torch.cuda.device(gpu):
                    outcome.set_result(collective())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()

        async def own_failure() -> None:
            while not outcome.done():
                await asyncio.sleep(0.01)
            outcome.result()

        on_servers(
            self.urls,
            self._config,
            lambda servers: [
                *map(ask, servers),
                asyncio.wait_for(own_failure(), 2 * self._config.timeout),
            ],
        )
        return outcome.result()

    def _on_each(self, ask: Callable[[Server], Awaitable[Result]]) -> list[Result]:
        return on_servers(self.urls, self._config, lambda servers: list(map(ask, servers)))


def _allow_sockets(count: int) -> None:
    """The usual limit of 1,024 open files is below a few servers' requests."""
    (soft, hard), needed = resource.getrlimit(resource.RLIMIT_NOFILE), count + 1024
    if 0 <= hard < needed:
        raise UserError(
            f"{count} requests at once exceed `ulimit -Hn`, {hard}: lower server.concurrency"
        )
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def _buckets(weights: Iterator[tuple[str, Tensor]]) -> Iterator[Bucket]:
    bucket: Bucket = []
    for name, tensor in weights:
        bucket.append((name, tensor.contiguous()))
        if sum(each.nbytes for _, each in bucket) >= BUCKET_BYTES:
            yield bucket
            bucket = []
    if bucket:
        yield bucket


def _address_seen_by(url: str) -> tuple[str, int]:
    """This machine's address on the route to a server, and a free port there."""
    family, _, _, _, place = socket.getaddrinfo(urlsplit(url).hostname, 1, type=socket.SOCK_DGRAM)[
        0
    ]
    with socket.socket(family, socket.SOCK_DGRAM) as route, socket.socket(family) as listener:
        route.connect(place)  # only looks the route up
        listener.bind((route.getsockname()[0], 0))
        return listener.getsockname()[:2]
