"""Seed the global generators that users' code draws from: `random`, `numpy.random` and torch's."""

import asyncio
import random
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")

# `SeededCalls` gives this head start to a plain function that has not been seen to draw random
# numbers. Such an `async` function gets only the time until its first `await`.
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
        self,
        function_name: str,
        seed: int,
        head_start: float,
        call: Callable[[Callable[[], None]], Coroutine[Any, Any, Result]],
    ) -> Result:
        """Seed the global generators, run a call, and return its result.

        Args:
            function_name: Identifies the user's function, such as "step".
            seed: The seed for this call.
            head_start: The most seconds for which other calls are held back. This applies to the
                function's first call, and to all calls once it has drawn a random number.
            call: Creates the coroutine that runs the user's function. It gets a callback, which it
                must call just before that function begins. The head start counts from then, since
                a busy machine may take long to start a thread.
        """
        start_times: list[float] = []
        loop_thread = threading.get_ident()
        task = None

        def on_start() -> None:
            nonlocal head_start
            if is_unlikely_to_draw and threading.get_ident() == loop_thread:
                head_start = 0
            start_times.append(time.monotonic())

        try:
            async with self._turn:
                if self._last_function and _generator_state() != self._state_after_seeding:
                    self._has_drawn[self._last_function] = True
                is_unlikely_to_draw = self._has_drawn.get(function_name) is False
                if is_unlikely_to_draw:
                    head_start = SHORT_HEAD_START_SECONDS
                self._has_drawn.setdefault(function_name, False)
                seed_hooks(seed)
                self._last_function = function_name
                self._state_after_seeding = _generator_state()

                task = asyncio.create_task(call(on_start))
                await asyncio.sleep(0)  # The task runs until its first `await`.
                remaining = head_start
                while remaining > 0 and not task.done():
                    await asyncio.wait([task], timeout=remaining)
                    if start_times:
                        remaining = start_times[0] + head_start - time.monotonic()
            return await task
        finally:
            if task is not None:
                task.cancel()  # This has an effect only if the caller was cancelled.


def _generator_state() -> Any:
    """Return a value that changes with every draw from `random` or `numpy.random`."""
    _, numpy_key, *numpy_position = np.random.get_state()
    return random.getstate(), np.asarray(numpy_key).tobytes(), numpy_position
