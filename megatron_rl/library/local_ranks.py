"""The ranks that a `Trainer` starts on this machine, each in a process of its own.

The caller's process holds no model and imports no torch. So a notebook's state is left alone,
several trainers can be open at once, and an interrupt can end the ranks wherever they are.
"""

import concurrent.futures
import contextlib
import functools
import logging
import os
import socket
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future
from typing import Any

from megatron_rl.config import Config
from megatron_rl.runtime.ending import is_lost_peer
from megatron_rl.runtime.errors import PeerError
from megatron_rl.runtime.imports import without_collection
from megatron_rl.runtime.launcher import share_cores
from megatron_rl.runtime.messages import quieten_libraries
from megatron_rl.runtime.worker import Worker

LOOPBACK = "127.0.0.1"
# Once one rank has failed, the others have this long to report their errors.
SECONDS_FOR_OTHER_RANKS = 5


class LocalRanks:
    """Starts `count` ranks, and passes calls to the `Session` on rank 0."""

    def __init__(self, config: Config, count: int) -> None:
        self._timeout = config.train.stall_timeout
        self._workers: list[Worker] = []
        self._following: list[Future[None]] = []
        with self._ending_on_error():
            for rank in range(count):
                build = functools.partial(_Rank, rank, count)
                self._workers.append(Worker(f"rank {rank}", build, calls_servers=True))
            first, *others = self._workers
            port = first.call(_Rank.host_store) if others else None
            self._following = [other.submit(_Rank.follow, config, port) for other in others]
            started = first.submit(_Rank.lead, config)
            concurrent.futures.wait([started, *self._following], None, FIRST_COMPLETED)
            if not started.done() or started.exception():
                raise self._cause_of_failure(started)

    @property
    def is_open(self) -> bool:
        """Whether the ranks have been neither closed nor ended by a failure."""
        return bool(self._workers)

    def call(self, method: str, *arguments: Any) -> Any:
        """Return the result of a method of the `Session`.

        An interrupt ends the ranks, and so does an error after which they are out of step.
        """
        # This raises if an argument cannot be pickled, which leaves the ranks as they were.
        outcome = self._workers[0].submit(_Rank.call, method, arguments)
        with self._ending_on_error():
            concurrent.futures.wait([outcome, *self._following], None, FIRST_COMPLETED)
            if not (outcome.done() and (outcome.exception() is None or self._is_usable())):
                raise self._cause_of_failure(outcome)
        return outcome.result()

    def close(self) -> None:
        """Let the ranks finish in order, so that trackers are flushed, and end their processes."""
        try:
            if self._workers and self._workers[0].alive:
                self._workers[0].call(_Rank.close, timeout=self._timeout)
        finally:
            self._end()

    def _is_usable(self) -> bool:
        answer = self._workers[0].submit(_Rank.call, "is_usable", ())
        is_usable = answer.exception() is None and answer.result()
        return is_usable and not any(following.done() for following in self._following)

    def _cause_of_failure(self, outcome: Future[Any]) -> BaseException:
        """Return the error of the rank on which a failure began, given rank 0's open call."""
        everyone = [outcome, *self._following]
        concurrent.futures.wait(everyone, SECONDS_FOR_OTHER_RANKS)
        errors = [error for one in everyone if one.done() and (error := one.exception())]
        causes = [error for error in errors if not isinstance(error, PeerError)]
        return (causes or errors)[0]

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._end()
            raise

    def _end(self) -> None:
        while self._workers:
            self._workers.pop(0).close()


@contextlib.contextmanager
def _blaming_lost_peers() -> Iterator[None]:
    """Turn torch's error for a lost connection into a `PeerError`, which is never the cause."""
    try:
        yield
    except RuntimeError as error:
        if is_lost_peer(error):
            raise PeerError(f"rank {os.environ['RANK']} lost contact with another rank") from None
        raise


class _Rank:
    """The object in each rank's process."""

    def __init__(self, rank: int, count: int) -> None:
        # The caller may itself be the only rank of a launcher's job, which these ranks are not in.
        for name in [name for name in os.environ if name.startswith("TORCHELASTIC_")]:
            del os.environ[name]
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR=LOOPBACK)
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        if count > 1:
            share_cores(count)
        quieten_libraries(rank)
        if rank != 0:  # Rank 0 gives the same warnings.
            logging.getLogger("megatron_rl").handlers = [logging.NullHandler()]
        with without_collection():
            from megatron_rl.orchestrator.own_loop import session

        self._sessions = session
        self._stack = contextlib.ExitStack()

    def host_store(self) -> int:
        """Start the store through which the ranks find each other, and return its port.

        torch would listen on every interface. It shares this server instead, since it is asked for
        the same port in the same process.
        """
        from torch.distributed import TCPStore

        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        self._store = TCPStore(
            LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )
        os.environ["MASTER_PORT"] = str(port)
        return port

    @_blaming_lost_peers()
    def lead(self, config: Config) -> None:
        self._session = self._stack.enter_context(self._sessions.leading(config))

    @_blaming_lost_peers()
    def follow(self, config: Config, port: int) -> None:
        os.environ["MASTER_PORT"] = str(port)
        self._sessions.follow(config)

    @_blaming_lost_peers()
    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self._session, method)(*arguments)

    def close(self) -> None:
        self._stack.close()
