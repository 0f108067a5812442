"""Fixtures that the tests of chat templates share."""

import functools

import pytest

from megatron_rl.chat.tokenizer import Tokenizer
from tests.support import published


@pytest.fixture(scope="session")
def small_tokenizers(tmp_path_factory):
    """Return a function that loads a published template on a small tokenizer of some style.

    That function returns Transformers' tokenizer, and a `Tokenizer` loaded from the same files.
    """

    @functools.cache
    def load(template, style="byte_level"):
        hf_tokenizer = published.tokenizer(template, style)
        folder = tmp_path_factory.mktemp(template)
        hf_tokenizer.save_pretrained(folder)
        return hf_tokenizer, Tokenizer(folder)

    return load
