"""The sampler that uses vLLM or SGLang servers, which it starts itself unless it is given URLs."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Self, TypeVar

from megatron_rl.config import Config
from megatron_rl.engine.setup import Setup
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.inference.sampler import Sampler, WeightSource
from megatron_rl.inference.servers.dialects.sglang import CUMEM_VARIABLE
from megatron_rl.inference.servers.http import ServerError
from megatron_rl.inference.servers.managed import ManagedServers
from megatron_rl.inference.servers.placement import place_servers
from megatron_rl.inference.servers.pool import ServerPool
from megatron_rl.inference.servers.updates import Updates
from megatron_rl.inference.servers.weight_sync import weight_sync
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.parallel.world import nccl_may_have_started
from megatron_rl.runtime.activity import waiting
from megatron_rl.runtime.background import Background
from megatron_rl.runtime.errors import UserError, read_settings

Result = TypeVar("Result")


class ServerSampler(Sampler):
    """Generates on vLLM or SGLang servers. Use it as a context manager, which starts and ends them.

    Requests go through a `ServerPool` in the background. Weights go to the servers straight from
    rank 0, through the disk or by a broadcast.

    Args:
        setup: The run's set-up.
        background: Where the pool will live.
    """

    def __init__(self, setup: Setup, background: Background) -> None:
        super().__init__(background)
        self._setup = setup
        self._config = setup.config
        self._started: ManagedServers | None = None
        self._shares_gpus = False
        self._updates_sent: int | None = None
        self._version: int | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            by_disk = self._config.server.weight_sync == "disk"
            lora = self._setup.lora
            server_lora = lora.for_servers(self._setup.model) if lora and by_disk else None
            if self._config.starts_servers:
                self._start_servers(server_lora, stack)
            with self._showing_logs():
                self._connect(server_lora)
            self.sleep()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stack:
            if failure is None:
                self._sync.finish()  # Otherwise the servers would be left paused.

    def update_weights(self, source: WeightSource, version: int) -> None:
        """Send the source's weights to the servers, unless they already have them."""
        self._source = source
        if self._updates_sent != source.policy_updates:
            self._send_weights(version)
        elif self._version != version:
            self._updates.call(Updates.relabel, version)
        self._version = version

    def wait_for(self, future: Future[Result]) -> Result:
        """Return the future's result. Meanwhile, send weights to servers that need them to go on.

        That happens when the only servers left have come back from a failure without weights.
        """
        while True:
            self._background.wait(future, self._weights_wanted)
            with self._showing_logs():
                if future.done():
                    return future.result()
                self._weights_wanted.result()
            assert self._version is not None
            self._send_weights(self._version)

    def sleep(self) -> None:
        """Have servers that share the trainer's GPUs free them. One that does not is ended."""
        if not self._shares_gpus:
            return
        assert self._started is not None
        with self._showing_logs(), waiting():
            for url in self._updates.submit(Updates.sleep).result():
                self._started.end(url)
        self._updates_sent = None

    def generate_on_each(self, requests: Sequence[Request]) -> dict[str, list[Completion]]:
        """Send the same requests to every server, and return the completions by its URL."""
        with self._showing_logs():
            self._sync.finish()
            return self._pool.call(ServerPool.generate_on_each, requests)

    def _start_servers(self, lora: Lora | None, stack: contextlib.ExitStack) -> None:
        setup = self._setup
        dtype = setup.kernels.dtype
        check_servers_can_start(setup)
        teacher = setup.teacher.model if setup.teacher else None
        placement = place_servers(
            self._config, setup.model, setup.world_size, dtype, teacher, setup.lora
        )
        published = read_settings(setup.source.folder / "config.json")
        untie = bool(published.get("tie_word_embeddings")) and not setup.model.tied
        _announce(len(placement.devices), self._config)
        with waiting():
            self._started = stack.enter_context(
                ManagedServers(self._config, setup.source.folder, dtype, placement, untie, lora)
            )
        # Open requests must end before the servers do, or they would report the servers as lost.
        stack.callback(self._background.close)
        self._shares_gpus = placement.sleeps

    def _connect(self, lora: Lora | None) -> None:
        config = self._config
        setup = self._setup
        urls = self._started.urls if self._started else config.rollout.urls
        secrets = self._started.secrets if self._started else None
        self._pool = self._background.create(ServerPool.connect, config, urls, secrets)
        self._updates = self._background.create(ServerPool.updates, self._pool)
        self.generator = self._pool

        folder = setup.source.folder
        paths = {config.model.path.rstrip("/"), str(folder.absolute()), str(folder.resolve())}
        if lora and not self._updates.call(Updates.take_adapter, lora, paths):
            lora = None
        self._sends_adapter = lora is not None
        if setup.lora:
            self.summary = f"the servers get {'the adapter alone' if lora else 'merged weights'}"
        broadcasts = config.server.weight_sync == "collective"
        library = self._started.nccl_library() if self._started and broadcasts else None
        self._sync = weight_sync(config, setup.source, setup.model, lora, self._updates, library)
        self._weights_wanted = self._updates.submit(Updates.until_wanted)

    def _send_weights(self, version: int) -> None:
        source = self._source
        if self._shares_gpus:
            source.free_cached_memory()
        stream = source.adapter_weights() if self._sends_adapter else source.weights()
        with self._showing_logs():
            with stream as tensors:
                self._sync.send(version, tensors)
            if not self._config.rollout.max_staleness:
                # Nothing could overlap with the loading, and this way it counts as sync time.
                self._sync.finish()
        self._updates_sent = source.policy_updates
        if self._weights_wanted.done():
            self._weights_wanted = self._updates.submit(Updates.until_wanted)

    @contextlib.contextmanager
    def _showing_logs(self) -> Iterator[None]:
        """Put the end of the logs of servers that we started in front of any `ServerError`."""
        try:
            yield
        except ServerError as error:
            if self._started is None:
                raise
            raise ServerError(f"{self._started.logs()}\n{error}") from error


def check_servers_can_start(setup: Setup) -> None:
    """Refuse a `model.path` from which the run could not start its own servers.

    Servers cannot read a Megatron checkpoint. One that started from quantised weights could not
    take the trainer's unquantised ones.
    """
    is_megatron = setup.source.is_megatron
    if setup.config.starts_servers and (is_megatron or setup.model.is_quantised):
        kind = "a Megatron checkpoint" if is_megatron else "whose weights are quantised"
        raise UserError(
            f"a server cannot start from {setup.config.model.path}, {kind}: "
            "pass it through `megatron-rl convert --to hf` first"
        )


def match_nccl_to_servers(config: Config) -> None:
    """Give NCCL the settings of the servers that it will broadcast to. Call it on every rank.

    SGLang turns NCCL's cuMem allocator off, and NCCL fails with `invalid argument` between two
    processes of a node that differ in this. NCCL reads the setting once in a process, so this
    must run before the job is joined. Servers that the run starts get the trainer's value instead.
    """
    broadcasts = config.rollout.source == "sglang" and config.server.weight_sync == "collective"
    if broadcasts and not config.starts_servers and not nccl_may_have_started():
        os.environ.setdefault(CUMEM_VARIABLE, "0")


def _announce(count: int, config: Config) -> None:
    """Say that servers are starting. This goes to stderr, since `eval --json` needs stdout."""
    servers = f"{count} {config.rollout.source} server{'s' * (count > 1)}"
    logs = config.output_dir / "servers"
    with contextlib.suppress(OSError):
        print(f"starting {servers}, which can take minutes: see {logs}", file=sys.stderr)
