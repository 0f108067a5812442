"""Recognize the constants of users' modules, such as `DONE = object()`, in another process.

Each process runs a module by itself, and so has its own copy of each constant. The copies get the
same labels, which are made of the file, the variable's name and the object's initial state.
"""

import abc
import functools
import hashlib
import inspect
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Generic

from megatron_rl.runtime.errors import is_user_file
from megatron_rl.runtime.remote import values

# Constants are looked for within this many levels of containers and classes below a variable.
_SEARCH_DEPTH = 3


class Constants:
    """The objects in the global variables of users' code that hold nothing but plain data.

    Args:
        code: A user's function or object. If it came from a script, it alone leads to the
            script's variables. Those of all modules that have been imported are searched too.
    """

    def __init__(self, code: Any) -> None:
        self._by_label: dict[str, Any] = {}
        self._labels: dict[int, list[str]] = {}
        self._states: dict[int, str | None] = {}
        for namespace in _namespaces(code):
            module = namespace.get("__file__") or namespace.get("__name__")
            for name, value in list(namespace.items()):
                if not name.startswith("__"):
                    self._add_variable(f"{module}:{name}", value)

    def labels_of(self, value: Any) -> tuple[str, ...]:
        """Return a label for each variable that holds this object. Only a constant has any."""
        return tuple(self._labels.get(id(value), ()))

    def find(self, labels: Sequence[str]) -> Any:
        """Return this process's copy of another's constant, or None if it has none."""
        return next((self._by_label[label] for label in labels if label in self._by_label), None)

    def is_unchanged(self, value: Any) -> bool:
        """Return whether an object is a constant that still has its initial state."""
        return id(value) in self._states and self._states[id(value)] == _state_of(value)

    def _add_variable(self, variable: str, value: Any) -> None:
        occurrences: Counter[str] = Counter()
        for candidate in _candidates(value, _SEARCH_DEPTH):
            if state := _state_of(candidate):
                occurrences[state] += 1
                label = f"{variable}:{state}:{occurrences[state]}"
                self._by_label.setdefault(label, candidate)
                if self._by_label[label] is candidate:
                    self._labels.setdefault(id(candidate), []).append(label)
                    self._states[id(candidate)] = state


def _namespaces(code: Any) -> Iterator[dict[str, Any]]:
    """Yield the globals of this code, and then those of users' modules."""
    while isinstance(code, functools.partial):
        code = code.func
    members = [member for _, member in inspect.getmembers(type(code), inspect.isfunction)]
    functions = map(inspect.unwrap, [code, *members] if inspect.isroutine(code) else members)
    found = [getattr(function, "__globals__", {}) for function in functions]
    found += [vars(module) for module in list(sys.modules.values()) if inspect.ismodule(module)]
    for namespace in {id(namespace): namespace for namespace in found}.values():
        file = namespace.get("__file__")
        if _is_user_file(file) if file else namespace.get("__name__") == "__main__":
            yield namespace


_is_user_file = functools.cache(is_user_file)


def _candidates(value: Any, depth: int) -> Iterator[Any]:
    """Yield the functions, and instances of `object` or users' classes, that a value holds."""
    cls: type = type(value)
    if inspect.isfunction(value) or (_is_ordinary(cls) and not values.is_copied_whole(value)):
        yield value
    items = []
    if cls in (list, tuple, set, frozenset, dict):
        items = [*value, *value.values()] if cls is dict else list(value)
    elif issubclass(cls, type) and values.is_users_class(value):
        items = list(vars(value).values())
    for item in items if depth else ():
        if type(item) not in values.SCALAR_TYPES:  # A variable may hold a whole data set.
            yield from _candidates(item, depth - 1)


@functools.cache
def _is_ordinary(cls: type) -> bool:
    """Return whether all state of a class's instances is in attributes that users' code sets."""
    return all(map(values.is_users_class, set(cls.__mro__) - {object, abc.ABC, Generic}))


def _state_of(value: Any) -> str | None:
    """Return a digest of an object's state, or None if it holds something like a connection."""
    try:
        return hashlib.sha256(_describe(value).encode(errors="replace")).hexdigest()
    except (TypeError, RecursionError):
        return None


def _describe(value: Any) -> str:
    """Describe a value in a way that does not depend on the process, or raise a `TypeError`."""
    cls: type = type(value)
    if cls in (list, tuple, set, frozenset, dict):
        items = list(map(_describe, value.items() if cls is dict else value))
        return f"{cls.__name__}({','.join(sorted(items) if cls in (set, frozenset) else items)})"
    if _is_ordinary(cls):
        return f"{cls.__qualname__}({_describe(object.__getstate__(value))})"
    if inspect.isfunction(value) or inspect.isclass(value):
        return value.__qualname__
    if values.is_copied_whole(value):
        return repr(value)
    raise TypeError(f"a {cls.__name__} may have hidden state")
