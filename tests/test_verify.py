import contextlib
import io

import pytest

from megatron_rl.errors import RunError
from megatron_rl.verify import check
from megatron_rl.verify.check import verify
from tests.support import faults
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import file_config


def _printed(config, shrink):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        verify(config, shrink)
    return output.getvalue()


def _verify_with(fault, dtype, config):
    """The fault is there only in the pass of that dtype, like one in a kernel."""
    sound = check._check

    def faulty(config, *arguments):
        with fault() if config.model.dtype == dtype else contextlib.nullcontext():
            sound(config, *arguments)

    check._check = faulty
    verify(config)


@pytest.mark.parametrize(
    ("model", "ranks", "layout", "shrink"),
    [
        ("qwen3_moe_normed", 8, {"tensor": 2, "pipeline": 2, "expert": 2}, True),
        ("qwen2", 2, {"context": 2}, True),
        ("llama3", 2, {"pipeline": 2, "virtual_pipeline": 2}, False),
    ],
)
def test_a_sound_layout_passes_in_both_dtypes(model, ranks, layout, shrink, tiny_model):
    config = file_config(
        tiny_model(model), "unused", "unused", parallel=layout, model={"dtype": "bfloat16"}
    )
    printed = run_ranks(ranks, _printed, config, shrink)[0]
    assert "verified (float32" in printed
    assert "verified (bfloat16" in printed


@pytest.mark.parametrize(
    ("model", "dtype", "bound"),
    [
        ("llama", "float32", "0.0001"),
        ("llama", "bfloat16", "what rounding explains"),
        ("mixtral", "bfloat16", "what rounding explains"),
    ],
)
@pytest.mark.parametrize("fault", faults.ALL)
def test_a_planted_fault_fails_on_every_rank(fault, model, dtype, bound, tiny_model):
    config = file_config(
        tiny_model(model), "unused", "unused", parallel={"tensor": 2}, model={"dtype": dtype}
    )
    for error in rank_errors(2, _verify_with, fault, dtype, config):
        assert isinstance(error, RunError)
        assert f"errors are over {bound}" in str(error)
