"""Lend objects of this process to other processes, and run what their proxies ask for."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import itertools
import secrets
import socket
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from megatron_rl.runtime.errors import CallFailed
from megatron_rl.runtime.remote import values
from megatron_rl.runtime.remote.constants import Constants
from megatron_rl.runtime.remote.containers import SharedContainers
from megatron_rl.runtime.remote.values import Copy, Reference

_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
# Python looks these methods up on an object's class, so a proxy's class must have them too.
_SPECIAL_METHODS = tuple(
    f"__{name}__"
    for name in (
        *("call", "repr", "str", "format", "bytes", "fspath", "hash", "bool", "dir"),
        *("eq", "ne", "lt", "le", "gt", "ge", "int", "float", "index", "round", "abs", "neg"),
        *("len", "contains", "getitem", "setitem", "delitem", "iter", "next", "reversed", "invert"),
        *("enter", "exit", "await", "aiter", "anext", "aenter", "aexit"),
        *(prefix + operator for operator in _OPERATORS for prefix in ("", "r", "i")),
    )
)

Runner = Callable[[Callable[[], Any]], Awaitable[Any]]


@dataclass(frozen=True)
class Handle:
    """All that another process needs to reach a lent object. Pass it to `proxies.borrow`."""

    address: tuple[str, int]
    """This is the loopback address of the process that lends the object."""
    secret: bytes = field(repr=False)
    """A borrower must prove that it knows this secret, before anything it sends is unpickled."""
    loan: int
    """This number identifies the loan."""
    reference: Reference
    """The reference describes the lent object."""


class Loan:
    """A lent object, together with the objects that one borrower has reached through it."""

    def __init__(self, lent: Any, constants: Constants) -> None:
        self._lent = lent
        self._constants = constants
        self._objects: dict[int, Any] = {id(lent): lent}
        self._awaited: dict[int, tuple[Any, Exception | None]] = {}
        self._containers = SharedContainers(True, self._identify, self._resolve)

    def refer_to(self, value: Any) -> Reference:
        """Keep an object for the rest of the loan, and return a reference to it."""
        self._objects[id(value)] = value
        cls: type = type(value)
        is_lent = value is self._lent
        # A function must run here, where its global variables are.
        stays_here = is_lent or inspect.isfunction(value)
        return Reference(
            id(value),
            cls.__name__,
            _special_methods_of(cls),
            values.dumps(cls) if is_lent or values.is_users_class(cls) else None,
            self._constants.labels_of(value),
            not stays_here and self._constants.is_unchanged(value),
        )

    def answer(self, method: str, request: Any) -> Any:
        """Call one of the methods below, and return a message with its result or its error."""
        arguments, keywords = self._containers.unpack(request)
        outcome: tuple[Any, Any]
        try:
            outcome = getattr(self, method)(*arguments, **dict(keywords)), None
        except Exception as error:
            stack = "".join(traceback.format_tb(error.__traceback__)[2:])
            outcome = None, (type(error), error.args, tuple(vars(error).items()), stack)
        return self._containers.pack(outcome)

    def call_special(self, target: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a method such as `__len__` as Python does, by looking it up on the class."""
        return getattr(type(target), name)(target, *arguments, **keywords)

    def read_attribute(self, target: Any, name: str) -> Any:
        """Return an attribute of an object."""
        return getattr(target, name)

    def is_constant(self, target: Any, labels: tuple[str, ...]) -> bool | None:
        """Return whether an object is the constant with these labels, or None if none has them."""
        constant = self._constants.find(labels)
        return None if constant is None else constant is target

    def are_unchanged(self, *keys: int) -> bool:
        """Return whether the constants with these keys still have their initial states."""
        return all(self._constants.is_unchanged(self._objects[key]) for key in keys)

    def synchronize(self) -> None:
        """Do nothing. Like any request, this one brings the shared containers up to date."""

    async def wait_for(self, key: int) -> None:
        """Await an object on this process's event loop, and keep the outcome for `result_of`."""
        try:
            self._awaited[key] = await self._objects[key], None
        except Exception as error:
            self._awaited[key] = None, error

    def result_of(self, key: int) -> Any:
        """Return what `wait_for` got from an object, or raise what that raised."""
        result, error = self._awaited[key]
        if error is not None:
            raise error
        return result

    def _identify(self, value: Any) -> Copy | Reference:
        return Copy(values.dumps(value)) if values.is_copied_whole(value) else self.refer_to(value)

    def _resolve(self, sent: Copy | int) -> Any:
        if isinstance(sent, int):
            return self._objects[sent]
        constant = self._constants.find(sent.labels)
        return values.loads(sent.pickled, self._resolve) if constant is None else constant


class ObjectServer:
    """A server on loopback through which other processes use objects of this one.

    Create it within a coroutine. Requests are answered on that coroutine's event loop.

    Args:
        run: Calls a plain or `async` function where the objects may be used, with a time limit.
    """

    def __init__(self, run: Runner) -> None:
        self._run = run
        self._loop = asyncio.get_running_loop()
        self._secret = secrets.token_bytes(32)
        # Each borrower of an object gets a separate `Loan`, under a name that the borrower picks.
        self._loans: dict[int, defaultdict[str, Loan]] = {}
        self._numbers = itertools.count()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(True)  # Users' code may have set a default timeout for sockets.
        self._context = contextvars.copy_context()
        threading.Thread(target=self._accept_borrowers, daemon=True).start()

    def lend(self, lent: Any, constants: Constants) -> Handle:
        """Make an object available to other processes, until `take_back` is called."""
        number = next(self._numbers)
        self._loans[number] = defaultdict(lambda: Loan(lent, constants))
        reference = Loan(lent, constants).refer_to(lent)
        return Handle(self._listener.getsockname(), self._secret, number, reference)

    def take_back(self, handle: Handle) -> None:
        """End a loan. Its proxies then raise errors, and cannot see the object's later states."""
        del self._loans[handle.loan]

    def _accept_borrowers(self) -> None:
        while True:
            client, _ = self._listener.accept()
            client.setblocking(True)
            connection = Connection(client.detach())
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        with connection, contextlib.suppress(EOFError, OSError, AuthenticationError):
            deliver_challenge(connection, self._secret)
            answer_challenge(connection, self._secret)
            while True:
                answer = self._answer(*connection.recv())
                future = self._context.copy().run(
                    asyncio.run_coroutine_threadsafe, answer, self._loop
                )
                connection.send(future.result())

    async def _answer(self, number: int, borrower: str, method: str, request: Any) -> Any:
        """Return the loan's answer, or else our own failure as text."""
        try:
            if number not in self._loans:
                raise CallFailed("its episode has already been scored")
            loan = self._loans[number][borrower]
            if method == Loan.wait_for.__name__:
                return await self._run(functools.partial(loan.wait_for, request))
            return await self._run(functools.partial(loan.answer, method, request))
        except Exception as error:
            return str(error if isinstance(error, CallFailed) else CallFailed.from_exception(error))


@functools.cache
def _special_methods_of(cls: type) -> tuple[str, ...]:
    """Return the special methods that a class has, other than those it gets from `object`."""
    defined: dict[str, Any] = {}
    for base in reversed(cls.__mro__[:-1]):
        defined |= vars(base)
    return tuple(name for name in _SPECIAL_METHODS if defined.get(name) is not None)
