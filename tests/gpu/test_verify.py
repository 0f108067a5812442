"""On a GPU, `verify` passes in float32 and in bfloat16, with whichever layers are installed."""

import contextlib
import importlib.util
import io

import pytest

from megatron_rl.commands.verify import verify
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.runs import file_config

pytestmark = pytest.mark.gpu

HAS_TRANSFORMER_ENGINE = importlib.util.find_spec("transformer_engine") is not None


def _output_of_verify(config):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        verify(config, shrink=False)
    return output.getvalue()


def bfloat16_verdict(design, ranks, folder, **changes):
    """Run `verify` on a small model, and return the line that reports its bfloat16 pass."""
    # Fused kernels want sizes that are multiples of 16.
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
    config = file_config(models.save(design, folder, **sizes), "unused", "unused", **changes)
    printed = run_ranks(ranks, _output_of_verify, config, gpu=True, deadline=400)[0]
    print(printed)
    return [line for line in printed.splitlines() if line.startswith("verified")][1]


@pytest.mark.parametrize(
    ("design", "ranks", "layout"),
    [("llama", 1, {}), ("mixtral", 2, {"tensor": 2}), ("qwen3_5", 1, {})],
)
def test_verify_passes_with_flex_attention(design, ranks, layout, tmp_path):
    line = bfloat16_verdict(design, ranks, tmp_path, parallel=layout)
    assert "bfloat16" in line
    assert "FlexAttention" in line


@pytest.mark.skipif(not HAS_TRANSFORMER_ENGINE, reason="Transformer Engine is not installed")
def test_verify_passes_with_transformer_engines_attention(tmp_path):
    assert "THD attention" in bfloat16_verdict(
        "llama", 1, tmp_path, train={"share_prefixes": False}
    )
