"""Tell a thread that is making progress from one that stands still.

A time limit on a whole operation would cut off a large save or a first compilation. So the limits
that `train.stall_timeout` sets count only the time in which a thread shows no sign of progress.
"""

import contextlib
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

STACK_FRAMES = 6
# Below these rates, what a process does is background noise, such as polling or a tracker's log.
LEAST_CPU_SHARE = 0.02
LEAST_BYTES_PER_SECOND = 100_000
_COMPILER_MODULES = (
    "torch._inductor.async_compile",
    "torch._inductor.codecache",
    "torch._inductor.compile_fx",
    "triton.compiler",
)

# These are counted for each thread, by its identifier.
_progress_notes = Counter[int]()
_open_waits = Counter[int]()
_open_computations = Counter[int]()
_background_writers: list["ThreadActivity"] = []


def note_progress() -> None:
    """Record that the calling thread has finished a piece of a long operation.

    Call it in a loop that spends nearly all of its time blocked on one line, such as one that
    flushes files. From outside, such a loop looks the same as a single call that never returns.
    """
    _progress_notes[threading.get_ident()] += 1


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Mark a block in which the calling thread waits for something that has its own time limit.

    Examples are a server's reply, a reward's process and rank 0's next command. However long such
    a wait takes, it does not count as a stall.
    """
    thread = threading.get_ident()
    _open_waits[thread] += 1
    try:
        yield
    finally:
        _open_waits[thread] -= 1
        note_progress()


@contextlib.contextmanager
def computing_on_cpu() -> Iterator[None]:
    """Mark a block of long native work on the CPU, whose CPU time is progress even beside a GPU."""
    thread = threading.get_ident()
    _open_computations[thread] += 1
    try:
        yield
    finally:
        _open_computations[thread] -= 1


@contextlib.contextmanager
def writing_in_background(counts_cpu_time: bool) -> Iterator[None]:
    """Have the watchdog also observe the calling thread, which writes while training goes on.

    `ThreadActivity` explains `counts_cpu_time`.
    """
    activity = ThreadActivity(threading.current_thread(), counts_cpu_time, counts_process=False)
    _background_writers.append(activity)
    try:
        yield
    finally:
        _background_writers.remove(activity)


def background_writers() -> list["ThreadActivity"]:
    """Return an observer of each thread that is now within `writing_in_background`."""
    return list(_background_writers)


def wait_for_result(future: Future[Result]) -> Result:
    """Return the result of work that has its own time limit. The wait is not a stall."""
    with waiting():
        return future.result()


class ThreadActivity:
    """Observes one thread of this process from another thread.

    Args:
        thread: The thread to observe.
        counts_cpu_time: Whether using the CPU is a sign of progress. Pass False on a GPU, where a
            thread that waits for a stuck collective spins at full speed.
        counts_process: Whether the whole process's downloading and compiling are signs of progress.
            Pass False for a thread that never waits for other threads to do its work.
    """

    def __init__(
        self, thread: threading.Thread, counts_cpu_time: bool = True, counts_process: bool = True
    ) -> None:
        import psutil  # Every worker process imports this module, and few of them get here.

        assert thread.ident is not None, "the thread must have started"
        self._ident = thread.ident
        self._native_id = thread.native_id
        self._counts_cpu_time = counts_cpu_time
        self._counts_process = counts_process
        self._process = psutil.Process()
        self._last_signs: object = None
        self._last_readings: dict[str, tuple[float, float]] = {}

    @property
    def is_waiting(self) -> bool:
        """Whether the thread is within a `waiting` block."""
        return _open_waits[self._ident] > 0

    def has_moved(self) -> bool:
        """Return whether the thread has made progress since this was last called.

        It has if it is at another instruction, has called `note_progress`, has read or written a
        file, or has computed. It also has if the process is downloading or compiling, since other
        threads and child processes do that work while this thread waits for them.
        """
        signs = (self._instruction(), _progress_notes[self._ident], self._thread_io())
        changed = signs != self._last_signs
        self._last_signs = signs
        rates = []
        compiling: set[int | None] = set()
        if self._counts_process:
            rates.append(self._rate("bytes", self._process_bytes()) > LEAST_BYTES_PER_SECOND)
            compiling = _compiling_threads()
        counts_cpu_time = self._counts_cpu_time or _open_computations[self._ident]
        computing = compiling | ({self._native_id} if counts_cpu_time else set())
        if computing:
            seconds = self._thread_cpu_seconds(computing)
            seconds += self._children_cpu_seconds() if compiling else 0
            rates.append(self._rate("cpu", seconds) > LEAST_CPU_SHARE)
        return changed or any(rates)

    def stack(self) -> str:
        """Return the innermost frames of the thread, formatted as in a traceback."""
        frame = sys._current_frames().get(self._ident)
        return "".join(traceback.format_stack(frame, STACK_FRAMES)) if frame else ""

    def _rate(self, name: str, total: float) -> float:
        """Return how fast a growing total has changed since its last reading, per second."""
        now = time.monotonic()
        earlier_time, earlier_total = self._last_readings.get(name, (now - 1, total))
        self._last_readings[name] = (now, total)
        return abs(total - earlier_total) / (now - earlier_time)

    def _instruction(self) -> tuple[int, int] | None:
        # Only the frame's id is kept. A reference would keep the frame's tensors alive.
        frame = sys._current_frames().get(self._ident)
        return (id(frame), frame.f_lasti) if frame else None

    def _thread_io(self) -> str:
        """Return Linux's counters of the thread's reads and writes, or "" on other systems."""
        with contextlib.suppress(OSError):
            return Path(f"/proc/self/task/{self._native_id}/io").read_text()
        return ""

    def _process_bytes(self) -> int:
        import psutil

        with contextlib.suppress(AttributeError, OSError, psutil.Error):  # This needs Linux.
            return self._process.io_counters().write_chars
        return 0

    def _thread_cpu_seconds(self, native_ids: set[int | None]) -> float:
        threads = (thread for thread in self._process.threads() if thread.id in native_ids)
        return sum(thread.user_time + thread.system_time for thread in threads)

    def _children_cpu_seconds(self) -> float:
        import psutil

        seconds = 0.0
        for process in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):  # It has just ended.
                seconds += sum(process.cpu_times()[:4])
        return seconds


def _compiling_threads() -> set[int | None]:
    """Return the native ids of the threads that are in torch's compiler.

    On a GPU, a backward pass is compiled on autograd's own thread, which Python may not know by its
    native id. Its child processes still count.
    """
    native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
    return {
        native_ids.get(ident)
        for ident, innermost in sys._current_frames().items()
        for frame, _ in traceback.walk_stack(innermost)
        if frame.f_globals.get("__name__", "").startswith(_COMPILER_MODULES)
    }
