"""Process-wide settings for the tests, and the tiny models and files that they share."""

import atexit
import functools
import gc
import os
import shutil
import signal

import huggingface_hub.constants
import pytest
import torch
from hypothesis import settings

from megatron_rl.chat.tokenizer import Tokenizer
from tests.support import (
    image_rollouts,
    models,
    published,
    rollouts,
    transformer_engine_on_cpu,
    vision,
)

transformer_engine_on_cpu.install_if_asked()
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# TRL's trainers send telemetry. The variable is read on import, so it only reaches child processes.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
# Under nohup SIGHUP is ignored, and in the background of a script SIGINT is. The runs that tests
# start would inherit that, and would not react to the signals that the tests send them.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=200, database=None
)
settings.load_profile("seeded")


@pytest.fixture
def tmp_path(tmp_path, request):
    """Yield pytest's folder for a test, and empty it unless the test fails.

    The checkpoints and exports of all tests would take many gigabytes. pytest's own setting for
    this gives the next test the same path, under which a reused rank may have cached something.
    """
    earlier_failures = request.session.testsfailed
    yield tmp_path
    if request.session.testsfailed == earlier_failures:
        shutil.rmtree(tmp_path, ignore_errors=True)
        tmp_path.mkdir(exist_ok=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return a function from a name in `designs.DESIGNS` to a folder with that model.

    The model has random weights and a tokenizer. All tests share the folder, so none may change it.
    """
    return functools.cache(lambda name="llama": models.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def rollout_file(tmp_path_factory, tiny_model):
    """Return a function from a name in `rollouts.KINDS`, and a design, to a shared rollout file.

    The file's `rollout_logprobs` are the tiny model's plus noise, as if slightly off-policy.
    """

    @functools.cache
    def make(kind, model="llama"):
        rows = rollouts.make(kind, tiny_model(model))
        return rollouts.write(tmp_path_factory.mktemp(kind) / "rollouts.jsonl", rows)

    return make


@pytest.fixture(scope="session")
def tiny_adapter(tmp_path_factory, tiny_model):
    """Return a function from a design to the folder of a LoRA adapter on all eligible matrices."""

    @functools.cache
    def make(name):
        # PEFT, and so this project, refuses an adapter of Mamba's `out_proj`.
        targets = r"(?!.*mixer\.out_proj).*"
        return models.save_adapter(tiny_model(name), tmp_path_factory.mktemp("adapter"), targets)

    return make


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Return a function from a name in `vision.DESIGNS` to its folder, which no test may change."""
    return functools.cache(lambda name: vision.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def image_config(vision_model, tmp_path_factory):
    """Return a function that makes the config of a run on `image_rollouts.rows`.

    With `lora=True` the run starts from a random adapter, and has a KL term.
    """
    # This imports Megatron, which must wait until `install_if_asked` above has run.
    from tests.support.runs import file_config, merge

    @functools.cache
    def rollout_file(name):
        rows = image_rollouts.rows(name, vision_model(name))
        return rollouts.write(tmp_path_factory.mktemp("rollouts") / "rollouts.jsonl", rows)

    @functools.cache
    def adapter(name, with_tower):
        folder = tmp_path_factory.mktemp("adapter")
        return models.save_adapter(vision_model(name), folder, "all-linear", with_tower=with_tower)

    def make(name, tower, lora=False, **changes):
        base = {"model": {"vision": tower}}
        if lora:
            base["model"]["lora"] = {"path": adapter(name, tower == "trained")}
            base["loss"] = {"kl_coef": 0.3}
        inputs = vision_model(name), rollout_file(name), tmp_path_factory.mktemp("run")
        return file_config(*inputs, **merge(base, changes))

    return make


@pytest.fixture(scope="session")
def small_tokenizers(tmp_path_factory):
    """Return a function that loads a published chat template on a small tokenizer of some style.

    That function returns Transformers' tokenizer, and a `Tokenizer` loaded from the same files.
    """

    @functools.cache
    def load(template, style="byte_level"):
        hf_tokenizer = published.tokenizer(template, style)
        folder = tmp_path_factory.mktemp(template)
        hf_tokenizer.save_pretrained(folder)
        return hf_tokenizer, Tokenizer(folder)

    return load


def pytest_collection_modifyitems(items):
    """Run the tests that set their own timeout first, so that no long test is left for the end."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish():
    """Hide the imported modules from the garbage collector, which would scan them repeatedly."""
    gc.freeze()
    atexit.register(gc.unfreeze)


def pytest_runtest_setup(item):
    """Skip a GPU test without a GPU, and fail a Transformer Engine test outside its environment."""
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("te") and not transformer_engine_on_cpu.IS_ASKED_FOR:
        pytest.fail("run this test through `make test-te`")


@pytest.fixture
def prompts(tmp_path):
    """Return a file of five chat prompts, from "q" to "qqqqq"."""
    rows = [{"prompt": [{"role": "user", "content": "q" * length}]} for length in range(1, 6)]
    return rollouts.write(tmp_path / "prompts.jsonl", rows)
