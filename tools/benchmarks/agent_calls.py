"""Measure the latency that the agents' endpoint adds to a call, and the cost of a long episode.

Name one part to run, or none for both.
"""

import asyncio
import contextlib
import functools
import json
import random
import ssl
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import aiohttp
import harness
import numpy as np
import openai
from aiohttp import web

CALLS_PER_AGENT = 8
TOKEN_SECONDS = 0.04
MEDIAN_TOKENS = 100
MAX_TOKENS = 400
OBSERVATION = "The tool found nothing of note, so look once more, and say what you see. " * 4
# All clients share this context, since each would otherwise spend 20 ms on building one.
SSL_CONTEXT = ssl.create_default_context()

Ask = Callable[[str, dict[str, Any]], Awaitable[str]]
"""An `Ask` function sends a chat request to a base URL, and returns the text of the reply."""


@contextlib.asynccontextmanager
async def openai_client() -> AsyncIterator[Ask]:
    """Yield a function that sends chat requests with the `openai` SDK.

    A thousand of these clients nearly fill a core, so their latencies include their own queueing.
    """
    http = openai.DefaultAsyncHttpxClient(verify=SSL_CONTEXT)
    async with openai.AsyncOpenAI(api_key="unused", max_retries=0, http_client=http) as client:

        async def ask(url: str, request: dict[str, Any]) -> str:
            client.base_url = url
            return (await client.chat.completions.create(**request)).choices[0].message.content

        yield ask


@contextlib.asynccontextmanager
async def aiohttp_client() -> AsyncIterator[Ask]:
    """Yield a function that sends chat requests with aiohttp, which costs less than the SDK."""
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def ask(url: str, request: dict[str, Any]) -> str:
            async with session.post(f"{url}/chat/completions", json=request) as response:
                return (await response.json())["choices"][0]["message"]["content"]

        yield ask


CLIENTS = {"openai": openai_client, "aiohttp": aiohttp_client}


async def timed_agent(
    base_url: str, model: str, prompt: str, folder: str, client: str, peer: str | None
) -> float:
    """Play an episode of eight chat calls, and record how much each outlasts its tokens' time.

    Args:
        base_url: The address of this episode at the agents' endpoint.
        model: The model's name, for the requests.
        prompt: The first user message.
        folder: The overheads, in seconds, are appended to `overheads.jsonl` in this folder.
        client: The key in `CLIENTS` of the HTTP client to use.
        peer: If given, the timed calls go to this URL instead of `base_url`.

    Returns:
        The episode's reward, which is always 0.
    """
    messages = [{"role": "user", "content": prompt}]
    request = {"model": model, "messages": messages}
    rng = random.Random(base_url)
    overheads = []
    async with CLIENTS[client]() as ask:
        for _ in range(CALLS_PER_AGENT):
            tokens = min(round(MEDIAN_TOKENS * rng.lognormvariate(0, 0.5)), MAX_TOKENS)
            started = time.perf_counter()
            reply = await ask(peer or base_url, request | {"max_tokens": tokens})
            overheads.append(time.perf_counter() - started - tokens * TOKEN_SECONDS)
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": OBSERVATION})
        if peer:
            # An episode fails unless it calls the agents' endpoint at least once.
            await ask(base_url, request | {"messages": messages[:1], "max_tokens": 1})
    with Path(folder, "overheads.jsonl").open("a") as file:
        file.write(json.dumps(overheads) + "\n")
    return 0.0


class TimedEngine:
    """A mock inference engine that computes nothing, and takes a set time for each token."""

    context = None

    async def generate(self, request: Any, affinity: Any) -> Any:
        """Sleep for the time of `request.max_new_tokens` tokens, and return as many tokens."""
        from megatron_rl.inference.engine import Completion

        await asyncio.sleep(request.max_new_tokens * TOKEN_SECONDS)
        return Completion([2229] * request.max_new_tokens, [-1.0] * request.max_new_tokens)


@contextlib.asynccontextmanager
async def bare_server() -> AsyncIterator[str]:
    """Run a minimal chat server, and yield its URL.

    It does the least that any server must: it reads a request, waits for the tokens, and replies.
    """

    async def complete(request: web.Request) -> web.Response:
        tokens = (await request.json())["max_tokens"]
        await asyncio.sleep(tokens * TOKEN_SECONDS)
        message = {"role": "assistant", "content": " word" * tokens}
        return web.json_response({"choices": [{"index": 0, "message": message}]})

    app = web.Application()
    app.router.add_post("/chat/completions", complete)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


def endpoint(folder: Path, agents: int) -> harness.Measurement:
    """Measure the overhead of calls to the agents' endpoint, and of calls to a bare server.

    Args:
        folder: A scratch folder.
        agents: The number of agents that run at once.

    Returns:
        The total time, and for each HTTP client the percentiles of both overheads.
    """
    from megatron_rl import Config
    from megatron_rl.chat.tokenizer import Tokenizer
    from megatron_rl.checkpoint.source import ModelSource
    from megatron_rl.rollout.generator import RolloutGenerator

    tokenizer = Tokenizer(ModelSource.find(harness.MODEL, weights=False).folder)
    (folder / "prompts.jsonl").write_text(json.dumps({"prompt": OBSERVATION}))
    tokenizing_seconds: list[float] = []
    encode = tokenizer.encode_next_chat

    @functools.wraps(encode)
    def timed_encode(*arguments: Any) -> Any:
        started = time.perf_counter()
        ids = encode(*arguments)
        tokenizing_seconds.append(time.perf_counter() - started)
        return ids

    async def play(client: str, peer: str | None) -> tuple[np.ndarray, int]:
        """Return the overheads in ms, as [agents, calls], and the number of recorded samples."""
        agent = {f"{__file__}:timed_agent": {"folder": str(folder), "client": client, "peer": peer}}
        rollout = {"agent": agent, "group_size": agents, "max_new_tokens": MAX_TOKENS}
        config = Config(
            output_dir=folder,
            model={"path": harness.MODEL},
            data={"path": folder / "prompts.jsonl"},
            rollout=rollout | {"max_concurrent_episodes": agents},
        )
        with contextlib.closing(RolloutGenerator(config, tokenizer, 8192)) as generator:
            generator.use(TimedEngine())
            rollouts = await generator.sample(
                {0: generator.tasks[""].prompts.get(0)}, SimpleNamespace()
            )
        (group,) = rollouts.groups
        overheads = harness.read_jsonl(folder / "overheads.jsonl")
        (folder / "overheads.jsonl").unlink()
        assert len(overheads) == agents, f"only {len(overheads)} of {agents} agents finished"
        return 1000 * np.array(overheads), len(group)

    async def compare(client: str) -> dict[str, Any]:
        tokenizing_seconds.clear()
        endpoint_ms, sample_count = await play(client, None)
        details = {
            "calls": endpoint_ms.size,
            "lost": endpoint_ms.size - sample_count,
            "median ms tokenizing": round(1000 * statistics.median(tokenizing_seconds), 1),
        }
        async with bare_server() as url:
            bare_ms, _ = await play(client, url)
        for name, overheads in {"megatron_rl": endpoint_ms, "a bare server": bare_ms}.items():
            percentiles = np.percentile(overheads, [50, 90, 99]).round(1).tolist()
            details[f"ms beyond the tokens' time, p50, p90, p99, {name}"] = percentiles
        ratio = np.median(endpoint_ms) / np.median(bare_ms)
        details["median overhead over the bare server's"] = f"{ratio:.1f}x"
        return details

    tokenizer.encode_next_chat = timed_encode
    started = time.perf_counter()
    details = {client: asyncio.run(compare(client)) for client in CLIENTS}
    return [time.perf_counter() - started], details


def long_episodes(folder: Path, turns: int) -> harness.Measurement:
    """Time one step of SmolLM2 on four episodes of an agent that resends its whole history.

    Returns:
        The time, and three counts of tokens: those that the step computed, the distinct ones
        after shared prefixes are merged, and all of them.
    """
    import megatron_rl

    def converse(base_url: str, model: str, prompt: str) -> float:
        messages: list[Any] = [{"role": "user", "content": prompt}]
        with openai.OpenAI(base_url=base_url, api_key="unused") as client:
            for turn in range(turns):
                reply = client.chat.completions.create(model=model, messages=messages).choices[0]
                messages += [reply.message, {"role": "user", "content": f"Tell me more ({turn})."}]
        return len(reply.message.content)

    rollout = {"agent": converse, "group_size": 4, "max_new_tokens": 32, "save": True}
    settings = {"output_dir": folder, "model": {"path": harness.MODEL}, "rollout": rollout}
    started = time.perf_counter()
    (step,) = megatron_rl.train(settings | {"checkpoint": {"every": 0}}, data=[{"prompt": "Rome"}])
    seconds = time.perf_counter() - started

    # Each node of this prefix tree maps a token to the node that follows it.
    root: dict[int, Any] = {}
    distinct = 0
    total = 0
    for sample in megatron_rl.RolloutFiles(folder / "rollouts")[0]:
        node = root
        for token in [*sample.prompt_ids, *sample.response_ids]:
            distinct += token not in node
            total += 1
            node = node.setdefault(token, {})
    return [seconds], {"computed": step["computed_tokens"], "distinct": distinct, "total": total}


if __name__ == "__main__":
    parts = {endpoint: (1024,), long_episodes: (20,)}
    harness.run_parts(__doc__, parts)
