"""On a GPU, the quick start learns, and checkpoints move between a CPU and the GPU."""

import pytest

from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.runtime.errors import UserError
from tests.support import commands, models
from tests.support.commands import MEGATRON_RL, write_config
from tests.support.compare import assert_tensors_match
from tests.support.runs import file_config, read_metrics, read_weights

pytestmark = pytest.mark.gpu


def test_the_quick_start_learns_in_bfloat16(tmp_path):
    try:
        ModelSource.find(models.SMOLLM)
    except UserError as error:
        pytest.skip(str(error))
    result = commands.run(*MEGATRON_RL, "train", "quickstart", f"output_dir={tmp_path}")
    print(result.stdout)
    assert "cuda: bfloat16" in result.stdout
    assert "preflight check passed" in result.stdout
    steps = read_metrics(tmp_path)
    assert steps[0]["eval/initial_reward_mean"] < 0.6
    assert steps[-1]["eval/reward_mean"] > 0.9


def test_a_cpus_checkpoint_resumes_on_a_gpu_and_back(tiny_model, rollout_file, tmp_path):
    settings = file_config(
        tiny_model(),
        rollout_file("single_turn"),
        tmp_path / "run",
        model={"dtype": "float32"},
        checkpoint={"every": 1},
    )
    train = [*MEGATRON_RL, "train", write_config(settings, tmp_path / "config.yaml")]
    on_a_cpu = [f"output_dir={tmp_path / 'cpu'}", "train.steps=4"]
    with commands.started(*train, *on_a_cpu, CUDA_VISIBLE_DEVICES="") as unbroken:
        commands.run(*train, "train.steps=1", CUDA_VISIBLE_DEVICES="")
        assert "cuda: " in commands.run(*train, "train.steps=3", NVIDIA_TF32_OVERRIDE="0").stdout
        commands.run(*train, "train.steps=4", CUDA_VISIBLE_DEVICES="")
        commands.finish(unbroken)
    assert_tensors_match(read_weights(tmp_path / "run"), read_weights(tmp_path / "cpu"), "weights")
