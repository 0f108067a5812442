"""A tokenizer for the tests of episodes with tools."""

import pytest

from megatron_rl.chat.tokenizer import Tokenizer
from tests.support import published


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Return our tokenizer with Qwen3's template, and Transformers'."""
    folder = tmp_path_factory.mktemp("qwen")
    tokenizer = published.tokenizer("qwen3")
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(folder)
    return Tokenizer(folder), tokenizer
