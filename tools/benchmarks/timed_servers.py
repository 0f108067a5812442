"""Mock vLLM servers for benchmarks of scheduling, which compute nothing and take a set time.

They answer as if they served a model for which all tokens are equally likely. They also serve as
a judge, which takes `VERDICT_SECONDS` for each chat completion.
"""

import asyncio
import contextlib
import math
import random
import re
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiohttp import web

VOCAB_SIZE = 32
EOS = 0
CONTEXT_LENGTH = 4096
WEIGHT_LOAD_SECONDS = 0.05
VERDICT_SECONDS = 1.0


class Timing(NamedTuple):
    """The speed and capacity of a mock server, and the log-normal lengths of its responses."""

    token_seconds: float
    median_tokens: int
    sigma: float
    """`sigma` is the standard deviation of the logarithm of a response's length."""
    slots: int = 256
    """A server decodes this many requests at once, and queues any others."""


class TimedServer:
    """A mock vLLM server that sleeps for as long as each response would take to generate.

    While the server is paused for a weight update, its running requests make no progress.
    """

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._slots = asyncio.Semaphore(timing.slots)
        self._weight_version = "default"
        self._paused_at = 0.0
        self._total_pause = 0.0
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self.served: list[tuple[float, float, int]] = []
        """Each entry has the times when a request took and freed a slot, and its prompt length."""

    async def handle(self, request: web.Request) -> web.Response:
        """Answer one HTTP request. A path that needs no action gets a reply of success."""
        body = await request.json() if request.can_read_body else {}
        reply: dict[str, Any] = {
            "success": True,
            "results": [],
            "world_size": 1,
            "version": "0.35.0",
        }
        match request.path:
            case "/v1/completions":
                reply = {"choices": [await self._complete(body)]}
            case "/v1/chat/completions":
                reply = {"choices": [await _judge(body["messages"][-1]["content"])]}
            case "/v1/models":
                reply = {"data": [{"max_model_len": CONTEXT_LENGTH}]}
            case "/weight_info":
                reply = {"weight_version": self._weight_version}
            case "/update_weight_version":
                self._weight_version = body["new_version"]
            case "/collective_rpc":
                await asyncio.sleep(WEIGHT_LOAD_SECONDS)
            case "/pause":
                self._paused_at = time.monotonic()
                self._unpaused.clear()
            case "/resume":
                self._total_pause += time.monotonic() - self._paused_at
                self._unpaused.set()
        return web.json_response(reply)

    async def _complete(self, body: dict[str, Any]) -> dict[str, Any]:
        """Hold a slot for the time of one response, and return random tokens as vLLM would."""
        timing = self._timing
        rng = random.Random(body["seed"])
        length = round(timing.median_tokens * rng.lognormvariate(0, timing.sigma))
        length = min(max(length, 1), body["max_tokens"])
        async with self._slots:
            await self._unpaused.wait()
            started = time.monotonic()
            first_version = self._weight_version
            # This end is on a clock that stands still during pauses, so each pause postpones it.
            end = started - self._total_pause + length * timing.token_seconds
            while (remaining := end + self._total_pause - time.monotonic()) > 0:
                await asyncio.sleep(remaining)
                await self._unpaused.wait()
            # The trainer's probes of its servers have no stop tokens, and are not counted.
            if body["stop_token_ids"]:
                self.served.append((started, time.monotonic(), len(body["prompt"])))
        return {
            "finish_reason": "stop",
            "token_ids": [*rng.choices(range(1, VOCAB_SIZE), k=length - 1), EOS],
            "logprobs": {"token_logprobs": [-math.log(VOCAB_SIZE)] * length},
            "weight_versions": [{"version": first_version}, {"version": self._weight_version}],
        }


async def _judge(prompt: str) -> dict[str, Any]:
    """Wait for the time of one verdict, and return a random score in the form that is asked for."""
    await asyncio.sleep(VERDICT_SECONDS)
    label = "".join(re.findall(r'"(Score \w+: )NUMBER"', prompt))
    return {"message": {"content": f"{label}{random.Random(prompt).random():.2f}"}}


@contextlib.contextmanager
def serving(count: int, timing: Timing) -> Iterator[dict[str, TimedServer]]:
    """Run `count` mock servers on a thread of this process, and yield them by their URLs."""
    loop = asyncio.new_event_loop()
    runners = []
    servers = {}

    async def start_server() -> None:
        server = TimedServer(timing)
        runner = web.ServerRunner(web.Server(server.handle, access_log=None))
        runners.append(runner)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        servers[f"http://127.0.0.1:{runner.addresses[0][1]}"] = server

    async def stop_servers() -> None:
        # A run that timed out leaves requests open, so the servers wait for those concurrently.
        await asyncio.gather(*(runner.cleanup() for runner in runners))

    for _ in range(count):
        loop.run_until_complete(start_server())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield servers
    finally:
        asyncio.run_coroutine_threadsafe(stop_servers(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
