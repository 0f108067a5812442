"""Run users' code for many episodes at once, inside one worker process."""

import asyncio
import contextvars
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, ClassVar

from megatron_rl.runtime.hook_imports import HookSpec
from megatron_rl.runtime.hooks import exits_as_failures
from megatron_rl.runtime.randomness import SeededCalls

# The error for a call that has timed out shows this many frames of its stack.
STACK_FRAMES = 6
# A call that draws from the global random generators has them to itself for at most this long.
# See `SeededCalls`. `reset` gets the most, because a group's episodes must draw the same task.
HEAD_START_SECONDS = {"reset": 0.2, "step": 0.02, "agent": 0.02}
# All hosts in a process share its global generators, so their calls pass through one gate.
_seeded_calls = SeededCalls()


class Host:
    """The interface of the object in a worker process through which episodes call users' code."""

    kind: ClassVar[str]
    """The kind is what messages call the user's code: "agent", "environment" or "tools"."""
    uses_main_thread: ClassVar[bool] = False
    """Such a host makes calls wait for the main thread, and enforces their time limits itself."""

    async def parameters(self) -> list[str]:
        """Return the parameter names of the user's function that receives a row of the data."""
        raise NotImplementedError

    async def check(self, columns: Sequence[str], origin: str) -> None:
        """Raise a `UserError` if the user's code cannot be called for a data set.

        Args:
            columns: The data set's columns, other than the prompt.
            origin: Names the data set in the error message.
        """
        raise NotImplementedError

    async def close(self, episode_id: int) -> bool | None:
        """End an episode. Return true if it leaves behind an instance that another one can use."""
        raise NotImplementedError

    async def shut_down(self) -> None:
        """Close whatever outlives an episode, because the process is about to be killed."""

    async def ping(self) -> None:
        """Return at once, which shows that nothing blocks the process's event loop."""


class EpisodeHost(Host):
    """The base class of the object that holds a user's agent or environment in a worker process.

    A user's `async` function runs on the process's main thread. Each call of a plain function gets
    a thread, so that an episode which blocks does not hold up the others.

    Args:
        spec: Says where to import the user's code from, and holds its options.
        max_episodes: The most episodes that can be open at once.
    """

    def __init__(self, spec: HookSpec, max_episodes: int) -> None:
        self._spec = spec
        self._code = spec.load({})
        # An episode whose call is stuck needs a second thread for its `close`.
        self._threads = ThreadPoolExecutor(2 * max_episodes)
        self._tasks: dict[int, asyncio.Task[Any] | None] = {}
        self._running_in: dict[int, Any] = {}
        """This maps an episode to the coroutine or the thread id in which its latest call runs."""

    async def close(self, episode_id: int) -> None:
        """Cancel an episode's unfinished call, if it has one, and forget the episode."""
        if task := self._tasks.pop(episode_id, None):
            task.cancel()
        self._running_in.pop(episode_id, None)

    async def stack_of(self, episode_id: int) -> str:
        """Return the stack of an episode's current call as text, or "" if there is none."""
        stack = format_stack(self._running_in.get(episode_id))
        return f"it was at (most recent call last):\n{stack}" if stack else ""

    async def _run_seeded(
        self,
        episode_id: int,
        function_name: str,
        seed: int,
        call: Callable[[Callable[[], None]], Coroutine[Any, Any, Any]],
    ) -> Any:
        """Run an episode's call with the global generators seeded, and register it for `close`."""
        self._tasks[episode_id] = asyncio.current_task()
        head_start = HEAD_START_SECONDS[function_name]
        return await _seeded_calls.run(function_name, seed, head_start, call)

    async def _invoke(
        self,
        episode_id: int,
        function: Callable[[], Any],
        on_start: Callable[[], None] = lambda: None,
    ) -> Any:
        """Call a user's plain or `async` function, and record where it runs for `stack_of`.

        `on_start` is called just before the function, on the same thread.
        """

        def call_on_thread() -> Any:
            self._running_in[episode_id] = threading.get_ident()
            on_start()
            with exits_as_failures():
                return function()

        if inspect.iscoroutinefunction(function):
            on_start()
            result = function()
        else:
            context = contextvars.copy_context()
            loop = asyncio.get_running_loop()
            result = await loop.run_in_executor(self._threads, context.run, call_on_thread)
        if not inspect.isawaitable(result):
            return result
        self._running_in[episode_id] = result
        with exits_as_failures():
            return await result


def seed_argument(function: Callable[..., Any], seed: int) -> dict[str, int]:
    """Return `{"seed": seed}` if the function has a parameter named `seed`, and otherwise `{}`.

    A function that only has `**kwargs` does not get it, since it would take it for a data column.
    """
    return {"seed": seed} if "seed" in inspect.signature(function).parameters else {}


def format_stack(location: Any) -> str:
    """Return the innermost frames of a suspended coroutine, or of the thread with this id."""
    if isinstance(location, int):
        frames = list(traceback.walk_stack(sys._current_frames()[location]))[::-1]
    else:
        frames = [(frame, frame.f_lineno) for frame in _awaiting_frames(location)]
    return "".join(traceback.StackSummary.extract(frames[-STACK_FRAMES:]).format())


def _awaiting_frames(coroutine: Any) -> Iterator[FrameType]:
    """Yield the frame of a suspended coroutine, then that of the one it awaits, and so on."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
