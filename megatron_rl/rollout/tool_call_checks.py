"""Find out whether a reward function looks for tool calls, so that a run without any can warn.

Such a function raises no error if `completions` holds no calls. It just scores every response 0.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any


def looks_for_tool_calls(function: Any) -> bool:
    """Return whether a function's code mentions the key `tool_calls`, or the role `tool`.

    The search follows decorators, closures, the methods of a callable object, and the helpers that
    the function names in its own module.
    """
    texts: set[str] = set()
    visited = set()
    remaining = list(_functions_of(function))
    while remaining:
        current = remaining.pop()
        if current in visited:
            continue
        visited.add(current)
        codes = list(_nested_codes(current.__code__))
        for code in codes:
            texts.update(_texts_in(code.co_consts))
        named = [current.__globals__.get(name) for code in codes for name in code.co_names]
        for cell in current.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has not been assigned.
                named.append(cell.cell_contents)
        for value in named:
            if inspect.isfunction(value) and value.__module__ == current.__module__:
                remaining += _functions_of(value)
    return "tool_calls" in texts or {"role", "tool"} <= texts


def _functions_of(value: Any) -> list[Any]:
    """Return the plain functions behind a function, a `partial`, a method or a callable object."""
    value = inspect.unwrap(getattr(value, "func", value))
    if inspect.isfunction(value):
        return [value]
    owner = value.__self__ if inspect.ismethod(value) else value
    return [member for member in vars(type(owner)).values() if inspect.isfunction(member)]


def _nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_codes(constant)


def _texts_in(constants: tuple[Any, ...] | frozenset[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _texts_in(constant)
