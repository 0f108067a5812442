"""Tools, calls and tokenizers for the tests of how replies are parsed and sent back."""

import functools
import tempfile
from pathlib import Path

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.sample import Sample
from tests.support import published
from tests.support.chats import tool

FIND = tool("find", text={"type": "string"}, limit={"type": "integer"}, exact={"type": "boolean"})
_FOLDERS = tempfile.TemporaryDirectory()


@functools.cache
def tokenizer_of(family):
    """Return a `Tokenizer` with a family's published template, and no configured stop tokens."""
    folder = Path(_FOLDERS.name) / family
    published.tokenizer(family).save_pretrained(folder)
    return Tokenizer(folder)


def sampled(tokenizer, prompt_ids, text, finish_reason="stop"):
    """Return the `Sample` in which the model wrote `text`. No closing token is added to it."""
    ids = tokenizer.encode_response(text, chat=True, finished=False, origin="")
    return Sample(prompt_ids, ids, finish_reason=finish_reason)


def names_and_arguments(message):
    """Return the name and the arguments of each tool call in a message."""
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return [(function["name"], function["arguments"]) for function in functions]
