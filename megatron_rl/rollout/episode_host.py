"""Within a worker: users' code for many episodes at once, none of which holds another up."""

import asyncio
import contextvars
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, ClassVar

from megatron_rl.config import Hook
from megatron_rl.runtime.hooks import no_exit
from megatron_rl.runtime.randomness import draw_by_context, seed_this_context


class EpisodeHost:
    """What environments and agents have in common. Plain functions get a thread each."""

    kind: ClassVar[str]
    """What messages call the user's code."""

    def __init__(self, hook: Hook, most_episodes: int) -> None:
        draw_by_context()
        self._hook, self._code = hook, hook.find({}, self.kind)
        # An episode whose call is stuck needs a second thread to be closed.
        self._threads = ThreadPoolExecutor(2 * most_episodes)
        self._calls: dict[int, asyncio.Task[Any] | None] = {}
        self._places: dict[int, Any] = {}
        """Where each episode's last call runs: a coroutine, or a thread's id."""

    async def parameters(self) -> list[str]:
        """Return the names of the parameters of the function that is given a row."""
        raise NotImplementedError

    async def check(self, columns: Sequence[str], origin: str) -> None:
        """Raise if the user's code could not be called for rows with these columns."""
        raise NotImplementedError

    async def close(self, number: int) -> None:
        """However the episode has ended."""
        if call := self._calls.pop(number, None):
            call.cancel()
        self._places.pop(number, None)

    async def stack_of(self, number: int) -> str:
        """Where an episode's call is stuck."""
        place = self._places.get(number)
        if isinstance(place, int):
            frames = list(traceback.walk_stack(sys._current_frames()[place]))[::-1]
        else:
            frames = [(frame, frame.f_lineno) for frame in _awaiting_frames(place)]
        lines = traceback.StackSummary.extract(frames[-6:]).format()
        return "".join(["it was at (most recent call last):\n", *lines]) if lines else ""

    def _begin_call(self, number: int, seed: int) -> None:
        self._calls[number] = asyncio.current_task()
        seed_this_context(seed)

    async def _invoke(self, number: int, function: Callable[[], Any]) -> Any:
        def on_thread() -> Any:
            self._places[number] = threading.get_ident()
            with no_exit():
                return function()

        if inspect.iscoroutinefunction(function):
            result = function()
        else:
            loop, context = asyncio.get_running_loop(), contextvars.copy_context()
            result = await loop.run_in_executor(self._threads, context.run, on_thread)
        if not inspect.isawaitable(result):
            return result
        self._places[number] = result
        with no_exit():
            return await result


def _awaiting_frames(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
