"""The GPU paths, through the command line. Each test uses whichever layers are installed."""

import importlib.util

import pytest
import torch

from tests.support import commands, models
from tests.support.commands import MEGATRON_RL, write_config
from tests.support.compare import assert_tensors_match
from tests.support.runs import file_config, read_metrics, read_weights

pytestmark = pytest.mark.gpu

# Fused kernels want sizes that are multiples of 16.
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}


@pytest.fixture
def config(rollout_file, tmp_path):
    def make(design):
        model = models.save(design, tmp_path / "model", **SIZES)
        settings = file_config(
            model,
            rollout_file("single_turn"),
            tmp_path / "run",
            off_policy_correction={},
            checkpoint={"every": 1, "keep": 3},
        )
        return write_config(settings, tmp_path / "config.yaml")

    return make


@pytest.mark.parametrize("design", ["llama", "qwen3", "mixtral"])
@pytest.mark.parametrize("split", [None, "tensor", "pipeline", "context"])
def test_float32_matches_the_reference(design, split, config):
    if split and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layout = [f"parallel.{split}=2", "--nproc", "2"] if split else []
    result = commands.run(*MEGATRON_RL, "verify", config(design), "--no-shrink", *layout)
    assert "FlexAttention" in result.stdout


@pytest.mark.parametrize("shared", [True, False])
def test_bfloat16_is_close_to_a_cpu(shared, config, tmp_path):
    train = [*MEGATRON_RL, "train", config("llama"), f"train.share_prefixes={shared}"]
    commands.run(*train, f"output_dir={tmp_path / 'cpu'}", CUDA_VISIBLE_DEVICES="")
    summary = commands.run(*train).stdout
    has_engine = importlib.util.find_spec("transformer_engine") is not None
    assert ("THD attention" in summary) == (has_engine and not shared)
    norms = [
        [step["grad_norm"] for step in read_metrics(tmp_path / name)] for name in ("run", "cpu")
    ]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)


def test_a_cpus_checkpoint_resumes_on_a_gpu(config, tmp_path):
    train = [*MEGATRON_RL, "train", config("mixtral"), "model.dtype=float32"]
    commands.run(*train, f"output_dir={tmp_path / 'cpu'}", "train.steps=4", CUDA_VISIBLE_DEVICES="")
    commands.run(*train, "train.steps=1", CUDA_VISIBLE_DEVICES="")
    commands.run(*train, "train.steps=4", NVIDIA_TF32_OVERRIDE="0")
    assert_tensors_match(
        read_weights(tmp_path / "run"), read_weights(tmp_path / "cpu"), "weights", 1e-4
    )
