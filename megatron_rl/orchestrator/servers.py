"""Rank 0's dealings with servers: it starts them if need be, sends them weights and probes them."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Self

from torch import Tensor

from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.config import Config
from megatron_rl.inference.servers.dialects import DIALECTS
from megatron_rl.inference.servers.dialects.sglang import CUMEM_VARIABLE
from megatron_rl.inference.servers.http import ServerError
from megatron_rl.inference.servers.own import OwnServers
from megatron_rl.inference.servers.placement import place_servers
from megatron_rl.inference.servers.pool import ServerPool
from megatron_rl.inference.servers.updates import Updates
from megatron_rl.inference.servers.weight_sync import weight_sync
from megatron_rl.model.architecture import Architecture
from megatron_rl.orchestrator.loader import Loader
from megatron_rl.orchestrator.parts import RunParts
from megatron_rl.orchestrator.probe import Probe, probe_requests
from megatron_rl.parallel.world import nccl_may_have_started
from megatron_rl.runtime.errors import UserError, read_settings


def check_servers_can_start(config: Config, source: ModelSource, model: Architecture) -> None:
    """They start from `model.path`, and must then take weights as the trainer has them."""
    if config.starts_servers and (source.is_megatron or model.is_quantised):
        kind = "a Megatron checkpoint" if source.is_megatron else "whose weights are quantised"
        raise UserError(
            f"a server cannot start from {config.model.path}, {kind}: "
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
    """On the standard error, since `eval --json` keeps the output for its result."""
    servers = f"{count} {config.rollout.source} server{'s' * (count > 1)}"
    logs = config.output_dir / "servers"
    with contextlib.suppress(OSError):
        print(f"starting {servers}, which can take minutes: see {logs}", file=sys.stderr)


class Servers:
    """The pool itself lives with the stream, so this asks it through the loader."""

    def __init__(self, parts: RunParts, loader: Loader, stack: contextlib.ExitStack) -> None:
        config, self._parts, self._loader = parts.config, parts, loader
        self._own, self._sleeps = None, False
        urls, secrets = config.rollout.urls, None
        by_disk = config.server.weight_sync == "disk"
        lora = parts.lora.for_servers(parts.model) if parts.lora and by_disk else None
        if config.starts_servers:
            check_servers_can_start(config, parts.source, parts.model)
            placement = place_servers(
                config, parts.model, parts.control.size, parts.dtype, parts.teacher, parts.lora
            )
            written = read_settings(parts.source.folder / "config.json")
            untie = bool(written.get("tie_word_embeddings")) and not parts.model.tied
            _announce(len(placement.devices), config)
            own = stack.enter_context(
                OwnServers(config, parts.source.folder, parts.dtype, placement, untie, lora)
            )
            stack.callback(loader.close)  # first, or its requests would report the servers' end
            self._own, self._sleeps, urls, secrets = own, placement.sleeps, own.urls, own.secrets
        with self._showing_logs():
            loader.connect(functools.partial(ServerPool.connect, config, urls, secrets))
        self._ask = functools.partial(loader.ask_engine, ServerPool.update)
        folder = parts.source.folder
        paths = {config.model.path.rstrip("/"), str(folder.absolute()), str(folder.resolve())}
        is_taken = lora and self._ask(Updates.take_adapter, lora, paths).result()
        self._lora = lora if is_taken else None
        library = self._own.nccl_library() if self._own and not by_disk else None
        self._sync = weight_sync(config, parts.source, parts.model, self._lora, self._ask, library)
        self._wanted = self._ask(Updates.until_wanted)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self._sync.finish()  # or the servers would be left paused

    def sleeps(self) -> bool:
        return self._sleeps

    def take_adapter(self) -> bool:
        """In place of the whole weights."""
        return self._lora is not None

    def send(self, weights: Iterator[tuple[str, Tensor]], version: int) -> None:
        with self._showing_logs():
            self._sync.send(version, weights)
            if not self._parts.config.rollout.max_staleness:
                self._sync.finish()  # nothing can overlap, and this way the time is counted
        if self._wanted.done():
            self._wanted = self._ask(Updates.until_wanted)

    def relabel(self, version: int) -> None:
        self._ask(Updates.relabel, version).result()

    def wait(self) -> bool:
        """False if the only servers left have returned from a failure, and need the weights."""
        with self._showing_logs():
            is_done = self._loader.wait(self._wanted)
            if not is_done:
                self._wanted.result()
            return is_done

    def sleep(self) -> None:
        """Free the servers' devices for the trainer. A server that will not sleep is ended."""
        assert self._own is not None, "only servers that the run has started share its devices"
        with self._showing_logs():
            for url in self._ask(Updates.sleep).result():
                self._own.end(url)

    def probe(self) -> Probe:
        rollout, prompt = self._parts.config.rollout, self._loader.first_prompt()
        with self._showing_logs():
            self._sync.finish()
            requests = probe_requests(prompt, rollout, self._parts.rules.routes)
            by_url = self._loader.ask_engine(ServerPool.generate_on_each, requests).result()
        return Probe(prompt, by_url, self._parts.rules, DIALECTS[rollout.source].untempered_remedy)

    @contextlib.contextmanager
    def _showing_logs(self) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            if self._own is None:
                raise
            raise ServerError(f"{self._own.logs()}\n{error}") from error
