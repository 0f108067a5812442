"""How the ranks serve each kind of engine: they send it weights, and wait for its rollouts."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.engine.learner import Learner, to_device
from megatron_rl.inference.embedded.replicas import Replicas, check_room
from megatron_rl.inference.engine import Engine
from megatron_rl.orchestrator.loader import Loader
from megatron_rl.orchestrator.parts import RunParts
from megatron_rl.orchestrator.probe import Probe, probe_temperature
from megatron_rl.orchestrator.servers import Servers
from megatron_rl.parallel.world import local_device


class Policy(Protocol):
    """Weights to sample with: those in training, or those of a folder."""

    updates: int
    """The same number means the same weights."""

    def hf_weights(self) -> Iterator[tuple[str, Tensor]]:
        """A collective, which yields on rank 0 alone. Any adapter is merged in."""

    def factors(self) -> Iterator[tuple[str, Tensor]]:
        """Likewise, those of the adapter."""


class EngineLink:
    """Every method is a collective. By itself, it is for rollout files, which need no engine."""

    summary: str | None = None
    """How an adapter reaches the engine, where there are several ways."""

    def __init__(self, parts: RunParts) -> None:
        self._parts = parts

    def check(self, learner: Learner, version: int) -> None:
        """Refuse an engine whose logprobs are not the trainer's."""

    def sync(self, policy: Policy, version: int) -> None:
        """Later requests get these weights. Those that the engine has are not sent again."""

    def wait(self, policy: Policy, version: int) -> None:
        """Until the loader has what it ordered."""
        self._parts.loader.call(Loader.wait)

    def rest(self) -> None:
        """The trainer is about to need its devices."""


def connect_engine(parts: RunParts, stack: contextlib.ExitStack) -> EngineLink:
    """The one that `rollout.source` names. What it starts ends with the stack."""
    if parts.config.uses_servers:
        return _ToServers(parts, stack)
    return EngineLink(parts) if parts.config.rollout.source == "file" else _ToEmbedded(parts)


class _ToEmbedded(EngineLink):
    def __init__(self, parts: RunParts) -> None:
        super().__init__(parts)
        parts.control.on_rank_zero(lambda: check_room(parts.model, parts.dtype, local_device()))
        tokenizer = Tokenizer(parts.source.hf_assets)
        self._replicas = Replicas(
            parts.model, parts.dtype, local_device(), parts.control, tokenizer
        )
        self._updates_sent: int | None = None

        async def engine() -> Engine:
            return self._replicas.engine

        parts.loader.call(Loader.connect, engine)

    def sync(self, policy: Policy, version: int) -> None:
        if self._updates_sent != policy.updates:
            self._replicas.load(policy.hf_weights())
            self._updates_sent = policy.updates
        self._replicas.engine.weights_version = version

    def wait(self, policy: Policy, version: int) -> None:
        self._replicas.serve()

        def wait_while_sampling(loader: Loader) -> None:
            with self._replicas.sampling():
                loader.wait()

        self._parts.loader.call(wait_while_sampling)


class _ToServers(EngineLink):
    def __init__(self, parts: RunParts, stack: contextlib.ExitStack) -> None:
        super().__init__(parts)
        self._servers = parts.loader.derive(
            lambda loader: stack.enter_context(Servers(parts, loader, stack))
        )
        self._sleep = self._servers.call(Servers.sleeps)
        self._takes_adapter = self._servers.call(Servers.take_adapter)
        self.summary = "the servers get " + (
            "the adapter alone" if self._takes_adapter else "merged weights"
        )
        self._updates_sent: int | None = None
        self.rest()

    def check(self, learner: Learner, version: int) -> None:
        self._send(learner.policy, version)
        probe = self._servers.derive(Servers.probe)
        self.rest()
        updates = to_device(probe.scatter(Probe.replica_batches))
        tempered, untempered = (
            self._parts.control.gather(learner.logprobs(updates, temperature))
            for temperature in (probe_temperature(self._parts.config.rollout), 1.0)
        )
        probe.call(Probe.judge, tempered, untempered)

    def sync(self, policy: Policy, version: int) -> None:
        if self._updates_sent == policy.updates:
            self._servers.call(Servers.relabel, version)
        else:
            self._send(policy, version)

    def wait(self, policy: Policy, version: int) -> None:
        while not self._servers.call(Servers.wait):
            self._send(policy, version)

    def rest(self) -> None:
        if self._sleep:
            self._servers.call(Servers.sleep)
            self._updates_sent = None

    def _send(self, policy: Policy, version: int) -> None:
        if self._sleep and torch.cuda.is_available():
            torch.cuda.empty_cache()  # on every rank, before the servers wake
        weights = policy.factors() if self._takes_adapter else policy.hf_weights()
        self._servers.consume(functools.partial(Servers.send, version=version), weights)
        self._updates_sent = policy.updates
