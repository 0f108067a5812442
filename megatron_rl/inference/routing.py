"""Which server, or which replica of the embedded engine, a request goes to."""

import asyncio
import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Place = TypeVar("Place", bound=Hashable)


@dataclass
class Affinity:
    """Where an episode's history, or a group's prompt, lies in a cache."""

    group: "Affinity | None" = None
    """For an episode: its group's."""
    place: Any = None


class Router(Generic[Place]):
    """An episode stays where it is. A new one joins its group, or goes to the least busy place."""

    def __init__(self, places: int, concurrency: int) -> None:
        # Requests beyond this wait unassigned, and so go to whichever place is free first.
        self._all_slots = asyncio.Semaphore(places * concurrency)
        self._slots: dict[Place, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(concurrency)
        )
        self._load: Counter[Place] = Counter()
        self._demand = 0

    @contextlib.asynccontextmanager
    async def place(
        self, affinity: Affinity, usable: Callable[[], Awaitable[Sequence[Place]]]
    ) -> AsyncIterator[Place]:
        """Holds one of the place's slots."""
        async with self._all_slots:
            self._demand += 1
            try:
                await asyncio.sleep(0)  # so that all requests which arrive together are counted
                chosen = affinity.place = self._choose(affinity, await usable())
                self._load[chosen] += 1
                try:
                    async with self._slots[chosen]:
                        yield chosen
                finally:
                    self._load[chosen] -= 1
            finally:
                self._demand -= 1

    def _choose(self, affinity: Affinity, usable: Sequence[Place]) -> Place:
        if affinity.place in usable:
            return affinity.place
        group = affinity.group or Affinity()
        fair_load = math.ceil(self._demand / len(usable))
        if group.place not in usable or self._load[group.place] >= fair_load:
            group.place = min(usable, key=self._load.__getitem__)
        return group.place
