"""`verify`, in float32 and in bfloat16, with whichever layers are installed."""

import contextlib
import importlib.util
import io

import pytest

from megatron_rl.commands.verify import verify
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.runs import file_config

pytestmark = pytest.mark.gpu

HAS_ENGINE = importlib.util.find_spec("transformer_engine") is not None


def _printed(config):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        verify(config, shrink=False)
    return output.getvalue()


def verified(design, ranks, folder, **changes):
    # Fused kernels want sizes that are multiples of 16.
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
    config = file_config(models.save(design, folder, **sizes), "unused", "unused", **changes)
    printed = run_ranks(ranks, _printed, config, gpu=True, deadline=400)[0]
    print(printed)
    return [line for line in printed.splitlines() if line.startswith("verified")][1]


@pytest.mark.parametrize(
    ("design", "ranks", "layout"),
    [("llama", 1, {}), ("mixtral", 2, {"tensor": 2}), ("qwen3_5", 1, {})],
)
def test_flex_attention(design, ranks, layout, tmp_path):
    line = verified(design, ranks, tmp_path, parallel=layout)
    assert "bfloat16" in line
    assert "FlexAttention" in line


@pytest.mark.skipif(not HAS_ENGINE, reason="Transformer Engine is not installed")
def test_transformer_engines_attention(tmp_path):
    assert "THD attention" in verified("llama", 1, tmp_path, train={"share_prefixes": False})
