"""What the agents' endpoint adds to a call, and what a long episode costs. Name a part, or none."""

import argparse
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

CALLS, TOKEN_SECONDS, MEDIAN_TOKENS, MOST_TOKENS = 8, 0.04, 100, 400
OBSERVATION = "The tool found nothing of note, so look once more, and say what you see. " * 4
SSL = ssl.create_default_context()  # which each client would spend 20 ms on


Ask = Callable[[str, dict[str, Any]], Awaitable[str]]
"""From a base URL and a request, to the reply's text."""


@contextlib.asynccontextmanager
async def openai_client() -> AsyncIterator[Ask]:
    """A thousand of these nearly fill a core, so their own queue is part of what they measure."""
    http = openai.DefaultAsyncHttpxClient(verify=SSL)
    async with openai.AsyncOpenAI(api_key="unused", max_retries=0, http_client=http) as client:

        async def ask(url: str, request: dict[str, Any]) -> str:
            client.base_url = url
            return (await client.chat.completions.create(**request)).choices[0].message.content

        yield ask


@contextlib.asynccontextmanager
async def aiohttp_client() -> AsyncIterator[Ask]:
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def ask(url: str, request: dict[str, Any]) -> str:
            async with session.post(f"{url}/chat/completions", json=request) as response:
                return (await response.json())["choices"][0]["message"]["content"]

        yield ask


CLIENTS = {"openai": openai_client, "aiohttp": aiohttp_client}


async def timed_agent(
    base_url: str, model: str, prompt: str, folder: str, client: str, peer: str | None
) -> float:
    """Notes by how much each call outlasts its tokens. With `peer`, it calls that server."""
    messages, extra = [{"role": "user", "content": prompt}], []
    lengths, request = random.Random(base_url), {"model": model, "messages": messages}
    async with CLIENTS[client]() as ask:
        for _ in range(CALLS):
            tokens = min(round(MEDIAN_TOKENS * lengths.lognormvariate(0, 0.5)), MOST_TOKENS)
            started = time.perf_counter()
            reply = await ask(peer or base_url, request | {"max_tokens": tokens})
            extra.append(time.perf_counter() - started - tokens * TOKEN_SECONDS)
            said = {"role": "assistant", "content": reply}
            messages += [said, {"role": "user", "content": OBSERVATION}]
        if peer:  # an episode needs one call of ours
            await ask(base_url, request | {"messages": messages[:1], "max_tokens": 1})
    with Path(folder, "extra.jsonl").open("a") as file:
        file.write(json.dumps(extra) + "\n")
    return 0.0


class TimedEngine:
    """Computes nothing, and takes a set time for each token."""

    context = None

    async def generate(self, request: Any, affinity: Any) -> Any:
        from megatron_rl.inference.engine import Completion

        await asyncio.sleep(request.max_new_tokens * TOKEN_SECONDS)
        return Completion([2229] * request.max_new_tokens, [-1.0] * request.max_new_tokens)


@contextlib.asynccontextmanager
async def bare_server() -> AsyncIterator[str]:
    """The least that any server must do: read the request, wait for the tokens, and reply."""

    async def complete(request: web.Request) -> web.Response:
        tokens = (await request.json())["max_tokens"]
        await asyncio.sleep(tokens * TOKEN_SECONDS)
        message = {"role": "assistant", "content": " word" * tokens}
        return web.json_response({"choices": [{"index": 0, "message": message}]})

    app = web.Application()
    app.router.add_post("/chat/completions", complete)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


def endpoint(folder: Path, agents: int) -> harness.Measured:
    """Each kind of client, against our endpoint and then against a bare server."""
    from megatron_rl import Config
    from megatron_rl.chat.tokenizer import Tokenizer
    from megatron_rl.checkpoint.source import ModelSource
    from megatron_rl.rollout.sampler import Sampler

    tokenizer = Tokenizer(ModelSource.find(harness.MODEL, weights=False).folder)
    (folder / "prompts.jsonl").write_text(json.dumps({"prompt": OBSERVATION}))
    tokenising, encode = list[float](), tokenizer.encode_next_chat

    @functools.wraps(encode)
    def timed_encode(*arguments: Any) -> Any:
        started = time.perf_counter()
        ids = encode(*arguments)
        tokenising.append(time.perf_counter() - started)
        return ids

    async def play(client: str, peer: str | None) -> tuple[np.ndarray, int]:
        agent = {f"{__file__}:timed_agent": {"folder": str(folder), "client": client, "peer": peer}}
        rollout = {"agent": agent, "group_size": agents, "max_new_tokens": MOST_TOKENS}
        config = Config(
            output_dir=folder,
            model={"path": harness.MODEL},
            data={"path": folder / "prompts.jsonl"},
            rollout=rollout | {"max_concurrent_episodes": agents},
        )
        with contextlib.closing(Sampler(config, tokenizer, 8192)) as sampler:
            sampler.use(TimedEngine())
            (group,) = (await sampler.sample(sampler.take(0, 1)[0], SimpleNamespace())).groups
        extra = list(map(json.loads, (folder / "extra.jsonl").read_text().splitlines()))
        (folder / "extra.jsonl").unlink()
        assert len(extra) == agents, "an agent has failed"
        return 1000 * np.array(extra), len(group)

    async def compare(client: str) -> dict[str, Any]:
        tokenising.clear()
        ours, trained = await play(client, None)
        details = {"calls": ours.size, "lost": ours.size - trained}
        details["median ms tokenising"] = round(1000 * statistics.median(tokenising), 1)
        async with bare_server() as url:
            bare, _ = await play(client, url)
        for name, extra in {"ours": ours, "a bare server": bare}.items():
            percentiles = np.percentile(extra, [50, 90, 99]).round(1).tolist()
            details[f"ms beyond the tokens' time, p50, p90, p99, {name}"] = percentiles
        return details

    tokenizer.encode_next_chat = timed_encode
    started = time.perf_counter()
    details = {client: asyncio.run(compare(client)) for client in CLIENTS}
    return [time.perf_counter() - started], details


def long_episodes(folder: Path, turns: int) -> harness.Measured:
    """One step of SmolLM2, on four episodes of an agent that keeps its whole history."""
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
    seconds, trie, distinct, in_all = time.perf_counter() - started, dict[int, Any](), 0, 0
    for sample in megatron_rl.RolloutFiles(folder / "rollouts")[0]:
        node = trie
        for token in [*sample.prompt_ids, *sample.response_ids]:
            distinct, in_all = distinct + (token not in node), in_all + 1
            node = node.setdefault(token, {})
    return [seconds], {"computed": step["computed_tokens"], "distinct": distinct, "in all": in_all}


if __name__ == "__main__":
    parts = {endpoint: (1024,), long_episodes: (20,)}
    harness.run_parts(argparse.ArgumentParser(description=__doc__), parts)
