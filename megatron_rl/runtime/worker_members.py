"""Keep several objects in one worker process, such as one function with different options.

A run with a hundred tasks then does not start a hundred processes that import the same file.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any


def build_members(builders: Sequence[Callable[[], Any]]) -> list[Any]:
    """Build each of a worker's members. The list is the worker's object."""
    return [build() for build in builders]


def on_member(index: int, method: Callable[..., Any]) -> Callable[..., Any]:
    """Return what to pass to `Worker.call` or `Worker.ask` to call a method of one member.

    Example:
        worker = Worker("the counters", functools.partial(build_members, [Counter, Counter]))
        worker.call(on_member(1, Counter.update), "aab")
    """
    call = _await_member if inspect.iscoroutinefunction(method) else _call_member
    return functools.partial(call, index, method)


def _call_member(
    index: int, method: Callable[..., Any], members: list[Any], *arguments: Any
) -> Any:
    return method(members[index], *arguments)


async def _await_member(
    index: int, method: Callable[..., Any], members: list[Any], *arguments: Any
) -> Any:
    return await method(members[index], *arguments)
