"""Agents for tests to train. Worker processes import this module, so it must not import torch."""

import asyncio
import json
import socket
import uuid
from pathlib import Path


def lend_the_url(base_url, port):
    """Send the episode's URL to a test on `port`, and wait until that test disconnects."""
    with socket.create_connection(("127.0.0.1", port)) as test:
        test.sendall(base_url.encode())
        test.recv(1)
    return 1.0


async def branch_and_summarise(base_url, model, prompt, folder):
    """Make branching, parallel and summarising calls, and save them as a JSON file in `folder`."""
    from openai import AsyncOpenAI  # This import is slow, and `lend_the_url` does not need it.

    calls = []

    async def ask(*messages, **options):
        reply = await client.chat.completions.create(
            model=model, messages=messages, logprobs=True, **options
        )
        for choice in reply.choices:
            tokens = [entry.token for entry in choice.logprobs.content]
            logprobs = [entry.logprob for entry in choice.logprobs.content]
            calls.append({"messages": messages, "tokens": tokens, "logprobs": logprobs})
        return {"role": "assistant", "content": reply.choices[0].message.content}

    def user(text):
        return {"role": "user", "content": text}

    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        history = [*prompt, await ask(*prompt, temperature=0.1)]
        left, right = await asyncio.gather(
            ask(*history, user("left")), ask(*history, user("right"), n=2, max_tokens=4)
        )
        summary = await ask(*history, user("left"), left, user("sum up " + right["content"]))
        last = await ask({"role": "system", "content": summary["content"]}, *prompt)
    reward = sum(map(ord, last["content"])) % 7 / 7
    record = {"prompt": prompt, "calls": calls, "reward": reward}
    Path(folder, f"{uuid.uuid4()}.json").write_text(json.dumps(record))
    return reward
