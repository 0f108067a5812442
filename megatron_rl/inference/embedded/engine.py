"""Spreads the requests of episodes over the decoders that run on the training ranks."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from megatron_rl.inference.embedded.decoder import MAX_SEQUENCES
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.inference.routing import Affinity, Router

Advance = Callable[[list[tuple[int, Request]]], Awaitable[list[tuple[int, Completion]]]]
"""A coroutine that calls `Decoder.advance` on this rank or on another."""


class EmbeddedEngine:
    """Generates responses with one or more decoders, whose weights change only between steps.

    Args:
        decoders: For each decoder, the coroutine that advances it.
    """

    context: int | None = None

    def __init__(self, decoders: Sequence[Advance]) -> None:
        self.weights_version = 0
        self._feeders = [_Feeder(advance) for advance in decoders]
        self._router: Router[_Feeder] = Router(len(decoders), MAX_SEQUENCES)

    async def generate(self, request: Request, affinity: Affinity) -> Completion:
        """Generate one response. `affinity` keeps an episode on the decoder that cached it."""
        async with self._router.acquire(affinity, self._usable) as feeder:
            return replace(await feeder.generate(request), weights_version=self.weights_version)

    async def close(self) -> None:
        """Do nothing, since the decoders belong to their ranks."""

    async def _usable(self) -> Sequence["_Feeder"]:
        return self._feeders


class _Feeder:
    """Advances one decoder for as long as any request is waiting for it."""

    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._numbers = itertools.count()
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
                new = [(number, request) for number, request in self._new if number in waiting]
                self._new = []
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
