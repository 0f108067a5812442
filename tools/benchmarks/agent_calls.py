"""What the agents' endpoint adds to a call, and what a long episode costs. Name a part, or none."""

import argparse
import asyncio
import contextlib
import functools
import json
import random
import ssl
import time
from collections.abc import AsyncIterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import harness
import numpy as np
import openai

CALLS, TOKEN_SECONDS, MEDIAN_TOKENS, MOST_TOKENS = 8, 0.04, 100, 400
OBSERVATION = "The tool found nothing of note, so look once more, and say what you see. " * 4
SSL = ssl.create_default_context()  # which each client would spend 20 ms on


async def timed_agent(
    base_url: str, model: str, prompt: str, folder: str, peer: str | None
) -> float:
    """Notes by how much each call outlasts its tokens. With `peer`, it calls that server."""
    messages, extra = [{"role": "user", "content": prompt}], []
    lengths = random.Random(base_url)
    http = openai.DefaultAsyncHttpxClient(verify=SSL)
    client = openai.AsyncOpenAI(
        base_url=peer or base_url, api_key="unused", max_retries=0, http_client=http
    )
    async with client:
        for _ in range(CALLS):
            tokens = min(round(MEDIAN_TOKENS * lengths.lognormvariate(0, 0.5)), MOST_TOKENS)
            started = time.perf_counter()
            reply = await client.chat.completions.create(
                model=model, messages=messages, max_tokens=tokens
            )
            extra.append(time.perf_counter() - started - tokens * TOKEN_SECONDS)
            said = {"role": "assistant", "content": reply.choices[0].message.content}
            messages += [said, {"role": "user", "content": OBSERVATION}]
        if peer:  # an episode needs one call of ours
            await client.with_options(base_url=base_url).chat.completions.create(
                model=model, messages=messages[:1], max_tokens=1
            )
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
    from aiohttp import web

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
    """Real `openai` clients, against our endpoint and then against a bare server."""
    from megatron_rl import Config
    from megatron_rl.checkpoint.source import ModelSource
    from megatron_rl.data.tokenizer import Tokenizer
    from megatron_rl.rollout.sampler import Sampler

    tokenizer = Tokenizer(ModelSource.find(harness.MODEL, weights=False).folder)
    (folder / "prompts.jsonl").write_text(json.dumps({"prompt": OBSERVATION}))
    tokenising, encode = list[float](), tokenizer.encode_prompt

    @functools.wraps(encode)
    def timed_encode(*arguments: Any) -> list[int]:
        started = time.perf_counter()
        ids = encode(*arguments)
        tokenising.append(time.perf_counter() - started)
        return ids

    async def play(peer: str | None) -> tuple[np.ndarray, int]:
        agent = {f"{__file__}:timed_agent": {"folder": str(folder), "peer": peer}}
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

    async def both() -> harness.Measured:
        started = time.perf_counter()
        ours, trained = await play(None)
        seconds, ms_tokenising = time.perf_counter() - started, 1000 * np.median(tokenising)
        async with bare_server() as url:
            bare, _ = await play(url)
        details = {"calls": ours.size, "lost": ours.size - trained}
        for name, extra in {"ours": ours, "a bare server": bare}.items():
            percentiles = np.percentile(extra, [50, 90, 99]).round(1).tolist()
            details[f"ms beyond the tokens' time, p50, p90, p99, {name}"] = percentiles
        return [seconds], details | {"median ms tokenising": round(float(ms_tokenising), 1)}

    tokenizer.encode_prompt = timed_encode
    return asyncio.run(both())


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
