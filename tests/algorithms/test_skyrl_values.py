"""Advantages, corrections and losses equal the values that SkyRL computes, to six decimals."""

import json
from pathlib import Path

import pytest
import torch

from megatron_rl import LossConfig, OffPolicyCorrection, compute_advantages
from megatron_rl.algorithms.corrections import compute_correction
from megatron_rl.algorithms.losses import kl_term
from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.objective import Objective, PolicyTokens
from megatron_rl.algorithms.shard import SampleSums, Shard

VALUES = json.loads(Path(__file__).with_name("skyrl_values.json").read_text())
TOKENS = {
    name: torch.tensor(rows, dtype=torch.float64).flatten()
    for name, rows in VALUES["tokens"].items()
}
SHARD = Shard(TOKENS["loss_mask"].bool(), torch.arange(6).repeat_interleave(5), 6)


def assert_equals(actual, expected):
    expected = torch.tensor(expected, dtype=torch.float64).flatten()
    torch.testing.assert_close(actual.double().flatten(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("estimator", VALUES["advantages"]["expected"])
def test_advantages_equal_skyrls(estimator):
    case = VALUES["advantages"]
    rewards, mask, values = (
        torch.tensor(case[name], dtype=torch.float64)
        for name in ("token_level_rewards", "response_mask", "values")
    )
    advantages, returns = compute_advantages(
        rewards,
        mask,
        case["index"],
        estimator,
        values=values,
        gamma=case["gamma"],
        lambd=case["lambd"],
    )
    expected = case["expected"][estimator]
    assert_equals(advantages, expected["advantages"])
    assert_equals(returns, expected.get("returns", expected["advantages"]))


@pytest.mark.parametrize("case", VALUES["corrections"])
def test_masks_and_weights_equal_skyrls(case):
    config = OffPolicyCorrection(**case["off_policy_correction"])
    metric_sums = MetricSums()
    kept, weight, *_ = compute_correction(
        TOKENS["old_logprobs"], TOKENS["rollout_logprobs"], SampleSums(SHARD), config, metric_sums
    )
    assert_equals(kept, case["kept"])
    assert_equals(kept * weight, case["weight_on_kept"])
    if "token_mask_ratio" in case:
        assert metric_sums.metrics()["token_mask_ratio"] == pytest.approx(
            case["token_mask_ratio"], abs=1e-6
        )


@pytest.mark.parametrize("case", VALUES["policy_losses"])
def test_policy_losses_and_gradients_equal_skyrls(case):
    logprobs = TOKENS["logprobs"].clone().requires_grad_()
    tokens = PolicyTokens(logprobs, TOKENS["advantages"], old_logprobs=TOKENS["old_logprobs"])
    total, count, _ = Objective(LossConfig(**case["loss"]), OffPolicyCorrection()).policy(
        tokens, SHARD
    )
    (total / count).backward()
    assert_equals(total / count, case["token_mean"])
    assert_equals(logprobs.grad, case["grad_logprobs"])


@pytest.mark.parametrize("estimator", VALUES["kl"])
def test_kl_estimates_equal_skyrls(estimator):
    actual = kl_term(TOKENS["logprobs"], TOKENS["ref_logprobs"], SHARD.trainable, estimator)
    assert_equals(actual, VALUES["kl"][estimator])
