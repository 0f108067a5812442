"""A limit on users' code that runs in our own process, as filters do."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator

from megatron_rl.runtime.errors import RunError

# Not SIGALRM, which users' code has its own uses for.
_SIGNAL = signal.SIGVTALRM


class _Overdue(KeyboardInterrupt):
    """No `except Exception` in a retry loop catches it, nor does `no_exit`."""


@contextlib.contextmanager
def time_limit(seconds: float | None, what: str) -> Iterator[None]:
    """Interrupts the block, and says where it was. Only the main thread can be interrupted."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _Overdue

    before = signal.signal(_SIGNAL, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), _SIGNAL))
    timer.daemon = True
    try:
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
    except _Overdue as overdue:
        stack = "".join(traceback.format_tb(overdue.__traceback__, limit=-8)[:-1])
        raise RunError(
            f"{stack}{what} was ended after {seconds:g} s (rollout.hook_timeout)"
        ) from None
    finally:
        signal.signal(_SIGNAL, before)
