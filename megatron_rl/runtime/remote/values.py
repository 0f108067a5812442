"""Pickle the arguments and results that travel between a lent object and its proxies.

Plain data is copied. Any other object stays in the process that lends it, and travels as a
`Reference`. A class travels as its identity, so that `isinstance` holds on both sides.
"""

import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import io
import operator
import pathlib
import pickle
import sys
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from megatron_rl.runtime.errors import is_user_file
from megatron_rl.runtime.hook_imports import module_of_file

MUTABLE_TYPES = (list, dict, set, np.ndarray)
"""An object of exactly one of these types is copied, and `containers.py` keeps it up to date."""
PLAIN_TYPES = frozenset(
    [bool, int, float, complex, str, bytes, tuple, frozenset, list, dict, set]
    + [type(constant) for constant in (None, NotImplemented, ...)]
)
"""Pickle copies these types itself. Each item of a container may again be a `Reference`."""
SCALAR_TYPES = PLAIN_TYPES - {tuple, frozenset, list, dict, set}
"""These are the plain types that hold no other objects."""
_IMMUTABLE_TYPES = (
    *(str, int, float, range, enum.Enum, np.generic, np.dtype, pathlib.PurePath, uuid.UUID),
    *(decimal.Decimal, fractions.Fraction, datetime.date, datetime.time, datetime.timedelta),
)


class Reference(NamedTuple):
    """The description of an object that stays in the process that lends it."""

    key: int
    """The key identifies the object among those of one loan."""
    class_name: str
    """This is the name of the object's class."""
    special_methods: tuple[str, ...]
    """These are the methods such as `__len__` that the object's class has."""
    pickled_class: bytes | None
    """This is the object's class, if the proxy should be an instance of that very class."""
    labels: tuple[str, ...]
    """These are the object's labels, if it is one of the lender's `Constants`."""
    is_unchanged_constant: bool
    """If this is set, the borrower can use its own copy of the constant in place of a proxy."""


class Copy(NamedTuple):
    """An object that is sent by value."""

    pickled: bytes
    """This is the result of `dumps` for the object."""
    labels: tuple[str, ...] = ()
    """A receiver that has a constant with one of these labels uses that instead."""


def dumps(value: Any, identify: Callable[[Any], Any] = lambda _: None) -> bytes:
    """Pickle a value.

    Args:
        value: What to pickle.
        identify: Gets each object within the value. It returns None to have the object copied, or
            something to send in its place, which `loads` then passes to its `resolve`.
    """
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.identify = identify
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes, resolve: Callable[[Any], Any] = lambda sent: sent) -> Any:
    """Unpickle what `dumps` returned. `resolve` turns each result of `identify` into an object."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.resolve = resolve
    return unpickler.load()


def is_copied_whole(value: Any) -> bool:
    """Return whether an object is a class, or is immutable throughout and equal to its copies."""
    cls = type(value)
    if issubclass(cls, type) or cls in SCALAR_TYPES:
        return True
    if issubclass(cls, _IMMUTABLE_TYPES):
        parts = []
    elif issubclass(cls, tuple | frozenset):
        parts = list(value)
    elif getattr(getattr(cls, "__dataclass_params__", None), "frozen", False):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return False
    if cls.__eq__ is object.__eq__ and not issubclass(cls, enum.Enum):
        return False
    try:
        dumps(value)
    except Exception:  # An object's `__reduce__` can raise anything.
        return False
    return all(map(is_copied_whole, parts))


@functools.cache
def is_users_class(cls: type) -> bool:
    """Return whether a class is defined by a user, and not by Python, a library or us."""
    file = _file_of_class(cls)
    if file:
        return is_user_file(file)
    # A class that came here by value, as a script's does, has no module in this process.
    is_by_value = cls.__module__ == "__main__" or cls.__module__ not in sys.modules
    return is_by_value and bool(cls.__dictoffset__)


def _file_of_class(cls: type) -> str | None:
    """Return the file of the module that defines a class, or None if it has no file."""
    return getattr(sys.modules.get(cls.__module__), "__file__", None)


class _Pickler(cloudpickle.Pickler):
    identify: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> bytes | None:
        # The result is pickled by itself, or pickle would ask us to identify its parts.
        replacement = self.identify(value)
        return None if replacement is None else dumps(replacement)

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not issubclass(type(value), type):
            return reduced
        if reduced is not NotImplemented:
            # This class comes from a script or a function, so it cannot be imported.
            methods = [name for name, member in vars(value).items() if inspect.isfunction(member)]
            return _find_script_class, (*reduced[:2], methods, _pickled_whole(value))
        file = _file_of_class(value)
        if file and file.endswith(".py") and not value.__module__.startswith("megatron_rl."):
            return _find_class, (value.__module__, file, value.__qualname__)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[Any], Any]

    def persistent_load(self, replacement: bytes) -> Any:
        return self.resolve(loads(replacement))


@functools.cache
def _pickled_whole(cls: type) -> bytes | None:
    """Pickle a class with its attributes. The result is None if one is, say, an open connection."""
    try:
        return cloudpickle.dumps(cls)
    except Exception:  # An object's `__reduce__` can raise anything.
        return None


def _find_script_class(
    find: Callable[..., type], arguments: tuple[Any, ...], methods: list[str], whole: bytes | None
) -> type:
    """Return this process's copy of a class that cloudpickle sends by value.

    `find(*arguments)` is cloudpickle's first step, which finds that copy or makes an empty class.
    Only an empty class is filled in, since that would reset the attributes of an existing one.
    """
    cls = find(*arguments)
    is_empty = any(name not in vars(cls) for name in methods)
    return pickle.loads(whole) if is_empty and whole else cls


@functools.cache
def _find_class(module_name: str, file: str, name: str) -> type:
    return operator.attrgetter(name)(module_of_file(module_name, file))
