"""How an agent's function is called, in its worker."""

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Sequence
from typing import Any, SupportsFloat
from urllib.parse import urlsplit

from megatron_rl.config import Hook
from megatron_rl.rollout.episode_host import EpisodeHost
from megatron_rl.runtime.errors import CallFailed, UserError
from megatron_rl.runtime.hooks import accepted

OWN_ARGUMENTS = ("base_url", "model", "prompt")


class InvalidReward(CallFailed):
    """An agent has returned something else than its reward, such as its answer."""

    kind = "InvalidReward"


class AgentHost(EpisodeHost):
    """One call of the function is one episode."""

    kind = "agent"

    def __init__(self, hook: Hook, most_episodes: int) -> None:
        # The Agents SDK uploads every conversation, and a script that forbids that is not run here.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
        super().__init__(hook, most_episodes)

    async def parameters(self) -> list[str]:
        return list(inspect.signature(self._code).parameters)

    async def check(self, columns: Sequence[str], origin: str) -> None:
        offered = dict.fromkeys([*OWN_ARGUMENTS, *columns])
        try:
            agent = self._bound(offered)
            inspect.signature(agent.func).bind(*agent.args, **agent.keywords)
        except TypeError as error:
            raise UserError(
                f"the agent `{self._hook.name}` cannot be called for {origin}: {error}. "
                f"It can ask for {', '.join(offered)}"
            ) from error
        if "base_url" not in agent.keywords or "base_url" in self._hook.options:
            raise UserError(
                f"the agent `{self._hook.name}` must take `base_url` from us, and give it to its "
                "client: each episode has its own"
            )

    async def run(self, number: int, arguments: dict[str, Any], seed: int) -> float | None:
        self._begin_call(number, seed)
        _bypass_proxies(urlsplit(arguments["base_url"]).hostname)
        result = await self._invoke(number, self._bound(arguments))
        if result is None:
            return None
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # arrays of several
            if isinstance(result, SupportsFloat) and math.isfinite(result):
                return float(result)
        raise InvalidReward(f"the agent must return its reward or None, not {result!r:.80}")

    def _bound(self, arguments: dict[str, Any]) -> functools.partial[Any]:
        agent = functools.partial(self._code, **self._hook.options)
        return functools.partial(agent, **accepted(agent, arguments))


@functools.cache
def _bypass_proxies(host: str) -> None:
    """Clusters often set a proxy, which clients would use even for the loopback address."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if listed != "*":
        hosts = f"{listed},{host}" if listed else host
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
