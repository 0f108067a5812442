"""Restarts the servers that a run has started, whenever its `Roster` asks for that."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError

from megatron_rl.inference.servers.managed import ManagedServers
from megatron_rl.inference.servers.roster import Roster
from megatron_rl.runtime.background import Handle
from megatron_rl.runtime.errors import RunError


class Restarter:
    """Restarts each server on a thread of its own, so that the run goes on meanwhile.

    A starting server allocates GPU memory. So if the servers share the trainer's GPUs, call `hold`
    before the trainer works and `allow` afterwards.

    Args:
        servers: The servers' processes.
        roster: Decides when a server is restarted, and how often.
    """

    def __init__(self, servers: ManagedServers, roster: Handle[Roster]) -> None:
        self._servers = servers
        self._roster = roster
        self._changed = threading.Condition()
        self._is_held = False
        self._is_closed = False
        self._restarts_under_way = 0
        for url in servers.urls:
            threading.Thread(target=self._keep_running, args=[url], daemon=True).start()

    def hold(self) -> None:
        """Wait for the restarts that are under way, and begin no other until `allow` is called."""
        with self._changed:
            self._is_held = True
            self._changed.wait_for(lambda: not self._restarts_under_way)

    def allow(self) -> None:
        """Let restarts begin again."""
        with self._changed:
            self._is_held = False
            self._changed.notify_all()

    def close(self) -> None:
        """Begin no further restart. Call it before the roster's background is closed."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _keep_running(self, url: str) -> None:
        # The thread ends with one of these errors when the run ends.
        with contextlib.suppress(CancelledError, RuntimeError):
            while True:
                self._roster.submit(Roster.until_down, url).result()
                with self._permission():
                    failure = self._restart(url)
                    if self._is_closed:
                        return
                    self._roster.submit(Roster.finish_restart, url, failure).result()

    def _restart(self, url: str) -> str | None:
        """Restart a server, and return the reason if it does not come up."""
        try:
            self._servers.restart(url)
        # An error that ended this thread instead would leave requests waiting for the server.
        except Exception as error:
            return str(error) if isinstance(error, RunError) else repr(error)
        return None

    @contextlib.contextmanager
    def _permission(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or not self._is_held)
            if self._is_closed:
                raise CancelledError
            self._restarts_under_way += 1
        try:
            yield
        finally:
            with self._changed:
                self._restarts_under_way -= 1
                self._changed.notify_all()
