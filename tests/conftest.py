import atexit
import functools
import gc
import os
import signal

import pytest
import torch
from hypothesis import settings

from tests.support import models, rollouts, transformer_engine_on_cpu

transformer_engine_on_cpu.install_if_asked()
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the runs that we start would ignore it
signal.signal(signal.SIGINT, signal.default_int_handler)  # likewise in the background of a script

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=200, database=None
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of one of `models.DESIGNS`, with random weights and a tokenizer."""
    return functools.cache(lambda name="llama": models.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def rollout_file(tmp_path_factory, tiny_model):
    """A file of one of `rollouts.KINDS`, sampled a little off-policy for a tiny model."""

    @functools.cache
    def make(kind, model="llama"):
        rows = rollouts.make(kind, tiny_model(model))
        return rollouts.write(tmp_path_factory.mktemp(kind) / "rollouts.jsonl", rows)

    return make


@pytest.fixture(scope="session")
def tiny_adapter(tmp_path_factory, tiny_model):
    """The folder of an adapter for a tiny model, on every matrix that can have one."""

    @functools.cache
    def make(name):
        return models.save_adapter(tiny_model(name), tmp_path_factory.mktemp("adapter"), ".*")

    return make


def pytest_collection_modifyitems(items):
    """Those with a time limit of their own go first, so that none runs alone at the end."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish():
    gc.freeze()  # or each full collection scans all that was imported
    atexit.register(gc.unfreeze)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("te") and not transformer_engine_on_cpu.IS_ASKED_FOR:
        pytest.fail("run this test through `make test-te`")


@pytest.fixture
def prompts(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "q" * length}]} for length in range(1, 6)]
    return rollouts.write(tmp_path / "prompts.jsonl", rows)
