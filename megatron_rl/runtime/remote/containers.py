"""Keep the lists, dicts, sets and arrays of two processes equal, along with how they are nested."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.runtime.remote import values


class _Shared(NamedTuple):
    """What is sent in the place of a container."""

    key: int


class SharedContainers:
    """One side's copies of the containers that a lender and a borrower have sent each other.

    A container has the same key on both sides. Each message carries the items of the containers
    that are new or have changed, and an item that is a container is sent as its key. So changes
    are made in place, and a container that is reachable in two ways stays a single object.
    The two sides must take turns: each message is unpacked before the next one is packed.

    Args:
        is_lender: Which side this is. The sides give different keys to new containers.
        identify: Says what to send for any other object, as in `values.dumps`.
        resolve: Turns what the other side's `identify` returned into an object.
    """

    def __init__(
        self, is_lender: bool, identify: Callable[[Any], Any], resolve: Callable[[Any], Any]
    ) -> None:
        self._new_keys = itertools.count(int(is_lender), 2)
        self._identify_other = identify
        self._resolve_other = resolve
        self._containers: dict[int, Any] = {}
        self._keys_by_id: dict[int, int] = {}
        self._known_items: dict[int, Any] = {}

    def changed_keys(self) -> list[int]:
        """Return the keys of the containers whose items the other side does not know."""
        return [
            key
            for key, container in self._containers.items()
            if not _are_same(_items_of(container), self._known_items[key])
        ]

    def pack(self, value: Any) -> Any:
        """Return a message with a value, and with all changes since the last message."""
        unsent = self.changed_keys()

        def identify(item: Any) -> Any:
            if type(item) not in values.MUTABLE_TYPES:
                return None if type(item) in values.PLAIN_TYPES else self._identify_other(item)
            if id(item) not in self._keys_by_id:
                unsent.append(next(self._new_keys))
                self._add(unsent[-1], item)
            return _Shared(self._keys_by_id[id(item)])

        pickled_value = values.dumps(value, identify)
        changes = []
        for key in unsent:  # This list grows as nested containers are found.
            container = self._containers[key]
            items = self._known_items[key] = _items_of(container)
            form = (container.shape, container.dtype) if type(container) is np.ndarray else ()
            changes.append((key, type(container), form, values.dumps(items, identify)))
        return pickled_value, changes

    def unpack(self, message: Any) -> Any:
        """Apply the changes in the other side's message, and return its value."""
        pickled_value, changes = message
        for key, cls, form, _ in changes:
            if key not in self._containers:
                self._add(key, cls(*form))
        # Dicts and sets come last, since the hash of an item may depend on a list.
        for key, _, _, items in sorted(changes, key=lambda change: change[1] in (dict, set)):
            _refill(self._containers[key], values.loads(items, self._resolve))
            self._known_items[key] = _items_of(self._containers[key])
        return values.loads(pickled_value, self._resolve)

    def _add(self, key: int, container: Any) -> None:
        self._containers[key] = container
        self._keys_by_id[id(container)] = key
        self._known_items[key] = _items_of(container)

    def _resolve(self, sent: Any) -> Any:
        return self._containers[sent.key] if type(sent) is _Shared else self._resolve_other(sent)


def _items_of(container: Any) -> tuple[Any, ...] | bytes:
    """Return a container's items, a dict's keys and values in turn, or an array's bytes."""
    if type(container) is dict:
        return tuple(itertools.chain.from_iterable(container.items()))
    if type(container) is np.ndarray:
        return tuple(container.flat) if container.dtype.hasobject else container.tobytes()
    return tuple(container)


def _are_same(items: Any, others: Any) -> bool:
    """Compare two results of `_items_of`. Using `==` on items would run users' code."""
    if isinstance(items, bytes):
        return items == others
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _refill(container: Any, items: Any) -> None:
    """Replace a container's contents with a result of `_items_of`, in place."""
    if isinstance(items, bytes):
        container[...] = np.ndarray(container.shape, container.dtype, items)
    elif type(container) is np.ndarray:
        for index, item in zip(np.ndindex(container.shape), items, strict=True):
            container[index] = item
    elif type(container) is list:
        container[:] = items
    else:
        # Hashing a proxy sends a message, which must not find the container half filled.
        is_set = type(container) is set
        contents = set(items) if is_set else dict(zip(items[::2], items[1::2], strict=True))
        container.clear()
        container.update(contents)
