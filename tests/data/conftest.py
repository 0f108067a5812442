import functools

import pytest

from megatron_rl.chat.tokenizer import Tokenizer
from tests.support import published


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Load a published template on a tokenizer of some style, as Transformers' and as ours."""

    @functools.cache
    def load(template, style="byte_level"):
        theirs = published.tokenizer(template, style)
        folder = tmp_path_factory.mktemp(template)
        theirs.save_pretrained(folder)
        return theirs, Tokenizer(folder)

    return load
