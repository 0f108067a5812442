"""A real model learns the quick start's task."""

import pytest
from transformers import AutoModelForCausalLM

from tests.support import commands
from tests.support.runs import read_metrics

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("recipe", ["quickstart", "ppo", "gspo"])
def test_held_out_reward_rises(recipe, tmp_path):
    overrides = f"output_dir={tmp_path}", "checkpoint.every=0"
    commands.run(*commands.MEGATRON_RL, "train", f"configs/{recipe}.yaml", *overrides, deadline=550)
    metrics = read_metrics(tmp_path)
    before, after = metrics[0]["eval/initial_reward_mean"], metrics[-1]["eval/reward_mean"]
    assert after >= max(before + 0.3, 0.8)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "hf").num_parameters() == 134_515_008
