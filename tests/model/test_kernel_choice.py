"""Which kernels `model.kernels` selects, and why a request for Transformer Engine can fail."""

import sys
from types import ModuleType

import pytest
import torch

from megatron_rl.model.architecture import Architecture
from megatron_rl.model.kernels import Kernels
from megatron_rl.runtime.errors import UserError
from tests.support import models
from tests.support.runs import file_config


@pytest.fixture
def choose(monkeypatch):
    """Return a function that chooses kernels on a machine with or without a GPU and the package."""

    def choose_on(design="llama", has_gpu=True, is_installed=True, **changes):
        config = file_config("unused", "unused", "unused", **changes)
        model = Architecture.of(models.config(design))
        module = ModuleType("transformer_engine.pytorch") if is_installed else None
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: has_gpu)
            patch.setitem(sys.modules, "transformer_engine.pytorch", module)
            return Kernels.choose(config, model)

    return choose_on


OBSTACLES = {
    "needs a GPU": {"has_gpu": False},
    "is not installed": {"is_installed": False},
    "gpt-oss has layers that Transformer Engine lacks": {"design": "gpt_oss"},
    "LoRA needs the input": {"model": {"lora": {}}},
}


@pytest.mark.parametrize(
    ("setting", "expected"), [("auto", True), ("transformer_engine", True), ("torch", False)]
)
def test_the_setting_decides_if_transformer_engine_can_run(setting, expected, choose):
    assert choose(model={"kernels": setting}).transformer_engine == expected


@pytest.mark.parametrize(("reason", "circumstances"), OBSTACLES.items(), ids=OBSTACLES)
def test_if_transformer_engine_cannot_run_auto_falls_back_and_a_request_fails(
    reason, circumstances, choose
):
    assert not choose(**circumstances).transformer_engine
    requested = circumstances.get("model", {}) | {"kernels": "transformer_engine"}
    with pytest.raises(UserError, match=f"model.kernels is transformer_engine, but .*{reason}"):
        choose(**circumstances | {"model": requested})


@pytest.mark.parametrize(
    ("circumstances", "expected"),
    [
        ({}, True),
        ({"train": {"share_prefixes": True}}, False),
        ({"model": {"dtype": "float32"}}, False),
        ({"model": {"kernels": "torch"}}, False),
        ({"parallel": {"context": 2}}, False),
        ({"design": "mistral"}, False),
    ],
)
def test_thd_attention_is_used_only_for_plain_bfloat16_packing(circumstances, expected, choose):
    kernels = choose(**{"train": {"share_prefixes": False}} | circumstances)
    assert kernels.thd_attention == expected
