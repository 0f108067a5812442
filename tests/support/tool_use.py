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
    """Return our tokenizer for a published template. Its folder lists no stop tokens."""
    folder = Path(_FOLDERS.name) / family
    published.tokenizer(family).save_pretrained(folder)
    return Tokenizer(folder)


def sampled(tokenizer, prompt_ids, text, finish_reason="stop"):
    """Build the sample in which the model wrote this text, including its last token."""
    ids = tokenizer.encode_response(text, chat=True, finished=False, origin="")
    return Sample(prompt_ids, ids, finish_reason=finish_reason)


def names_and_arguments(message):
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return [(function["name"], function["arguments"]) for function in functions]
