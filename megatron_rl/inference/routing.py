"""Load balancing of sampling requests over servers, or over replicas of the embedded engine.

A *target* is one server or one replica. Requests that share a prefix are sent to the same target
where possible, so that they find the prefix in its KV cache.
"""

import asyncio
import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Target = TypeVar("Target", bound=Hashable)


@dataclass
class Affinity:
    """A note of which server or replica has cached an episode's history, or a group's prompt.

    The caller passes the same object with every request of an episode, and `Router` fills it in.
    """

    group: "Affinity | None" = None
    """An episode's affinity refers here to the affinity of its group, which shares its prompt."""
    target: Any = None
    """The router stores here the server or replica that it chose last."""


class Router(Generic[Target]):
    """A load balancer that keeps requests with a common prefix on one server or replica.

    An episode stays on the target of its previous request. A new episode goes to its group's
    target, unless that target has its fair share of the requests already. It then goes to the
    least busy target.

    Args:
        targets: The number of servers or replicas.
        concurrency: The largest number of requests that one target gets at a time.
    """

    def __init__(self, targets: int, concurrency: int) -> None:
        # Requests beyond this number wait unassigned, and so go to the target that is free first.
        self._all_slots = asyncio.Semaphore(targets * concurrency)
        self._slots: dict[Target, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(concurrency)
        )
        self._queues: dict[Target, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._load: Counter[Target] = Counter()
        self._open_requests = 0

    @contextlib.asynccontextmanager
    async def acquire(
        self, affinity: Affinity, usable: Callable[[], Awaitable[Sequence[Target]]]
    ) -> AsyncIterator[Target]:
        """Choose a server or replica for a request, and hold one of its slots during the block.

        Args:
            affinity: The episode's affinity, in which the choice is recorded.
            usable: Returns the targets that can take requests now. It must return at least one.

        Yields:
            The chosen target, once it has a free slot.
        """
        async with self._all_slots:
            self._open_requests += 1
            try:
                # Yield to the loop, so that the fair share counts all requests that came together.
                await asyncio.sleep(0)
                target = self._choose(affinity, await usable())
                affinity.target = target
                self._load[target] += 1
                try:
                    # Only one request at a time waits for a slot, so `next_slot` can overtake.
                    async with self._queues[target]:
                        await self._slots[target].acquire()
                    try:
                        yield target
                    finally:
                        self._slots[target].release()
                finally:
                    self._load[target] -= 1
            finally:
                self._open_requests -= 1

    def next_slot(self, target: Target) -> contextlib.AbstractAsyncContextManager[None]:
        """Hold one of a target's slots, ahead of all but the first of the waiting requests."""
        return self._slots[target]

    def _choose(self, affinity: Affinity, usable: Sequence[Target]) -> Target:
        if affinity.target in usable:
            return affinity.target
        group = affinity.group or Affinity()
        fair_share = math.ceil(self._open_requests / len(usable))
        if group.target not in usable or self._load[group.target] >= fair_share:
            group.target = min(usable, key=self._load.__getitem__)
        return group.target
