"""Fixtures that the tests of prompts, rollout files and SFT examples share."""

import functools

import pytest

from megatron_rl.chat.tokenizer import Tokenizer
from tests.support import chats


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny_model):
    """Return the tiny model's tokenizer, which has one token for each character."""
    return Tokenizer(tiny_model())


@pytest.fixture(scope="session")
def full_size_tokenizers(tmp_path_factory):
    """Return a function that loads one of `chats.TEMPLATES` on SmolLM2's whole vocabulary.

    That function returns Transformers' tokenizer, and a `Tokenizer` loaded from the same files.
    """

    @functools.cache
    def load(template):
        hf_tokenizer = chats.tokenizer(template)
        folder = tmp_path_factory.mktemp(template)
        hf_tokenizer.save_pretrained(folder)
        return hf_tokenizer, Tokenizer(folder)

    return load
