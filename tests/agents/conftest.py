import asyncio
import contextlib
import functools
import socket
from importlib.resources import files
from types import SimpleNamespace

import openai
import pytest

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.inference.engine import Completion
from megatron_rl.rollout.sampler import Sampler
from megatron_rl.runtime.errors import forget_warnings
from megatron_rl.runtime.event_loop import EventLoop
from megatron_rl.runtime.seeds import Seeds
from tests.support import chats
from tests.support.rollouts import write
from tests.support.runs import sampling_config
from tests.support.scripted import STATE

CONTEXT, NEW_TOKENS = 2000, 200


class Speaker:
    """An engine that says these in turn, then the last again: texts, ids or a function's result."""

    context = None

    def __init__(self, tokenizer, texts, seconds=0):
        self.tokenizer, self.texts, self.seconds = tokenizer, list(texts), seconds
        self.requests, self.said = [], []

    async def generate(self, request, affinity):
        self.requests.append(request)
        ids = self.texts.pop(0) if len(self.texts) > 1 else self.texts[0]
        if callable(ids):
            ids = ids(request, self.tokenizer.decode(request.ids))
        if isinstance(ids, Exception):
            raise ids
        if isinstance(ids, str):
            ids = self.tokenizer.encode_response(ids, chat=True, finished=True, origin="")
        self.said.append(ids := ids[: request.max_new_tokens])
        await asyncio.sleep(self.seconds)
        return Completion(ids, [-0.5] * len(ids))


@pytest.fixture(scope="package")
def agent_sampler(tmp_path_factory):
    """Makes a `Sampler` with an agent, and its tokenizer."""
    folder = tmp_path_factory.mktemp("agents")
    prompts = write(folder / "prompts.jsonl", [{"prompt": "What is 6 times 7?", "answer": 42}])
    chats.tokenizer("qwen3").save_pretrained(folder)

    @functools.cache
    def tokenizer_with(template):
        text = (files("trl") / "chat_templates" / f"{template}.jinja").read_text("utf-8")
        return Tokenizer(folder, {"chat_template": text})

    def make(agent, template="qwen3", rewards=(), data=None, **rollout):
        rollout = {"agent": agent, "group_size": 2, "max_new_tokens": NEW_TOKENS} | rollout
        settings = {"rewards": list(rewards), "rollout": rollout, "data": data or {}}
        config = sampling_config(folder, prompts, folder, **settings)
        tokenizer = tokenizer_with(template)
        return contextlib.closing(Sampler(config, tokenizer, CONTEXT)), tokenizer

    return make


@pytest.fixture
def play(agent_sampler):
    """A group of an agent's episodes. The sampler stays open, as it would for the next step."""
    with contextlib.ExitStack() as stack:

        def play(agent, *texts, **settings):
            opened, tokenizer = agent_sampler(agent, **settings)
            sampler = stack.enter_context(opened)
            sampler.use(Speaker(tokenizer, texts))
            return asyncio.run(sampler.sample(sampler.take(0, 1)[0], STATE)).episodes[0]

        yield play


@pytest.fixture(scope="package")
def episode(agent_sampler):
    """An open episode whose agent is the test, with a real client. It ends with a `trajectory`."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        loop = stack.enter_context(contextlib.closing(EventLoop()))
        agent = {"tests.support.agents:lend_the_url": {"port": listener.getsockname()[1]}}
        listener.settimeout(60)

        @functools.cache
        def sampler_with(template):
            opened, tokenizer = agent_sampler(agent, template)
            return stack.enter_context(opened), tokenizer

        @contextlib.contextmanager
        def episode(*texts, template="qwen3", seconds=0):
            forget_warnings()
            sampler, tokenizer = sampler_with(template)
            sampler.use(engine := Speaker(tokenizer, texts, seconds))
            seeds = Seeds(0)
            rollouts = loop.start(sampler.roll_out, sampler.take(0, 1)[0], 1, 0.7, seeds, STATE)
            with listener.accept()[0] as agents_end:
                url = agents_end.recv(999).decode()
                with openai.OpenAI(base_url=url, api_key="any", max_retries=0) as client:
                    ask = functools.partial(
                        client.chat.completions.create, model="policy", messages=[chats.user("Hi")]
                    )
                    open_ = SimpleNamespace(
                        url=url, client=client, ask=ask, engine=engine, tokenizer=tokenizer
                    )
                    yield open_
            ((open_.trajectory,),) = rollouts.result(60).episodes

        yield episode
