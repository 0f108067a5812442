"""Borrow objects from other processes, as proxies that pass every operation on to the real object.

A proxy for an object of a user's class is an empty instance of that very class, so that even
`type(proxy) is Wordle` holds. For that, the class is patched in the borrower's process.
"""

import asyncio
import contextlib
import functools
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Client, Connection
from typing import Any, NamedTuple

from megatron_rl.runtime.errors import CallFailed
from megatron_rl.runtime.remote import values
from megatron_rl.runtime.remote.constants import Constants
from megatron_rl.runtime.remote.containers import SharedContainers
from megatron_rl.runtime.remote.server import Handle, Loan
from megatron_rl.runtime.remote.values import Copy, Reference

# A proxy keeps its `_Link` under this name in its `__dict__`.
_LINK = "_megatron_rl_link"
_METHODS_OF_EVERY_PROXY = (
    *("__getattribute__", "__setattr__", "__delattr__"),
    *("__eq__", "__hash__"),
)


@contextlib.contextmanager
def borrow(handles: Sequence[Handle], what: str, constants: Constants) -> Iterator[list[Any]]:
    """Yield a proxy for each lent object. The proxies work until the block ends.

    Args:
        handles: What `ObjectServer.lend` returned for each object.
        what: How errors name an object, such as "an environment".
        constants: This process's constants, which stand in for the lenders' copies of them.

    Raises:
        CallFailed: An object could not be reached. This is raised at the end of the block even if
            the code in it caught the error, since that code has then computed a wrong result.
    """
    with contextlib.closing(_Connections(what)) as connections:
        borrowers = [_Borrower(handle, connections, constants) for handle in handles]
        yield [borrower.proxy_for(borrower.handle.reference) for borrower in borrowers]
        for borrower in borrowers:
            borrower.finish()
        if connections.failure is not None:
            raise connections.failure


class _Connections:
    """The connections to the lending processes. Threads that ask at once each get their own."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._idle: dict[tuple[str, int], list[Connection]] = defaultdict(list)
        self._is_closed = False
        self.failure: CallFailed | None = None

    def exchange(self, handle: Handle, message: Any) -> Any:
        if self._is_closed:
            raise self.fail("it was kept from an earlier call")
        idle = self._idle[handle.address]
        try:
            try:
                connection = idle.pop()
            except IndexError:
                connection = Client(handle.address, authkey=handle.secret)
            connection.send(message)
            answer = connection.recv()
        except (EOFError, ConnectionError):
            raise self.fail("its process has died") from None
        idle.append(connection)  # One that was interrupted would deliver an old answer next.
        return answer

    def fail(self, reason: str) -> CallFailed:
        self.failure = CallFailed(f"{self._what} could not be used: {reason}")
        return self.failure

    def close(self) -> None:
        self._is_closed = True
        for connections in self._idle.values():
            for connection in connections:
                connection.close()


class _Borrower:
    """The borrower's side of one loan.

    A list, dict, set or array is copied, so that it works with any library. Each request and each
    answer brings the other side's copies up to date.
    """

    def __init__(self, handle: Handle, connections: _Connections, constants: Constants) -> None:
        self.handle = handle
        self._name = uuid.uuid4().hex
        self._connections = connections
        self._constants = constants
        self._proxies: dict[int, Any] = {}
        self._used_constants: dict[int, Any] = {}
        self._containers = SharedContainers(False, self._identify, self._resolve)
        # Unpacking a set of proxies makes requests itself, to hash them.
        self._lock = threading.RLock()

    def proxy_for(self, reference: Reference) -> Any:
        key = reference.key
        if key not in self._proxies:
            constant = self._constants.find(reference.labels)
            if reference.is_unchanged_constant and self._constants.is_unchanged(constant):
                self._proxies[key] = self._used_constants[key] = constant
            elif reference.class_name == "coroutine":  # `asyncio.run` takes no proxy.
                self._proxies[key] = self.wait_for(key)
            else:
                proxy = self._proxies[key] = _empty_proxy(reference)
                object.__getattribute__(proxy, "__dict__")[_LINK] = _Link(self, reference, constant)
        return self._proxies[key]

    def ask(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call a method of the `Loan` in the lending process, and return its result."""
        with self._lock:
            with self._failing_as("a value cannot be sent to it"):
                request = self._containers.pack((arguments, tuple(keywords.items())))
            answer = self._exchange(method, request)
            with self._failing_as("its answer cannot be read"):
                result, error = self._containers.unpack(answer)
        if error is not None:
            raise _rebuild_error(*error)
        return result

    async def wait_for(self, key: int) -> Any:
        """Await an object in the lending process. Other requests can be made meanwhile."""
        self._send_changes()
        await asyncio.to_thread(self._exchange, Loan.wait_for, key)
        return self.ask(Loan.result_of, key)

    def is_same(self, proxy: Any, reference: Reference, other: Any) -> Any:
        """Return `proxy == other` for an object that is equal only to itself."""
        if link := _link_of(other):
            is_same_process = link.borrower.handle.address == self.handle.address
            is_same_object = is_same_process and link.reference.key == reference.key
            return is_same_object or not set(reference.labels).isdisjoint(link.reference.labels)
        if type(other).__name__ != reference.class_name:
            return NotImplemented
        answer = self.ask(Loan.is_constant, proxy, self._constants.labels_of(other))
        if answer is None:
            raise self._connections.fail(
                f"its `{reference.class_name}` cannot be compared with one from another process. "
                "Give the class an `__eq__`, use an enum, or compare in a method of the environment"
            )
        return answer

    def finish(self) -> None:
        """Send the last changes, and check that the copies of constants were valid stand-ins."""
        self._send_changes()
        used = self._used_constants
        is_unchanged_here = all(map(self._constants.is_unchanged, used.values()))
        if used and not (is_unchanged_here and self.ask(Loan.are_unchanged, *used)):
            raise self._connections.fail(
                "the call changed an object that a global variable holds, and processes do not "
                "share those. Create or copy that object in `reset`"
            )

    def _send_changes(self) -> None:
        with self._lock:
            if self._containers.changed_keys():
                self.ask(Loan.synchronize)

    def _exchange(self, method: Callable[..., Any], request: Any) -> Any:
        message = (self.handle.loan, self._name, method.__name__, request)
        answer = self._connections.exchange(self.handle, message)
        if isinstance(answer, str):
            raise self._connections.fail(answer)
        return answer

    @contextlib.contextmanager
    def _failing_as(self, reason: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Pickling runs an object's own code, which can raise anything.
            raise self._connections.fail(f"{reason} ({error!r})") from error

    def _identify(self, value: Any) -> Copy | int:
        key = self._key_of(value)
        if key is not None:
            return key

        def identify_part(part: Any) -> Copy | int | None:
            is_constant = part is not value and self._constants.labels_of(part)
            return self._identify(part) if is_constant else self._key_of(part)

        labels = self._constants.labels_of(value) if self._constants.is_unchanged(value) else ()
        return Copy(values.dumps(value, identify_part), labels)

    def _key_of(self, value: Any) -> int | None:
        link = None if type(value) in values.PLAIN_TYPES else _link_of(value)
        if link is not None and link.borrower is not self:
            raise TypeError("the value belongs to another episode")
        return None if link is None else link.reference.key

    def _resolve(self, sent: Copy | Reference) -> Any:
        return values.loads(sent.pickled) if isinstance(sent, Copy) else self.proxy_for(sent)


class _Link(NamedTuple):
    """What ties a proxy to the real object."""

    borrower: _Borrower
    reference: Reference
    constant: Any
    """This is the borrower's copy of the object, if that is a function or a changed constant."""


def _link_of(value: Any) -> _Link | None:
    """Return a proxy's link, or None for any other object."""
    try:
        return object.__getattribute__(value, "__dict__").get(_LINK)
    except AttributeError:
        return None


def _empty_proxy(reference: Reference) -> Any:
    """Create a proxy of the object's own class if possible, and else of one with the same name."""
    if reference.pickled_class is not None:
        cls = values.loads(reference.pickled_class)
        # A class with `__slots__` has no room for a link, and a `dict`'s subclass cannot be empty.
        if cls.__dictoffset__:
            with contextlib.suppress(TypeError):
                proxy = object.__new__(cls)
                _patch(cls, reference.special_methods)
                return proxy
    return _proxy_class(reference.class_name, reference.special_methods)()


@functools.cache
def _proxy_class(name: str, special_methods: tuple[str, ...]) -> type:
    cls = type(name, (), {})
    _patch(cls, special_methods)
    return cls


def _patch(cls: type, special_methods: Sequence[str]) -> None:
    """Make a class pass on the operations on its proxies. Its other instances work as before."""
    finalizer = ["__del__"] if hasattr(cls, "__del__") else []
    for name in [*_METHODS_OF_EVERY_PROXY, *special_methods, *finalizer]:
        original = getattr(cls, name, None)
        is_unhashable = name == "__hash__" and original is None
        if not (is_unhashable or hasattr(vars(cls).get(name), _LINK)):
            type.__setattr__(cls, name, _dispatcher(name, original))


def _dispatcher(name: str, original: Any) -> Callable[..., Any]:
    def dispatch(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        link = _link_of(self)
        if link is None:
            return original(self, *arguments, **keywords)
        if name == "__del__":  # The real object outlives its proxy.
            return None
        if name == "__getattribute__":
            return link.borrower.ask(Loan.read_attribute, self, *arguments)
        if name == "__eq__" and name not in link.reference.special_methods:
            return link.borrower.is_same(self, link.reference, *arguments)
        if name == "__hash__" and name not in link.reference.special_methods:
            return link.reference.key if link.constant is None else hash(link.constant)
        cls: type = type(self)
        if name == "__hash__" and values.is_users_class(cls):
            return original(self)  # A string's hash differs between processes.
        if name == "__await__":
            return link.borrower.wait_for(link.reference.key).__await__()
        return link.borrower.ask(Loan.call_special, self, name, *arguments, **keywords)

    setattr(dispatch, _LINK, True)
    return dispatch


def _rebuild_error(
    cls: type[Exception], arguments: tuple[Any, ...], attributes: Any, stack: str
) -> Exception:
    """Copy an exception without calling its constructor, which may take other arguments."""
    error = cls.__new__(cls, *arguments)
    error.args = arguments
    vars(error).update(attributes)
    if stack:
        error.add_note(f"In the object's own process, this was raised at:\n{stack.rstrip()}")
    return error
