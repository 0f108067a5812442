"""Stand-ins for vLLM that compute nothing and take a set time, for benchmarks of scheduling.

They serve a model for which all tokens are equally likely.
"""

import asyncio
import contextlib
import math
import random
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiohttp import web

VOCAB, EOS, LONGEST = 32, 0, 4096
SECONDS_TO_LOAD = 0.05


class Timing(NamedTuple):
    """Lengths are log-normal. A server decodes `slots` requests at once, and queues the rest."""

    token_seconds: float
    median_tokens: int
    sigma: float
    slots: int = 256


class TimedServer:
    """A pause stops its clock, so running requests take that much longer."""

    def __init__(self, timing: Timing) -> None:
        self._timing, self._slots = timing, asyncio.Semaphore(timing.slots)
        self._label, self._paused_at, self._paused_for = "default", 0.0, 0.0
        self._going = asyncio.Event()
        self._going.set()
        self.served: list[tuple[float, float, int]] = []
        """From when to when each request held a slot, and the length of its prompt."""

    async def handle(self, request: web.Request) -> web.Response:
        body = await request.json() if request.can_read_body else {}
        reply: dict[str, Any] = {"success": True, "results": [], "world_size": 1}
        match request.path:
            case "/v1/completions":
                reply = {"choices": [await self._complete(body)]}
            case "/v1/models":
                reply = {"data": [{"max_model_len": LONGEST}]}
            case "/update_weight_version":
                self._label = body["new_version"]
            case "/collective_rpc":
                await asyncio.sleep(SECONDS_TO_LOAD)
            case "/pause":
                self._paused_at = time.monotonic()
                self._going.clear()
            case "/resume":
                self._paused_for += time.monotonic() - self._paused_at
                self._going.set()
        return web.json_response(reply)

    async def _complete(self, body: dict[str, Any]) -> dict[str, Any]:
        timing, draw = self._timing, random.Random(body["seed"])
        length = round(timing.median_tokens * draw.lognormvariate(0, timing.sigma))
        length = min(max(length, 1), body["max_tokens"])
        async with self._slots:
            await self._going.wait()
            started, first_label = time.monotonic(), self._label
            end = started - self._paused_for + length * timing.token_seconds
            while (left := end + self._paused_for - time.monotonic()) > 0:
                await asyncio.sleep(left)
                await self._going.wait()
            if body["stop_token_ids"]:  # the start-up probe has none
                self.served.append((started, time.monotonic(), len(body["prompt"])))
        return {
            "finish_reason": "stop",
            "token_ids": [*draw.choices(range(1, VOCAB), k=length - 1), EOS],
            "logprobs": {"token_logprobs": [-math.log(VOCAB)] * length},
            "weight_versions": [{"version": first_label}, {"version": self._label}],
        }


@contextlib.contextmanager
def serving(count: int, timing: Timing) -> Iterator[dict[str, TimedServer]]:
    """By their URLs, on a thread of this process."""
    loop, runners, servers = asyncio.new_event_loop(), [], {}

    async def start() -> None:
        server = TimedServer(timing)
        runners.append(runner := web.ServerRunner(web.Server(server.handle, access_log=None)))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        servers[f"http://127.0.0.1:{runner.addresses[0][1]}"] = server

    async def stop() -> None:
        """A contender that ran out of time leaves requests open."""
        await asyncio.gather(*(runner.cleanup() for runner in runners))

    for _ in range(count):
        loop.run_until_complete(start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield servers
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
