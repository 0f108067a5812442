"""Fixtures that play agents' episodes against a fake engine, with published chat templates."""

import asyncio
import contextlib
import functools
import socket
from importlib.resources import files
from types import SimpleNamespace

import anthropic
import openai
import pytest

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.inference.engine import Completion
from megatron_rl.rollout.generator import RolloutGenerator
from megatron_rl.runtime.errors import forget_warnings
from megatron_rl.runtime.event_loop import EventLoop
from megatron_rl.runtime.seeds import Seeds
from tests.support import chats
from tests.support.rollouts import write
from tests.support.runs import sampling_config
from tests.support.scripted import STATE, first_prompts

CONTEXT = 2000
NEW_TOKENS = 200


class Speaker:
    """A fake engine that gives scripted responses in order, and then keeps repeating the last.

    `requests` records what it was asked, and `said` the ids that it answered.

    Args:
        tokenizer: Encodes the responses that are given as text.
        texts: Each item is a text, a list of ids, an exception to raise, or a function that gets
            the request and its decoded prompt and returns one of those.
        seconds: How long each response takes.
    """

    context = None

    def __init__(self, tokenizer, texts, seconds=0):
        self.tokenizer = tokenizer
        self.texts = list(texts)
        self.seconds = seconds
        self.requests = []
        self.said = []

    async def generate(self, request, affinity):
        """Return the next scripted response, cut to the request's limit."""
        self.requests.append(request)
        response = self.texts.pop(0) if len(self.texts) > 1 else self.texts[0]
        if callable(response):
            response = response(request, self.tokenizer.decode(request.ids))
        if isinstance(response, Exception):
            raise response
        if isinstance(response, str):
            response = self.tokenizer.encode_response(response, chat=True, finished=True, origin="")
        ids = response[: request.max_new_tokens]
        self.said.append(ids)
        await asyncio.sleep(self.seconds)
        return Completion(ids, [-0.5] * len(ids))


@pytest.fixture(scope="package")
def agent_generator(tmp_path_factory):
    """Return a function that gives a closing `RolloutGenerator` for an agent, and its tokenizer."""
    folder = tmp_path_factory.mktemp("agents")
    prompts = write(folder / "prompts.jsonl", [{"prompt": "What is 6 times 7?", "answer": 42}])
    chats.tokenizer("qwen3").save_pretrained(folder)

    @functools.cache
    def tokenizer_with(template):
        text = (files("trl") / "chat_templates" / f"{template}.jinja").read_text("utf-8")
        return Tokenizer(folder, {"chat_template": text})

    def make(agent, template="qwen3", rewards=(), data=None, context=CONTEXT, **rollout):
        rollout = {"agent": agent, "group_size": 2, "max_new_tokens": NEW_TOKENS} | rollout
        settings = {"rewards": list(rewards), "rollout": rollout, "data": data or {}}
        config = sampling_config(folder, prompts, folder, **settings)
        tokenizer = tokenizer_with(template)
        return contextlib.closing(RolloutGenerator(config, tokenizer, context)), tokenizer

    return make


@pytest.fixture
def play(agent_generator):
    """Return a function that plays one group of an agent's episodes, and returns them.

    The `RolloutGenerator` stays open until the test ends, as it would for the next step of a run.
    """
    with contextlib.ExitStack() as stack:

        def play(agent, *texts, **settings):
            closing_generator, tokenizer = agent_generator(agent, **settings)
            generator = stack.enter_context(closing_generator)
            generator.use(Speaker(tokenizer, texts))
            return asyncio.run(generator.sample(first_prompts(generator), STATE)).episodes[0]

        yield play


@pytest.fixture(scope="package")
def episode(agent_generator):
    """Return a context manager that opens an episode in which the test itself is the agent.

    It yields an object with the episode's `url`, a real OpenAI `client`, the shortcut `ask`, a real
    `anthropic` client, the `engine` and the `tokenizer`. After the block, that object also has the
    `trajectory`. Both clients raise an error if a reply does not have the types of their API.
    """
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        loop = stack.enter_context(contextlib.closing(EventLoop()))
        agent = {"tests.support.agents:lend_the_url": {"port": listener.getsockname()[1]}}
        listener.settimeout(60)

        @functools.cache
        def generator_with(template):
            closing_generator, tokenizer = agent_generator(agent, template)
            return stack.enter_context(closing_generator), tokenizer

        # Building a client loads the system's certificates, so all episodes share one HTTP client.
        http_client = stack.enter_context(openai.DefaultHttpxClient())
        anthropic_http_client = stack.enter_context(anthropic.DefaultHttpxClient())
        settings = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}

        @contextlib.contextmanager
        def episode(*texts, template="qwen3", seconds=0):
            forget_warnings()
            generator, tokenizer = generator_with(template)
            engine = Speaker(tokenizer, texts, seconds)
            generator.use(engine)
            rollouts = loop.start(
                generator.tasks[""].roll_out, first_prompts(generator), 1, 0.7, Seeds(0), STATE
            )
            with listener.accept()[0] as connection_to_agent:
                url = connection_to_agent.recv(999).decode()
                client = openai.OpenAI(base_url=url, http_client=http_client, **settings)
                ask = functools.partial(
                    client.chat.completions.create, model="policy", messages=[chats.user("Hi")]
                )
                open_episode = SimpleNamespace(
                    url=url, client=client, ask=ask, engine=engine, tokenizer=tokenizer
                )
                open_episode.anthropic = anthropic.Anthropic(
                    base_url=url, http_client=anthropic_http_client, **settings
                )
                yield open_episode
            open_episode.trajectory = rollouts.result(60).episodes[0][0]

        yield episode
