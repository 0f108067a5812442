"""A model that follows a script of tool calls, and episodes that are played with it."""

import asyncio
import contextlib
import json
import re

from megatron_rl.inference.engine import Completion
from megatron_rl.rollout.generator import RolloutGenerator
from megatron_rl.runtime.errors import forget_warnings
from tests.support.chats import assistant, user
from tests.support.rollouts import write
from tests.support.runs import sampling_config
from tests.support.scripted import sample_rollouts

CONTEXT = 8000


def calls(*requests, content="", **fields):
    """Return an assistant's message with a call for each pair of a name and arguments."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in requests]
    tool_calls = [{"type": "function", "function": function} for function in functions]
    return assistant(content, tool_calls=tool_calls, **fields)


def call_turn(name, **arguments):
    """Return the text of a turn that makes one call, in Qwen3's format."""
    call = json.dumps({"name": name, "arguments": arguments})
    return f"<tool_call>\n{call}\n</tool_call><|im_end|>"


def row(script, **columns):
    """Return a row whose prompt makes a `ScriptedModel` follow the script of this name."""
    return {"prompt": [user(f"Play <<{script}>>.")], **columns}


class ScriptedModel:
    """A model whose next response follows from its prompt alone. It is an engine too.

    Args:
        tokenizer: A Transformers tokenizer.
        scripts: The texts of the responses, with their closing tokens, by the script's name.
        header: The text that opens each of the model's turns.
    """

    context = None

    def __init__(self, tokenizer, scripts, header="<|im_start|>assistant"):
        self.tokenizer = tokenizer
        self.scripts = scripts
        self.header = header
        self.prompts = []

    def respond(self, ids, limit):
        """Return the ids of the response to a prompt, and record the prompt."""
        self.prompts.append(tuple(ids))
        _, name, rest = re.split(r"<<(.+?)>>", self.tokenizer.decode(ids), maxsplit=1)
        text = self.scripts[name][rest.count(self.header) - 1]
        return self.tokenizer.encode(text, add_special_tokens=False)[:limit]

    async def generate(self, request, affinity):
        await asyncio.sleep(0)
        ids = self.respond(request.ids.tolist(), request.max_new_tokens)
        return Completion(ids, [-1.0] * len(ids))


@contextlib.contextmanager
def generator_for(folder, tokenizer, model, rows, rollout, **settings):
    """Yield a `RolloutGenerator` for these rows, which samples groups of two from `model`."""
    forget_warnings()
    settings["rollout"] = {"group_size": 2, "max_new_tokens": 1000} | rollout
    settings["data"] = {"shuffle": False} | settings.get("data", {})
    config = sampling_config(folder, write(folder / "rows.jsonl", rows), folder, **settings)
    with contextlib.closing(RolloutGenerator(config, tokenizer, CONTEXT)) as generator:
        generator.use(model)
        yield generator


def play(folder, tokenizer, model, rows, rollout, **settings):
    """Play one step with all the rows, and return each row's episodes."""
    with generator_for(folder, tokenizer, model, rows, rollout, **settings) as generator:
        return sample_rollouts(generator, len(rows)).episodes
