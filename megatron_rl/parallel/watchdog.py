"""End a job that has stopped making progress, and say where it stood.

The watchdog runs on every rank for the whole job, so every engine command and all of rank 0's own
work are under the one limit `train.stall_timeout`. It ends the job in these cases:

- No rank has made progress for that long, and some rank is not in a wait with its own time limit.
- A checkpoint is being written in the background, and no rank's writer has moved for that long.
- A rank is frozen, so that not even its watchdog runs.
- A rank has failed alone, and the others would wait for it in a collective.

The ranks talk through the job's store, since a collective is just what they would be stuck in.
"""

import contextlib
import json
import math
import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch.distributed import distributed_c10d

from megatron_rl.parallel.control import Control, describe_failure
from megatron_rl.runtime.activity import ThreadActivity, background_writers
from megatron_rl.runtime.ending import end_process, is_lost_peer
from megatron_rl.runtime.errors import PeerError, RunError
from megatron_rl.runtime.sentinel import sentinel
from megatron_rl.runtime.time_limit import StallPolicy, stall_policy

TICKS_PER_TIMEOUT = 10
LONGEST_TICK_SECONDS = 5.0
# A heartbeat can take this long to reach another rank and to be judged there.
TICKS_OF_DELAY = 3


class _Heartbeat(NamedTuple):
    """The report of its progress that each rank's watchdog writes to the job's store regularly."""

    number: int = 0
    moves: int = 0
    """This rises at every tick in which the rank has made progress."""
    is_waiting: bool = False
    stack: str = ""
    writer_moves: int = 0
    """This counts the progress of a checkpoint's writer alone, which `moves` includes."""
    writer_stack: str = ""
    """This is empty unless the rank is writing a checkpoint."""
    has_left: bool = False


class Watchdog:
    """Watches the thread that enters it. Entering it is a collective.

    Rank 0 watches all the other ranks, and they watch rank 0. Time is counted in a thread's ticks,
    so a job that was suspended as a whole does not time out when it resumes.

    Args:
        control: The job's ranks.
        seconds: The value of `train.stall_timeout`.
    """

    def __init__(self, control: Control, seconds: float) -> None:
        self.rescue: Callable[[], None] | None = None
        """Rank 0 calls this on a new thread before it ends a stalled job, to save what it can."""
        self.stall_policy = StallPolicy(seconds, self._give_up_on_call)
        """This lets other time limits in the process end the job in the same way."""
        self._control = control
        self._seconds = seconds
        self._tick = min(seconds / TICKS_PER_TIMEOUT, LONGEST_TICK_SECONDS)
        self._limit = math.ceil(seconds / self._tick)
        self._watched = range(1, control.size) if control.rank == 0 else range(1)
        self._activity = _activity_of(threading.current_thread())
        self._heartbeats = dict.fromkeys(range(control.size), _Heartbeat())
        self._failure: tuple[str, int] | None = None
        self._has_left = threading.Event()
        self._is_giving_up = threading.Lock()
        self._exchanges = 0
        self._still_ticks = 0
        self._still_writer_ticks = 0
        self._tell_sentinel: Callable[[], None] = lambda: None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        control = self._control
        if control.size > 1:
            self._prefix = control.on_rank_zero(lambda: f"megatron_rl/{uuid.uuid4().hex}/")
            self._store: Any = distributed_c10d._get_default_store()
            # Every rank's key must exist before any rank asks for it.
            control.on_all_ranks(lambda: self._publish(self._store, _Heartbeat()))
        if control.rank == 0:
            cause = self._after_timeout("rank 0 has been in native code that holds the GIL")
            # The sentinel cannot save the run, so every other limit gets to act first.
            ticks = self._limit + TICKS_OF_DELAY * (2 if control.size > 1 else 1)
            self._tell_sentinel = self._stack.enter_context(sentinel(self._tick, ticks, cause))
        self._stack.enter_context(stall_policy(self.stall_policy))
        # There are two threads, since a call to the store waits for ever if its host has frozen.
        self._exchanging = threading.Thread(target=self._exchange, daemon=True)
        self._exchanging.start()
        threading.Thread(target=self._judge, daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Publish this rank's error if it failed alone, or raise that of a rank that did."""
        self._has_left.set()
        self._stack.close()
        if self._control.size == 1:
            return
        self._exchanging.join(self._tick)
        has_lost_peer = error is not None and is_lost_peer(error)
        with contextlib.suppress(RuntimeError):  # The store has gone with its host.
            self._publish(self._store, _Heartbeat(is_waiting=True, has_left=True))
            if has_lost_peer:
                self._read_failure(self._store)
            elif isinstance(error, Exception) and error is not self._control.shared_failure:
                self._publish_failure(describe_failure(error, self._control.rank))
        if has_lost_peer and self._failure:
            raise PeerError(*self._failure) from error

    def _exchange(self) -> None:
        """At every tick, publish this rank's heartbeat and fetch those that it watches."""
        rank = self._control.rank
        with contextlib.suppress(RuntimeError):  # The store has gone with its host.
            # The main thread may be waiting on the store's first connection.
            store = self._store.clone() if self._control.size > 1 else None
            while not self._has_left.wait(self._tick):
                heartbeat = self._observe(self._heartbeats[rank])
                self._heartbeats[rank] = heartbeat
                if store is not None:
                    self._publish(store, heartbeat)
                    keys = [f"{self._prefix}{other}" for other in self._watched]
                    for other, text in zip(self._watched, store.multi_get(keys), strict=True):
                        self._heartbeats[other] = _Heartbeat(*json.loads(text))
                    self._read_failure(store)
                self._exchanges += 1

    def _observe(self, last: _Heartbeat) -> _Heartbeat:
        """Return this rank's next heartbeat."""
        activity = self._activity
        writers = background_writers()
        moving_writers = sum(writer.has_moved() for writer in writers)
        return _Heartbeat(
            number=last.number + 1,
            moves=last.moves + activity.has_moved() + moving_writers,
            is_waiting=activity.is_waiting,
            stack=activity.stack(),
            writer_moves=last.writer_moves + moving_writers,
            writer_stack="".join(writer.stack() for writer in writers),
        )

    def _judge(self) -> None:
        """At every tick, compare the heartbeats with the last ones, and end the job if need be."""
        previous = dict(self._heartbeats)
        silent_ticks = Counter[int]()
        ticks_since_failure = 0
        exchanges = 0
        # torchrun hosts the store itself, and Ctrl-Z stops only torchrun. Then no rank is to blame.
        launcher_hosts_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        while not self._has_left.wait(self._tick):
            self._tell_sentinel()
            if self._failure:
                # The failed rank's exit normally ends this rank's collective before this does.
                ticks_since_failure += 1
                if ticks_since_failure > TICKS_OF_DELAY:
                    end_process(f"error: {self._failure[0]}", self._failure[1], is_echo=True)
                continue
            if launcher_hosts_store and exchanges == self._exchanges:
                continue
            exchanges = self._exchanges
            current = dict(self._heartbeats)
            for rank in self._watched:
                is_silent = current[rank].number == previous[rank].number
                silent_ticks[rank] = silent_ticks[rank] + 1 if is_silent else 0
                if silent_ticks[rank] >= self._limit and not current[rank].has_left:
                    cause = self._after_timeout(f"rank {rank} has given no sign of life")
                    self._end_job(cause, _describe_stacks({rank: current[rank]}))
            if self._control.rank == 0:
                self._judge_progress(previous, current)
                self._judge_writers(previous, current)
            previous = current

    def _judge_progress(
        self, previous: dict[int, _Heartbeat], current: dict[int, _Heartbeat]
    ) -> None:
        has_moved = any(current[rank].moves != previous[rank].moves for rank in current)
        all_wait = all(heartbeat.is_waiting for heartbeat in current.values())
        self._still_ticks = 0 if has_moved or all_wait else self._still_ticks + 1
        # With several ranks this comes a little later, so that a frozen rank is named as such.
        if self._still_ticks == self._limit + TICKS_OF_DELAY * (self._control.size > 1):
            arguments = (self._after_timeout("no rank has moved"), _describe_stacks(current))
            threading.Thread(target=self._give_up, args=arguments, daemon=True).start()

    def _judge_writers(
        self, previous: dict[int, _Heartbeat], current: dict[int, _Heartbeat]
    ) -> None:
        """End a job that goes on training although the write of a checkpoint stands still."""
        has_moved = any(
            current[rank].writer_moves != previous[rank].writer_moves for rank in current
        )
        is_writing = any(heartbeat.writer_stack for heartbeat in current.values())
        self._still_writer_ticks = (
            0 if has_moved or not is_writing else self._still_writer_ticks + 1
        )
        # A job in which everything stands still, or which is ending already, has another cause.
        is_training = self._still_ticks == 0 and not self._is_giving_up.locked()
        if self._still_writer_ticks >= self._limit + TICKS_OF_DELAY and is_training:
            # There is no rescue, since a newer checkpoint would have to wait for this one.
            cause = self._after_timeout("the write of a checkpoint has not moved")
            self._end_job(cause, _describe_writers(current))

    def _give_up_on_call(self, cause: str, stack: str) -> None:
        self._give_up(cause, f"rank {self._control.rank} was last at:\n{stack}")

    def _give_up(self, cause: str, stacks: str) -> None:
        """Let the rescue and any writer run while they make progress, and then end the job."""
        if not self._is_giving_up.acquire(blocking=False):
            return
        if self.rescue is not None:
            rescuer = threading.Thread(target=self.rescue, daemon=True)
            rescuer.start()
            self._activity = _activity_of(rescuer)
            self._still_ticks = 0
            patience = max(self._limit // 4, TICKS_OF_DELAY + 1)
            while rescuer.is_alive() and self._still_ticks < patience:
                rescuer.join(self._tick)
        else:
            # Only rank 0 counts these ticks, and it ends the other ranks too.
            while background_writers() and self._still_writer_ticks < self._limit:
                time.sleep(self._tick)
        self._end_job(cause, stacks)

    def _end_job(self, cause: str, stacks: str) -> NoReturn:
        if self._control.size > 1:
            # Otherwise the other ranks would blame this one. The store may be frozen too.
            failure = (cause, RunError.exit_status)
            publisher = threading.Thread(target=self._publish_failure, args=[failure], daemon=True)
            publisher.start()
            publisher.join(self._tick)
        end_process(f"{stacks}error: {cause}", RunError.exit_status)

    def _after_timeout(self, what: str) -> str:
        return f"{what} for {self._seconds:g} s (train.stall_timeout)"

    def _publish(self, store: Any, heartbeat: _Heartbeat) -> None:
        store.set(f"{self._prefix}{self._control.rank}", json.dumps(heartbeat))

    def _publish_failure(self, failure: tuple[str, int]) -> None:
        """Tell the other ranks why the job ends, unless some rank has already done so."""
        with contextlib.suppress(RuntimeError):
            self._store.compare_set(self._prefix + "failure", "", json.dumps(failure))

    def _read_failure(self, store: Any) -> None:
        key = self._prefix + "failure"
        if store.check([key]):
            self._failure = tuple(json.loads(store.get(key)))


def _activity_of(thread: threading.Thread) -> ThreadActivity:
    return ThreadActivity(thread, counts_cpu_time=not torch.cuda.is_available())


def _describe_stacks(heartbeats: dict[int, _Heartbeat]) -> str:
    """List where the ranks were. Those that the others probably wait for come last."""
    waiting = {rank: beat.stack for rank, beat in heartbeats.items() if beat.is_waiting}
    working = {rank: beat.stack for rank, beat in heartbeats.items() if not beat.is_waiting}
    return _list_stacks(waiting) + _list_stacks(working) + _describe_writers(heartbeats)


def _describe_writers(heartbeats: dict[int, _Heartbeat]) -> str:
    stacks = {rank: beat.writer_stack for rank, beat in heartbeats.items() if beat.writer_stack}
    return _list_stacks(stacks, "the checkpoint writer of rank")


def _list_stacks(stacks: dict[int, str], subject: str = "rank") -> str:
    """List each distinct stack with the ranks that have it. The rarest comes last."""
    ranks_at: dict[str, list[int]] = {}
    for rank, stack in stacks.items():
        ranks_at.setdefault(stack, []).append(rank)
    text = ""
    for stack, ranks in sorted(ranks_at.items(), key=lambda item: -len(item[1])):
        listed = ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
        text += f"{subject} {listed} was last at:\n{stack}"
    return text
