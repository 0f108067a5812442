"""A small process that ends its parent when no Python thread of the parent can run any more.

Native code that never releases the GIL stops every thread that could notice the stall. Other ranks
would notice it, but a job on one rank has none. This file is also the sentinel's main program, so
it imports nothing from the package.
"""

import contextlib
import faulthandler
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

_PRINT_STACKS = signal.SIGUSR2
_STDERR = 2


@contextlib.contextmanager
def sentinel(tick_seconds: float, ticks: int, cause: str) -> Iterator[Callable[[], None]]:
    """Start a sentinel for this process, which lasts until the block ends.

    Args:
        tick_seconds: How often this process promises to send a heartbeat.
        ticks: After this many ticks without one, the sentinel prints this process's stacks and
            `cause`, and kills it.
        cause: The error message.

    Yields:
        The function that sends a heartbeat.
    """
    arguments = map(str, (os.getpid(), tick_seconds, ticks, cause))
    # In its own process group it gets no Ctrl-C. It sees for itself when its parent is suspended.
    process = subprocess.Popen(
        [sys.executable, "-P", __file__, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        process_group=0,
    )
    faulthandler.register(_PRINT_STACKS, _STDERR)

    def send_heartbeat() -> None:
        assert process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # The sentinel has ended.
            process.stdin.write(b".")

    with process:
        try:
            yield send_heartbeat
        finally:
            process.kill()
            faulthandler.unregister(_PRINT_STACKS)


def _watch(parent: int, tick_seconds: float, ticks: int, cause: str) -> None:
    silent_ticks = 0
    while silent_ticks < ticks:
        has_input, _, _ = select.select([sys.stdin], [], [], tick_seconds)
        if os.getppid() != parent or (has_input and not os.read(0, 1024)):
            return
        silent_ticks = 0 if has_input or _is_suspended(parent) else silent_ticks + 1
    os.kill(parent, _PRINT_STACKS)
    time.sleep(0.5)  # The stacks come first, so that the cause is the last line.
    # Writing blocks if the output goes to a full pipe or to a disk that hangs.
    message = f"error: {cause}\n".encode()
    writing = threading.Thread(target=os.write, args=(_STDERR, message), daemon=True)
    writing.start()
    writing.join(5)
    os.kill(parent, signal.SIGKILL)


def _is_suspended(pid: int) -> bool:
    import psutil  # Most sentinels never get here, and start faster without it.

    return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


if __name__ == "__main__":
    # A scheduler sends these to every process of a job, to ask the trainer to save and stop.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _watch(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
