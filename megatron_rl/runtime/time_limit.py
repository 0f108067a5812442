"""The time limit on users' code that runs in one of our own processes.

Filters, advantage functions and losses run there. Rewards, environments and agents have processes
of their own, which can simply be killed.
"""

import contextlib
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

from megatron_rl.runtime.activity import ThreadActivity, waiting
from megatron_rl.runtime.deadlines import Deadline
from megatron_rl.runtime.ending import end_process
from megatron_rl.runtime.errors import RunError

# Users' code has its own uses for SIGALRM.
_SIGNAL = signal.SIGVTALRM
# After its time is up, users' code has this long to let the interruption through. Code that holds
# the GIL is interrupted only once a second, so this must span several of those chances.
GRACE_SECONDS = 4.0
# However short the limit on a call, importing torch from a shared disk takes its time.
LEAST_SECONDS_TO_IMPORT = 30.0


class StallPolicy(NamedTuple):
    """The rule by which a process deals with a call of users' code that does not return."""

    seconds: float
    """The value of `train.stall_timeout`. No call may take longer than this."""
    give_up: Callable[[str, str], None]
    """Ends the job, given the cause and the stack, when a call ignores its interruption."""


def _end_this_process(cause: str, stack: str) -> None:
    end_process(f"{stack}error: {cause}", RunError.exit_status)


_policies = [StallPolicy(float("inf"), _end_this_process)]


@contextlib.contextmanager
def stall_policy(policy: StallPolicy) -> Iterator[None]:
    """Apply a policy to every `time_limit` of this process, until the block ends."""
    _policies.append(policy)
    try:
        yield
    finally:
        _policies.remove(policy)


@contextlib.contextmanager
def time_limit(seconds: float | None, what: str) -> Iterator[None]:
    """Limit one call of users' code to `seconds`, or to `train.stall_timeout` if that is less.

    When the time is up, the call is interrupted. A call that swallows the interruption, as a retry
    loop with a bare `except` does, ends the whole job a few seconds later.

    Args:
        seconds: The value of `rollout.hook_timeout`. None means no limit, for built-in functions.
        what: How the error names the code, such as "the filter `my_filter`".

    Raises:
        RunError: The time ran out. The message shows where the call was.
    """
    if seconds is None:
        yield
        return
    stall_seconds = _policies[-1].seconds
    setting = "rollout.hook_timeout" if seconds <= stall_seconds else "train.stall_timeout"
    with _interrupting(min(seconds, stall_seconds), what, setting):
        yield


@contextlib.contextmanager
def import_time_limit(seconds: float | None, what: str) -> Iterator[None]:
    """Limit an import of users' code as `time_limit` does, but allow it at least 30 seconds."""
    if seconds is None:
        yield
        return
    with _interrupting(max(seconds, LEAST_SECONDS_TO_IMPORT), what, "rollout.hook_timeout"):
        yield


class _Overdue(KeyboardInterrupt):
    """The interruption. It is no `Exception`, so that most retry loops let it through."""


@contextlib.contextmanager
def _interrupting(seconds: float, what: str, setting: str) -> Iterator[None]:
    cause = f"{what} was ended after {seconds:g} s ({setting})"
    thread = threading.current_thread()
    give_up = _policies[-1].give_up
    last_resort = Deadline(
        seconds + GRACE_SECONDS, lambda: give_up(cause, ThreadActivity(thread).stack())
    )
    # Python runs signal handlers on the main thread only, so no other thread can be interrupted.
    is_main = thread is threading.main_thread()
    try:
        with waiting(), last_resort, _alarm(seconds) if is_main else contextlib.nullcontext():
            yield
    except _Overdue as overdue:
        stack = "".join(traceback.format_tb(overdue.__traceback__, limit=-8)[:-1])
        raise RunError(stack + cause) from None


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Raise `_Overdue` on the main thread if the block takes longer than this."""
    main_thread = threading.get_ident()
    cpu_seconds_at_start = time.thread_time()
    lock = threading.Lock()
    is_open = True

    def send_signal() -> None:
        with lock:  # Once the handler is removed, the signal would kill the process.
            if is_open:
                signal.pthread_kill(main_thread, _SIGNAL)

    def interrupt(*_: object) -> None:
        nonlocal is_open
        is_late = deadline.has_expired or time.thread_time() - cpu_seconds_at_start > seconds
        if is_open and is_late:
            is_open = False  # A second interruption would land in the clean-up of the first.
            raise _Overdue

    deadline = Deadline(seconds, send_signal)
    earlier_handler = signal.signal(_SIGNAL, interrupt)
    try:
        # A regular expression holds the GIL, which stops the deadline's thread. The kernel's timer
        # of CPU time sends the same signal without needing the GIL.
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 1.0)
        with deadline:
            yield
    finally:
        is_open = False
        with lock:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            # Ignoring the signal discards one that is still pending.
            signal.signal(_SIGNAL, signal.SIG_IGN)
            signal.signal(_SIGNAL, earlier_handler)
