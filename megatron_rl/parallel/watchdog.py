"""Ends a job in which a rank has frozen or failed alone, and says which, and where it was.

The ranks talk through the job's store, since a collective is just what they would be stuck in.
"""

import contextlib
import json
import math
import os
import sys
import threading
import traceback
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from torch.distributed import distributed_c10d

from megatron_rl.parallel.control import Control, describe_failure
from megatron_rl.runtime.ending import end_process, is_lost_peer
from megatron_rl.runtime.errors import PeerError

LONGEST_TICK_SECONDS, STACK_FRAMES = 5.0, 6
# A failed rank's exit ends the others' waits. They end themselves if it has not come by then.
TICKS_AFTER_A_FAILURE = 3


class _Beat(NamedTuple):
    count: int  # type: ignore[assignment]
    moves: int
    """Rises while the rank gets on, or waits for something that has a limit of its own."""
    stack: str
    has_left: bool = False


class Watchdog:
    """Rank 0 watches all the others, and they watch it. Time is counted in ticks of a thread,
    so a job that was suspended as a whole is not blamed for it.
    """

    def __init__(self, control: Control, seconds: float) -> None:
        self._control, self._seconds = control, seconds
        self._tick = min(seconds / 10, LONGEST_TICK_SECONDS)
        self._watched = range(1, control.size) if control.rank == 0 else range(1)
        self._thread, self._in_lockstep = threading.get_ident(), False
        self._beats = dict.fromkeys(range(control.size), _Beat(0, 0, ""))
        self._failure: tuple[str, int] | None = None
        self._has_left, self._exchanges = threading.Event(), 0

    def __enter__(self) -> Self:
        if self._control.size > 1:
            self._prefix = self._control.on_rank_zero(lambda: f"megatron_rl/{uuid.uuid4().hex}/")
            self._store: Any = distributed_c10d._get_default_store()
            self._control.on_all_ranks(lambda: self._publish(self._store, _Beat(0, 0, "")))
            # Two threads, since a call to the store waits for ever if its host has frozen.
            self._exchanging = threading.Thread(target=self._exchange, daemon=True)
            self._exchanging.start()
            threading.Thread(target=self._judge, daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """A rank that fails alone leaves word, and those that then lose it raise its error."""
        if self._control.size == 1:
            return
        self._has_left.set()
        self._exchanging.join(self._tick)
        is_echo = error is not None and is_lost_peer(error)
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            self._publish(self._store, _Beat(0, 0, "", has_left=True))
            if is_echo:
                self._read_failure(self._store)
            elif isinstance(error, Exception) and error is not self._control.shared_failure:
                self._leave_word(describe_failure(error, self._control.rank))
        if is_echo and self._failure:
            raise PeerError(*self._failure) from error

    @contextlib.contextmanager
    def lockstep(self) -> Iterator[None]:
        """For work in which the ranks wait for nothing but one another."""
        self._in_lockstep = True
        try:
            yield
        finally:
            self._in_lockstep = False

    def _exchange(self) -> None:
        rank, last_place = self._control.rank, None
        with contextlib.suppress(RuntimeError):
            store = self._store.clone()  # the main thread may be waiting on its own connection
            while not self._has_left.wait(self._tick):
                frame, own = sys._current_frames()[self._thread], self._beats[rank]
                place = id(frame), frame.f_lasti
                has_moved, last_place = place != last_place or not self._in_lockstep, place
                stack = "".join(traceback.format_stack(frame, STACK_FRAMES))
                del frame  # or its tensors would live on
                self._beats[rank] = _Beat(own.count + 1, own.moves + has_moved, stack)
                self._publish(store, self._beats[rank])
                found = store.multi_get([f"{self._prefix}{each}" for each in self._watched])
                for each, beat in zip(self._watched, found, strict=True):
                    self._beats[each] = _Beat(*json.loads(beat))
                self._read_failure(store)
                self._exchanges += 1

    def _judge(self) -> None:
        limit, before = math.ceil(self._seconds / self._tick), dict(self._beats)
        silent, still, failed = Counter[int](), 0, 0
        # torchrun hosts the store itself, and Ctrl-Z stops only it. Otherwise rank 0 is the host.
        host_is_no_rank, exchanges = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True", 0
        while not self._has_left.wait(self._tick):
            if self._failure:
                if (failed := failed + 1) > TICKS_AFTER_A_FAILURE:
                    end_process(f"error: {self._failure[0]}", self._failure[1], is_echo=True)
                continue
            if host_is_no_rank and exchanges == self._exchanges:
                continue
            exchanges = self._exchanges
            now = dict(self._beats)
            for rank in self._watched:
                is_silent = now[rank].count == before[rank].count and not now[rank].has_left
                silent[rank] = silent[rank] + 1 if is_silent else 0
                if silent[rank] >= limit:
                    self._end(f"rank {rank} has given no sign of life", {now[rank].stack: [rank]})
            still = still + 1 if all(now[r].moves == before[r].moves for r in now) else 0
            # A little later, so that a frozen rank is named as such.
            if still >= limit + 3 and self._control.rank == 0:
                places: dict[str, list[int]] = {}
                for rank, beat in now.items():
                    places.setdefault(beat.stack, []).append(rank)
                self._end("no rank has moved", places)
            before = now

    def _end(self, what: str, places: dict[str, list[int]]) -> None:
        """The places with the fewest ranks come last: those are the ones that are waited for."""
        stacks = [
            f"rank {', '.join(map(str, ranks[:8]))}{', ...' * (len(ranks) > 8)} "
            f"was last at:\n{stack}"
            for stack, ranks in sorted(places.items(), key=lambda each: -len(each[1]))
        ]
        cause = f"{what} for {self._seconds:g} s (train.stall_timeout)"
        # Or the others would next blame this rank. On a thread, since the store may be frozen too.
        telling = threading.Thread(target=self._leave_word, args=[(cause, 1)], daemon=True)
        telling.start()
        telling.join(self._tick)
        end_process(f"{''.join(stacks)}error: {cause}", 1)

    def _leave_word(self, failure: tuple[str, int]) -> None:
        """The first stands."""
        with contextlib.suppress(RuntimeError):
            self._store.compare_set(self._prefix + "failure", "", json.dumps(failure))

    def _publish(self, store: Any, beat: _Beat) -> None:
        store.set(f"{self._prefix}{self._control.rank}", json.dumps(beat))

    def _read_failure(self, store: Any) -> None:
        if store.check([key := self._prefix + "failure"]):
            self._failure = tuple(json.loads(store.get(key)))
