"""The embedded engine as episodes see it: one or more decoders, behind `generate`."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from megatron_rl.inference.embedded.decoder import MAX_SEQUENCES
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.inference.routing import Affinity, Router

Advance = Callable[[list[tuple[int, Request]]], Awaitable[list[tuple[int, Completion]]]]
"""`Decoder.advance`, wherever that decoder is."""


class EmbeddedEngine:
    """Its weights change only between steps, while nothing is sampled."""

    context: int | None = None

    def __init__(self, decoders: Sequence[Advance]) -> None:
        self.weights_version = 0
        self._feeders = [_Feeder(advance) for advance in decoders]
        self._router: Router[_Feeder] = Router(len(decoders), MAX_SEQUENCES)

    async def generate(self, request: Request, affinity: Affinity) -> Completion:
        async with self._router.place(affinity, self._usable) as feeder:
            return replace(await feeder.generate(request), weights_version=self.weights_version)

    async def close(self) -> None:
        """The decoders are their ranks' own."""

    async def _usable(self) -> Sequence["_Feeder"]:
        return self._feeders


class _Feeder:
    """Keeps one decoder going for as long as anyone waits for it."""

    def __init__(self, advance: Advance) -> None:
        self._advance, self._numbers = advance, itertools.count()
        self._new: list[tuple[int, Request]] = []
        self._awaited: dict[int, asyncio.Future[Completion]] = {}
        self._task: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        number = next(self._numbers)
        self._new.append((number, request))
        self._awaited[number] = asyncio.get_running_loop().create_future()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._feed())
        try:
            return await self._awaited[number]
        finally:
            self._awaited.pop(number)

    async def _feed(self) -> None:
        try:
            while waiting := self._still_waiting():
                new, self._new = [each for each in self._new if each[0] in waiting], []
                finished = await self._advance(new)
                waiting = self._still_waiting()
                for number, completion in finished:
                    if number in waiting:
                        waiting[number].set_result(completion)
        except Exception as error:
            for future in self._still_waiting().values():
                future.set_exception(error)

    def _still_waiting(self) -> dict[int, asyncio.Future[Completion]]:
        return {number: future for number, future in self._awaited.items() if not future.done()}
