"""Call a user's agent function inside its worker process."""

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Sequence
from typing import Any, SupportsFloat
from urllib.parse import urlsplit

from megatron_rl.rollout.episode_host import EpisodeHost, seed_argument
from megatron_rl.runtime.errors import CallFailed, UserError
from megatron_rl.runtime.hook_imports import HookSpec
from megatron_rl.runtime.hooks import accepted_arguments

# An agent may name these arguments, besides `seed` and the columns of the data.
STANDARD_ARGUMENTS = ("base_url", "model", "prompt")


class InvalidReward(CallFailed):
    """The error for an agent that returns something other than a finite number or None."""

    kind = "InvalidReward"


class AgentHost(EpisodeHost):
    """The object in a worker process that holds an agent. One call of the agent is one episode."""

    kind = "agent"

    def __init__(self, spec: HookSpec, max_episodes: int) -> None:
        # By default, the OpenAI Agents SDK uploads every conversation to OpenAI. A user's script
        # may turn that off, but the script does not run in this process.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
        super().__init__(spec, max_episodes)

    async def parameters(self) -> list[str]:
        """Return the parameter names of the agent function."""
        return list(inspect.signature(self._code).parameters)

    async def check(self, columns: Sequence[str], origin: str) -> None:
        """Raise a `UserError` if the agent needs an unknown argument, or does not take `base_url`.

        Args:
            columns: The data set's columns, other than the prompt.
            origin: Names the data set in the error message.
        """
        offered = dict.fromkeys([*STANDARD_ARGUMENTS, *columns])
        try:
            agent = self._bind(offered, seed=0)
            inspect.signature(agent.func).bind(*agent.args, **agent.keywords)
        except TypeError as error:
            raise UserError(
                f"the agent `{self._spec.name}` cannot be called for {origin}: {error}. "
                f"It can ask for {', '.join(offered | {'seed': None})}"
            ) from error
        if "base_url" not in agent.keywords or "base_url" in self._spec.options:
            raise UserError(
                f"the agent `{self._spec.name}` must take `base_url` as an argument, and pass it "
                "to its client. It cannot be an option, because each episode has a different URL"
            )

    async def run(self, episode_id: int, arguments: dict[str, Any], seed: int) -> float | None:
        """Run the agent for one episode, and return its reward or None.

        Args:
            episode_id: Identifies the episode in later calls.
            arguments: `base_url`, `model`, `prompt` and the row's other columns.
            seed: Seeds the global generators, and is passed to an agent that names `seed`.

        Raises:
            InvalidReward: If the agent returns anything but a finite number or None.
        """
        _bypass_proxy_for(urlsplit(arguments["base_url"]).hostname)
        call = functools.partial(self._invoke, episode_id, self._bind(arguments, seed))
        result = await self._run_seeded(episode_id, "agent", seed, call)
        if result is None:
            return None
        # An array or a tensor with several elements raises one of these.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            if isinstance(result, SupportsFloat) and math.isfinite(result):
                return float(result)
        raise InvalidReward(f"the agent must return its reward or None, not {result!r:.80}")

    def _bind(self, arguments: dict[str, Any], seed: int) -> functools.partial[Any]:
        """Bind the agent's options, and those of the arguments that it takes."""
        agent = functools.partial(self._code, **self._spec.options)
        return functools.partial(
            agent, **accepted_arguments(agent, seed_argument(agent, seed) | arguments)
        )


@functools.cache
def _bypass_proxy_for(host: str) -> None:
    """Add a host to `no_proxy`. HTTP clients would use a cluster's proxy even for loopback."""
    listed_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if listed_hosts != "*":
        hosts = f"{listed_hosts},{host}" if listed_hosts else host
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
