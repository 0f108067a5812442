"""SmolLM2 learns the quick start's task from a real server's samples, with two ranks training."""

import pytest

from megatron_rl.checkpoint.source import ModelSource
from tests.servers.processes import serving
from tests.servers.training import REAL
from tests.support import commands
from tests.support.models import SMOLLM
from tests.support.ranks import free_port
from tests.support.runs import read_metrics
from tests.support.stand_in import KEYS

STEPS = 6


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("kind", REAL)
def test_held_out_reward_rises(kind, tmp_path):
    model, log = ModelSource.find(SMOLLM).folder, tmp_path / "server.log"
    with serving(kind, model, free_port(), log, cache_tokens=8192) as url:
        commands.run(
            *(*commands.MEGATRON_RL, "train", "configs/quickstart.yaml", "--nproc=2"),
            *(f"rollout.source={kind}", f"rollout.urls=[{url}]", f"train.steps={STEPS}"),
            f"output_dir={tmp_path}/run",
            deadline=1000,
            **KEYS,
        )
    steps = read_metrics(tmp_path / "run")
    before, after = steps[0]["eval/initial_reward_mean"], steps[-1]["eval/reward_mean"]
    print(f"held-out reward {before:.3f} to {after:.3f}")
    assert before == pytest.approx(0.47, abs=0.01)
    assert after > 0.7
    for step in steps:
        assert (step["is_ratio_min"], step["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-3)
