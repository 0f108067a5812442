"""Rank 0 drives the job, and the other ranks carry out its commands.

A command is a method that all ranks must run together, because it makes collective calls. Code on
rank 0 calls it like any other method. The call is first broadcast to the other ranks, which wait
for it in `Commands.drive`, and they run the same method on their own copy of the object.

Example:
    class Counter(Commandable):
        @command
        def total(self, number):
            return sum(self.control.all_gather(number))

    counter = Counter(commands)  # on every rank
    commands.drive(lambda: print(counter.total(2)))  # the function runs only on rank 0
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from megatron_rl.parallel.control import Control
from megatron_rl.runtime.activity import note_progress, waiting
from megatron_rl.runtime.errors import PeerError

P = ParamSpec("P")
Item = TypeVar("Item")
Result = TypeVar("Result")
Target = TypeVar("Target", bound="Commandable")


class _Call(NamedTuple):
    target: int
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Commands:
    """Carries commands from rank 0 to the other ranks. Every rank creates one."""

    def __init__(self, control: Control) -> None:
        self.control = control
        self._targets: list[Commandable] = []
        self._is_in_command = False
        self._has_lost_step = False
        self._local_failure: Exception | None = None
        self._only_thread: threading.Thread | None = None

    @property
    def are_possible(self) -> bool:
        """Whether rank 0 can send a command now.

        It cannot while another command is running, or after a command has failed on some ranks
        only. The other ranks would then be waiting in a different collective.
        """
        return self.control.size == 1 or not (self._is_in_command or self._has_lost_step)

    def drive(self, program: Callable[[], Result]) -> Result:
        """Run `program` on rank 0, while the other ranks carry out its commands.

        Every rank calls this. Every rank then gets the program's result, or raises its error.
        """
        if self.control.rank != 0:
            self._serve()
            try:
                return self.control.on_rank_zero(program)
            except PeerError:
                if self._local_failure is None:
                    raise
            # The failure began on this rank, which alone has its traceback.
            self.control.shared_failure = self._local_failure
            raise self._local_failure
        with self._passing_errors_on():
            result = program()
        self.control.broadcast(None)
        return self.control.on_rank_zero(lambda: result)

    @contextlib.contextmanager
    def driving(self) -> Iterator[None]:
        """Do rank 0's part of `drive` for the length of a block. The other ranks call `drive`."""
        with self._passing_errors_on():
            yield
        self.drive(lambda: None)

    def reserve_for_this_thread(self) -> None:
        """Let only the calling thread send commands from now on, because the job is ending.

        Any other thread that then calls this or a command blocks until the process ends. So a stuck
        main thread that wakes up cannot change the weights while another thread is saving them.
        """
        self._only_thread = self._only_thread or threading.current_thread()
        self._block_other_threads()

    @contextlib.contextmanager
    def _passing_errors_on(self) -> Iterator[None]:
        """Make the other ranks leave `drive` with any error of the block, if they are listening."""
        try:
            yield
        except Exception as error:
            if self.are_possible:
                self.control.broadcast(None)
                self.control.on_rank_zero(functools.partial(_raise, error))
            raise

    def _block_other_threads(self) -> None:
        if self._only_thread not in (None, threading.current_thread()):
            threading.Event().wait()

    def _serve(self) -> None:
        while True:
            with waiting():  # Rank 0's own work is watched on rank 0.
                call: _Call | None = self.control.broadcast(None)
            if call is None:
                return
            method = getattr(type(self._targets[call.target]), call.method)
            try:
                method.on_other_ranks(self._targets[call.target], *call.arguments, **call.keywords)
            except Exception as error:
                # If every rank has raised, rank 0 decides what follows. It may still want to save.
                if error is not self.control.shared_failure:
                    raise
                if not isinstance(error, PeerError):
                    self._local_failure = self._local_failure or error

    def _register(self, target: "Commandable") -> None:
        self._targets.append(target)

    def _send(self, target: "Commandable", method: str, *arguments: Any, **keywords: Any) -> None:
        self._block_other_threads()
        assert self.control.rank == 0, f"only rank 0 may call {method}"
        assert self.are_possible, f"{method} was called while the ranks were not listening"
        with self._running():
            self.control.broadcast(_Call(self._targets.index(target), method, arguments, keywords))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Mark rank 0's part of a command, and note a failure that the other ranks do not know."""
        self._is_in_command = True
        try:
            yield
        except BaseException as error:
            self._has_lost_step |= error is not self.control.shared_failure
            raise
        finally:
            self._is_in_command = False
            note_progress()


class Commandable:
    """The base class of objects that have commands. All ranks create them in the same order."""

    def __init__(self, commands: Commands) -> None:
        self.commands = commands
        self.control = commands.control
        commands._register(self)


def command(
    method: Callable[Concatenate[Target, P], Result],
) -> Callable[Concatenate[Target, P], Result]:
    """Make a method run on every rank when rank 0 calls it.

    All ranks get the same arguments, and the caller gets rank 0's result. One command must not
    call another.
    """

    @functools.wraps(method)
    def on_rank_zero(self: Target, /, *arguments: P.args, **keywords: P.kwargs) -> Result:
        self.commands._send(self, method.__name__, *arguments, **keywords)
        with self.commands._running():
            return method(self, *arguments, **keywords)

    vars(on_rank_zero)["on_other_ranks"] = method
    return on_rank_zero


def scattering_command(
    method: Callable[[Target, Item], Result],
) -> Callable[[Target, Sequence[Item]], Result]:
    """Make a command whose caller passes one item for each data-parallel replica.

    On each rank, the method gets only the item of that rank's replica.
    """

    def scatter_and_run(self: Target, items: Sequence[Item] = ()) -> Result:
        return method(self, self.control.scatter(lambda: items))

    @functools.wraps(method)
    def on_rank_zero(self: Target, items: Sequence[Item]) -> Result:
        self.commands._send(self, method.__name__)
        with self.commands._running():
            return scatter_and_run(self, items)

    vars(on_rank_zero)["on_other_ranks"] = scatter_and_run
    return on_rank_zero


def streaming_command(
    method: Callable[Concatenate[Target, P], Iterator[Item]],
) -> Callable[Concatenate[Target, P], contextlib.AbstractContextManager[Iterator[Item]]]:
    """Make a command from a generator that all ranks run together, and that yields on rank 0.

    The caller gets a context manager, whose value is the iterator. If the caller stops early or
    fails, the remaining items are received and dropped, so that the other ranks can finish.
    """

    def on_other_ranks(self: Target, /, *arguments: P.args, **keywords: P.kwargs) -> None:
        with waiting():  # Rank 0 sets the pace, and may itself be waiting for a server.
            deque(method(self, *arguments, **keywords), maxlen=0)

    @functools.wraps(method)
    @contextlib.contextmanager
    def on_rank_zero(
        self: Target, /, *arguments: P.args, **keywords: P.kwargs
    ) -> Iterator[Iterator[Item]]:
        def receive() -> Iterator[Item]:
            with self.commands._running():
                yield None  # type: ignore[misc]
                for item in method(self, *arguments, **keywords):
                    yield item
                    note_progress()

        self.commands._send(self, method.__name__, *arguments, **keywords)
        items = receive()
        next(items)  # From here until the last item, the command counts as running.
        try:
            yield items
        except Exception:
            deque(items, maxlen=0)
            raise
        deque(items, maxlen=0)

    vars(on_rank_zero)["on_other_ranks"] = on_other_ranks
    return on_rank_zero


def _raise(error: Exception) -> None:
    raise error
