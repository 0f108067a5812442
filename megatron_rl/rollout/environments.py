"""Multi-turn environments: the protocol that users implement, and how their methods are called."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from megatron_rl.config import Hook
from megatron_rl.data.sample import Text
from megatron_rl.rollout.episode_host import EpisodeHost
from megatron_rl.runtime.errors import CallFailed, UserError
from megatron_rl.runtime.hooks import accepted, no_exit


class Environment(Protocol):
    """What the model converses with, turn by turn. Name the class in `rollout.environment`.

    It need not inherit from this. One instance serves one episode, and is built with the config's
    options. Any method may be `async`. It may also have `close()`, which is called however the
    episode ends.
    """

    def reset(self, prompt: Text, **columns: Any) -> Text:
        """Take a row of the data, and return the first prompt."""

    def step(self, response: str) -> tuple[Text | None, float | None, bool]:
        """Return what the model sees next, the turn's reward, and whether the episode is over.

        `response` is the text as it was sampled. To get it parsed as well, add a parameter named
        `message` after it. That is a dict with `role` and `content`, and with `reasoning_content`
        and `tool_calls` if the response has them. Calls are parsed if the row has `tools`.
        """


class Transition(NamedTuple):
    """What `step` returned."""

    observation: Any
    reward: float | None
    done: bool


class EnvironmentHost(EpisodeHost):
    """Lives in the worker, with an instance for each open episode."""

    kind = "environment"

    def __init__(self, hook: Hook, most_episodes: int) -> None:
        super().__init__(hook, most_episodes)
        self._instances: dict[int, Any] = {}

    async def parameters(self) -> list[str]:
        reset = getattr(self._code, "reset", None)  # `check` reports one that is missing
        return list(inspect.signature(reset).parameters) if callable(reset) else []

    async def check(self, columns: Sequence[str], origin: str) -> None:
        try:
            inspect.signature(self._code).bind(**self._hook.options)
            reset, step = (getattr(self._code, name) for name in ("reset", "step"))
            inspect.signature(reset).bind(
                None, **accepted(reset, dict.fromkeys(["prompt", *columns]))
            )
            parsed = {"message": None} if _takes_message(functools.partial(step, None)) else {}
            inspect.signature(step).bind(None, "", **parsed)
        except (AttributeError, TypeError) as error:
            raise UserError(
                f"the environment `{self._hook.name}` must be a class with "
                f"reset(prompt, **columns) and step(response) or step(response, message), "
                f"for {origin}: {error}"
            ) from error

    async def reset(self, number: int, row: dict[str, Any], seed: int) -> Text:
        self._begin_call(number, seed)
        with no_exit():
            instance = self._instances[number] = self._code(**self._hook.options)
        return await self._invoke(
            number, functools.partial(instance.reset, **accepted(instance.reset, row))
        )

    async def step(
        self, number: int, response: str, message: dict[str, Any], seed: int
    ) -> Transition:
        self._begin_call(number, seed)
        step = self._instances[number].step
        parsed = {"message": message} if _takes_message(step) else {}
        result = await self._invoke(number, functools.partial(step, response, **parsed))
        if not isinstance(result, Sequence) or isinstance(result, str) or len(result) != 3:
            raise CallFailed(f"step must return (observation, reward, done), not {result!r:.80}")
        observation, reward, done = result
        if reward is not None and not math.isfinite(float(reward)):
            raise CallFailed(f"step returned the reward {reward}")
        return Transition(observation, None if reward is None else float(reward), bool(done))

    async def close(self, number: int) -> None:
        await super().close(number)
        try:
            if close := getattr(self._instances.pop(number, None), "close", None):
                await self._invoke(number, close)
        finally:
            self._places.pop(number, None)


def _takes_message(step: Callable[..., Any]) -> bool:
    """Check for a `message` parameter. The first parameter gets the text, whatever its name."""
    return "message" in list(inspect.signature(step).parameters)[1:]
