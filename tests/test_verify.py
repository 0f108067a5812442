import pytest

from megatron_rl.errors import RunError
from megatron_rl.verify.check import verify
from tests.support import faults
from tests.support.ranks import rank_errors
from tests.support.runs import file_config


def _verify_with(fault, config):
    with fault():
        verify(config)


@pytest.mark.parametrize(
    ("model", "ranks", "layout", "shrink"),
    [
        ("qwen3_moe_normed", 8, {"tensor": 2, "pipeline": 2, "expert": 2}, True),
        ("qwen2", 2, {"context": 2}, True),
        ("llama3", 2, {"pipeline": 2, "virtual_pipeline": 2}, False),
    ],
)
def test_a_sound_layout_passes(model, ranks, layout, shrink, tiny_model):
    config = file_config(
        tiny_model(model), "unused", "unused", parallel=layout, model={"dtype": "bfloat16"}
    )
    assert rank_errors(ranks, verify, config, shrink) == [None] * ranks


@pytest.mark.parametrize("fault", faults.ALL)
def test_a_planted_fault_fails_on_every_rank(fault, tiny_model):
    config = file_config(tiny_model(), "unused", "unused", parallel={"tensor": 2})
    for error in rank_errors(2, _verify_with, fault, config):
        assert isinstance(error, RunError)
        assert "errors are over 0.0001" in str(error)
