"""`Objective.policy` on one rank: the global mean, missing logprobs, masks and exact counts."""

import math
import pickle

import pytest
import torch

from megatron_rl import LossConfig, OffPolicyCorrection
from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.algorithms.objective import Objective, PolicyTokens
from megatron_rl.algorithms.shard import Shard


def policy_loss(logprobs, advantages, *, mask=None, loss=None, correction=None, **columns):
    """Return the metric sums and the gradient of the logprobs, for one sample's tokens."""
    logprobs = torch.tensor(logprobs, dtype=torch.float64, requires_grad=True)
    columns = {name: torch.tensor(value, dtype=torch.float64) for name, value in columns.items()}
    trainable = torch.tensor(mask or [1] * len(logprobs), dtype=torch.bool)
    shard = Shard(trainable, torch.zeros(len(logprobs), dtype=torch.int64), 1)
    objective = Objective(LossConfig(**loss or {}), OffPolicyCorrection(**correction or {}))
    result = objective.policy(PolicyTokens(logprobs, torch.tensor(advantages), **columns), shard)
    result.total.backward()
    return result.metric_sums, logprobs.grad.tolist()


def test_the_loss_is_the_mean_over_all_tokens_and_not_a_mean_of_means():
    parts = [policy_loss([-1.0], [-4.0]), policy_loss([-1.0] * 3, [-1.0] * 3), policy_loss([], [])]
    unpickled = (pickle.loads(pickle.dumps(metric_sums)) for metric_sums, _ in parts)
    assert MetricSums.merged(unpickled).metrics()["loss"] == 1.75


@pytest.mark.parametrize("missing", [math.nan, math.inf, -math.inf])
def test_a_missing_rollout_logprob_has_a_ratio_of_one(missing):
    metric_sums, _ = policy_loss(
        [-0.5, -2, -1],
        [1.0] * 3,
        rollout_logprobs=[-0.5, missing, -1],
        correction={"token_mask_eps_low": 0.2},
    )
    metrics = metric_sums.metrics()
    assert (metrics["is_ratio_min"], metrics["is_ratio_max"]) == (1, 1)
    assert (metrics["missing_rollout_logprobs"], metrics["kept_tokens"]) == (1, 3)


@pytest.mark.parametrize("policy", ["ppo", "gspo", "cispo"])
@pytest.mark.parametrize("invalid", [-1e10, -math.inf, math.nan])
def test_invalid_values_at_a_masked_position_change_nothing(policy, invalid):
    metric_sums, gradient = policy_loss(
        [-1, invalid],
        [0.0, invalid],
        mask=[1, 0],
        loss={"policy": policy, "kl_coef": 1.0, "entropy_coef": 1.0},
        correction={"tis_ratio_type": "sequence"},
        ref_logprobs=[-1, 0],
        old_logprobs=[-1, invalid],
        rollout_logprobs=[-1, invalid],
        entropy=[0, invalid],
    )
    assert gradient == [0, 0]
    assert (metric_sums.metrics()["kl"], metric_sums.metrics()["loss"]) == (0, 0)


def test_bounds_are_inclusive():
    bounds = {"token_mask_eps_low": 0, "token_mask_eps_high": 0}
    metric_sums, _ = policy_loss(
        [-1.0] * 3, [1.0] * 3, rollout_logprobs=[-1, -1.001, -0.999], correction=bounds
    )
    assert metric_sums.metrics()["kept_tokens"] == 1


def test_a_correction_without_logprobs_is_an_error():
    with pytest.raises(ValueError, match="rollout_logprobs"):
        policy_loss([-1.0], [1.0], correction={"tis_ratio_type": "token"})


def test_counts_stay_exact_beyond_float32():
    metric_sums = MetricSums()
    metric_sums.total("tokens", torch.ones(1, dtype=torch.bool).expand(2**24))
    metric_sums.total("tokens", torch.ones(1, dtype=torch.bool))
    assert metric_sums.metrics() == {"tokens": 2**24 + 1}


def test_the_worked_example_in_the_docs_gives_the_stated_loss():
    rho = [1.0, 0.5, 1.25]
    first, gradient = policy_loss(
        [-2.0] * 3,
        [0.5] * 3,
        rollout_logprobs=[-2 - math.log(value) for value in rho],
        correction={"token_mask_eps_low": 0.2, "token_mask_eps_high": 0.28},
    )
    second, _ = policy_loss([-2.0] * 2, [-0.5] * 2, mask=[0, 1], rollout_logprobs=[-2, -2])
    metrics = MetricSums.merged([first, second]).metrics()
    assert gradient == [-0.5, 0, -0.5]
    assert (metrics["loss"], metrics["token_mask_ratio"]) == (pytest.approx(-0.5 / 3), 1 / 4)
