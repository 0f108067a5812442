"""A pool of identical worker processes, which grows only when calls have to wait."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from megatron_rl.runtime.worker import Worker

# The pool doubles whenever calls have been queueing for this long. A shorter queue is worked off
# sooner than a new process could start.
QUEUE_SECONDS_TO_GROW = 1.0


class WorkerPool:
    """A set of workers, each of which serves one caller at a time.

    The pool starts with one worker. A worker that has died is replaced when it is next needed.

    Args:
        start_worker: Starts one more worker.
        max_size: The most workers that the pool may have.

    Example:
        async with pool.borrow() as worker:
            await worker.ask(Grader.grade, texts, timeout=60)
    """

    def __init__(self, start_worker: Callable[[], Worker], max_size: int) -> None:
        self._start_worker = start_worker
        self._max_size = max_size
        self._size = 1
        self._free_slots = asyncio.Semaphore(self._size)
        self._idle = [start_worker()]
        self._busy: set[Worker] = set()
        self._queue_length = 0
        self._growth_timer: asyncio.TimerHandle | None = None

    @property
    def first_worker(self) -> Worker:
        """Return the worker that the pool started with, for checks before any is borrowed."""
        return self._idle[0]

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[Worker]:
        """Wait for a free worker, and reserve it for the `async with` block.

        Callers are served in the order that they arrived.
        """
        await self._wait_for_slot()
        try:
            self._idle = [worker for worker in self._idle if worker.alive]
            worker = self._idle.pop() if self._idle else self._start_worker()
            self._busy.add(worker)
            try:
                yield worker
            except asyncio.CancelledError:
                worker.close()  # Its call is still running, and would delay the next caller's.
                raise
            finally:
                self._busy.remove(worker)
                self._idle.append(worker)
        finally:
            self._free_slots.release()

    def close(self) -> None:
        """Kill all of the pool's workers."""
        for worker in [*self._idle, *self._busy]:
            worker.close()

    async def _wait_for_slot(self) -> None:
        self._queue_length += 1
        if self._growth_timer is None:
            self._schedule_growth()
        try:
            await self._free_slots.acquire()
        finally:
            self._queue_length -= 1
            if not self._queue_length and self._growth_timer is not None:
                self._growth_timer.cancel()
                self._growth_timer = None

    def _schedule_growth(self) -> None:
        loop = asyncio.get_running_loop()
        self._growth_timer = loop.call_later(QUEUE_SECONDS_TO_GROW, self._grow)

    def _grow(self) -> None:
        # While a worker is starting, the queue does not show whether the pool is too small.
        if not any(worker.is_starting for worker in self._busy):
            for _ in range(min(self._size, self._queue_length, self._max_size - self._size)):
                self._size += 1
                self._free_slots.release()
        self._schedule_growth()
