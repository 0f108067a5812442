"""Seed the global generators that users' code draws from: `random`, `numpy.random` and torch's."""

import asyncio
import random
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")

# After seeding the global generators for a call, `SeededCalls` holds back the next call for at
# most this long. The short time is for functions that have not been seen to use the generators.
HEAD_START_SECONDS = 0.2
SHORT_HEAD_START_SECONDS = 0.001


def seed_hooks(seed: int) -> None:
    """Seed `random`, `numpy.random` and, if it has been imported, torch.

    Call this before users' code, so that a resumed run repeats the same draws.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


class SeededCalls:
    """A gate that gives concurrent calls of users' code their turns at the global generators.

    All calls in a process share `random` and `numpy.random`. So each call is seeded and then gets
    a head start: the next call begins only when this one has returned or its head start is over.
    Calls that return within their head start draw the same numbers whatever the timing. Slower
    calls overlap, so that one waiting for a tool does not hold up the others.
    """

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._has_drawn: dict[str, bool] = {}
        self._last_function: str | None = None
        self._state_after_seeding: Any = None

    async def run(
        self, function_name: str, seed: int, call: Callable[[], Coroutine[Any, Any, Result]]
    ) -> Result:
        """Seed the global generators, run a call, and return its result.

        Args:
            function_name: Identifies the user's function, such as "step". A function gets the long
                head start on its first call, and always once it has drawn a random number.
            seed: The seed for this call.
            call: Creates the coroutine that runs the user's function.
        """
        task = None
        try:
            async with self._turn:
                if self._last_function and _generator_state() != self._state_after_seeding:
                    self._has_drawn[self._last_function] = True
                may_draw = self._has_drawn.get(function_name, True)
                self._has_drawn.setdefault(function_name, False)
                seed_hooks(seed)
                self._last_function = function_name
                self._state_after_seeding = _generator_state()
                task = asyncio.create_task(call())
                head_start = HEAD_START_SECONDS if may_draw else SHORT_HEAD_START_SECONDS
                await asyncio.wait([task], timeout=head_start)
            return await task
        finally:
            if task is not None:
                task.cancel()  # This has an effect only if the caller was cancelled.


def _generator_state() -> Any:
    """Return a value that changes with every draw from `random` or `numpy.random`."""
    _, numpy_key, *numpy_position = np.random.get_state()
    return random.getstate(), np.asarray(numpy_key).tobytes(), numpy_position
