"""Keep an episode's environment alive in its process until the reward functions have used it."""

import contextlib
from dataclasses import dataclass
from typing import Self

from megatron_rl.rollout.episode_processes import RemoteEpisode
from megatron_rl.rollout.tools.host import ToolHost
from megatron_rl.runtime.remote.server import Handle


@dataclass(frozen=True)
class HeldEnvironment:
    """The instance from `rollout.environment_factory` of an episode that waits to be scored."""

    handle: Handle
    """A reward function's process reaches the instance through this handle."""
    _host: RemoteEpisode
    _closing: contextlib.AsyncExitStack
    _seed: int

    @classmethod
    async def hold(cls, host: RemoteEpisode, closing: contextlib.AsyncExitStack, seed: int) -> Self:
        """Take over an episode whose last turn has been played.

        Args:
            host: The episode in its process.
            closing: Closes the episode. It is emptied, and `close` does its work instead.
            seed: Seeds the global generators for the environment's `get_reward`.
        """
        handle = await host.ask(ToolHost.lend)
        await host.give_up_slot()
        return cls(handle, host, closing.pop_all(), seed)

    @property
    def is_lost(self) -> bool:
        """Return whether the instance's process has died."""
        return self._host.is_lost

    async def finish(self) -> dict[str, float | None]:
        """Return what `ToolHost.finish` does, and free the instance for another episode."""
        async with self._closing:
            return await self._host.ask(ToolHost.finish, self._seed)

    async def close(self) -> None:
        """Close the instance, unless `finish` has freed it."""
        await self._closing.aclose()
