"""The learning rate of each optimizer update, under warm-up and each schedule."""

import pytest

from megatron_rl.config import OptimizerConfig
from megatron_rl.engine.optimizer import learning_rate


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_the_rate_changes_with_every_update_within_a_step(schedule, expected):
    config = OptimizerConfig(lr=1.0, schedule=schedule, warmup_steps=1)
    rates = [learning_rate(config, update, steps=3, updates_per_step=2) for update in range(6)]
    assert rates == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_rate_warms_up_from_zero_and_ends_at_min_lr(schedule):
    config = OptimizerConfig(lr=1.0, min_lr=0.6, schedule=schedule, warmup_steps=2)
    updates = (0, 2, 4, 6, 9)
    rates = [learning_rate(config, update, steps=6, updates_per_step=1) for update in updates]
    assert rates == pytest.approx([0.5, 1, 0.8, 0.6, 0.6])
