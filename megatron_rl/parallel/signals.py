"""Turn signals that would kill a rank into a request to stop after the current step."""

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any

from megatron_rl.parallel.commands import Commandable, Commands, command


class StopSignals(Commandable):
    """Catches SIGTERM, SIGUSR1, SIGINT and SIGHUP on every rank, from `listen` until `close`."""

    def __init__(self, commands: Commands) -> None:
        super().__init__(commands)
        self._received: str | None = None
        self._earlier_handlers: dict[int, Any] = {}

    @command
    def listen(self) -> None:
        """Start catching the signals. Before this, they end the process as usual."""
        if threading.current_thread() is not threading.main_thread():
            return
        numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            self._earlier_handlers[number] = signal.signal(number, self._on_signal)

    @command
    def received(self) -> str | None:
        """Return the name of a signal that any rank has received, or None."""
        # A signal may reach only one rank, such as when one node is drained.
        return next(filter(None, self.control.gather(self._received)), None)

    def close(self) -> None:
        """Put this rank's earlier signal handlers back."""
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self._received = signal.Signals(number).name
        if number != signal.SIGINT:
            return
        if self.control.rank == 0:
            with contextlib.suppress(OSError):
                os.write(2, b"stopping after this step\n")
        # A second Ctrl-C stops at once. That is only safe on one rank, because under torchrun a
        # single Ctrl-C can arrive twice.
        if self.control.size == 1:
            signal.signal(number, signal.default_int_handler)
