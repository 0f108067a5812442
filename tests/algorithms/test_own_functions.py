"""User-defined losses and advantages: the errors for wrong ones, and the published examples."""

import logging
import time

import numpy as np
import pytest
import torch
from trl.rewards import get_soft_overlong_punishment

import megatron_rl as rl
from megatron_rl.algorithms.group_estimators import GroupEstimator
from megatron_rl.algorithms.objective import PolicyTokens, build_objective
from megatron_rl.algorithms.policy_term import policy_term
from megatron_rl.algorithms.shard import Shard
from megatron_rl.config import Hook
from tests.support import algorithms
from tests.support.commands import ROOT
from tests.support.runs import file_config

EXAMPLES = f"{ROOT}/examples/algorithms.py"


def self_test(policy):
    policy_term(rl.LossConfig(policy=policy)).self_test(torch.device("cpu"))


def named_mine(function):
    """Name a lambda `mine`, so that a test can look for that name in a message."""
    function.__name__ = "mine"
    return function


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda logprobs: logprobs.mean(),
            r"each token, of shape \[15\], and gave shape \[\]",
        ),
        (lambda logprobs: logprobs[:, None], r"gave shape \[15, 1\]"),
        (lambda logprobs: None, "gave None"),
        (lambda logprobs: (logprobs, {"kl": 0.5}), "return as `kl` a tensor"),
        (lambda logprobs: (logprobs, [1]), "a dict after its loss"),
        (lambda logprobs: logprobs.detach(), "no gradient"),
        (lambda old_logprobs, advantages: old_logprobs * advantages, "no gradient"),
        (lambda logprobs, sample_sum: sample_sum(logprobs[1:]), "pass to sample_sum"),
        (lambda logprobs, mask: logprobs, "missing a required argument: 'mask'.*old_logprobs"),
        (lambda logprobs: logprobs / logprobs.max(), "on 0 tokens, as a rank may have"),
        (lambda logprobs: {}["own words"], "failed on 15 tokens.*own words"),
    ],
)
def test_the_self_test_names_a_wrong_loss_and_its_mistake(function, message):
    with pytest.raises((rl.UserError, rl.RunError), match=f"(?s)the loss `.*:mine`.*{message}"):
        self_test(named_mine(function))


def test_an_unknown_option_is_named():
    with pytest.raises(rl.UserError, match=r"icepop` cannot be called.*'lowest'"):
        self_test({f"{EXAMPLES}:icepop": {"lowest": 1}})


@pytest.mark.parametrize(
    ("function", "warns"),
    [(algorithms.takes_a_plain_mean, True), (algorithms.reads_everything, False)],
)
def test_a_loss_that_would_change_with_the_layout_gets_a_warning(function, warns, caplog):
    with caplog.at_level(logging.WARNING):
        self_test(function)
    assert ("will change with the layout" in caplog.text) == warns


def test_a_class_gets_the_options_and_sees_only_trainable_tokens():
    seen = []

    class Scaled(torch.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = scale

        def forward(self, logprobs, sample_sum):
            seen.append(logprobs.tolist())
            return self.scale * sample_sum(logprobs), {"one": torch.ones_like(logprobs)}

    mask = torch.tensor([[0, 1, 0, 1], [0, 0, 1, 0]])
    batch = rl.TokenBatch(torch.zeros_like(mask), mask, torch.zeros(2, 4))
    logprobs = -torch.arange(8.0).view(2, 4).requires_grad_()
    loss = rl.PolicyLoss(rl.LossConfig(policy={Scaled: {"scale": 2}}))
    result = loss.from_logprobs(logprobs, batch=batch)
    assert seen == [[-1, -3, -6]]
    assert torch.autograd.grad(result.total, logprobs)[0].tolist() == [[0, 4, 0, 4], [0, 0, 2, 0]]
    assert loss.metrics([result])["loss/one"] == 1


def advantages_by(estimator, rewards=(1.0, 0.0), scores=({}, {})):
    turns = [
        [rl.Sample([1], [2], metadata={"rewards": sample_scores}, origin="rows.jsonl:7")]
        for sample_scores in scores
    ]
    return GroupEstimator(rl.AdvantageConfig(estimator=estimator), 0.5)(np.array(rewards), turns)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rewards: rewards.mean(), "a number for each of the 2 .*rows.jsonl:7"),
        (lambda rewards: [[1], [2, 3]], "a number for each of the 2"),
        (lambda rewards: [None, 1], "NaN or infinity on the group of rows.jsonl:7"),
        (lambda rewards, values: rewards, "'values'.*rewards, scores, trajectories"),
        (lambda scores: scores["absent"], "failed on the group of rows.jsonl:7.*absent"),
        (lambda: time.sleep(60), "ended after 0.5 s"),
    ],
)
def test_the_error_names_a_wrong_advantage_function_and_its_mistake(function, message):
    with pytest.raises((rl.UserError, rl.RunError), match=f"(?s)advantage `.*:mine`.*{message}"):
        advantages_by(named_mine(function))


def test_gdpo_normalizes_each_reward_separately():
    scores = [
        {"a": 100.0, "b": 0.0, "c": 1.0},
        {"a": 0.0, "b": 0.1, "c": None},
        {"a": 50, "b": 0.2},
    ]
    found = advantages_by(f"{EXAMPLES}:gdpo", [0.0] * 3, scores)
    assert found.tolist() == pytest.approx([1 - 1, -1 + 0, 0 + 1], abs=1e-4)


def test_icepop_weights_by_the_importance_ratio_within_its_bounds():
    ones = torch.ones(1, 4)
    rho = torch.tensor([[1.0, 0.4, 2.0, 6.0]])
    batch = rl.TokenBatch(ones.long(), ones, ones, rollout_logprobs=-2 - rho.log())
    logprobs = (-2 * ones).requires_grad_()
    loss = rl.PolicyLoss(rl.LossConfig(policy=f"{EXAMPLES}:icepop"))
    result = loss.from_logprobs(logprobs, batch=batch)
    assert torch.autograd.grad(result.total, logprobs)[0][0].tolist() == pytest.approx(
        [0, 0, -2, 0]
    )
    assert loss.metrics([result])["loss/popped"] == pytest.approx(2 / 3)


def test_the_overlong_reward_equals_trls():
    ids = [[0] * length for length in range(1, 11)]
    overlong = Hook(name=f"{EXAMPLES}:overlong").find({}, "reward")
    assert overlong(ids, limit=8, buffer=4) == get_soft_overlong_punishment(8, 4)(
        completion_ids=ids
    )


def library_loss(policy, **settings):
    ones = torch.ones(1, 3)
    batch = rl.TokenBatch(ones.long(), ones, ones, ref_logprobs=-ones)
    loss = rl.PolicyLoss(rl.LossConfig(policy=policy, **settings))
    return loss.metrics([loss.from_logprobs((-ones).requires_grad_(), batch=batch)])


def test_a_loss_that_edits_its_arguments_does_not_change_the_kl_term():
    class Editing(torch.nn.Module):
        def forward(self, logprobs, ref_logprobs):
            ref_logprobs += 5
            return logprobs.mul_(2)

    metrics = library_loss(Editing(), kl_coef=1)
    assert (metrics["kl"], metrics["loss"]) == (0, -2)
    assert "non_finite_losses" not in metrics


def test_policy_loss_metrics_raise_if_the_users_loss_is_nan():
    with pytest.raises(rl.RunError, match=r"mine` gave NaN or infinity.* of 2 tokens"):
        library_loss(named_mine(lambda logprobs: logprobs.log()))


def test_the_self_test_does_not_change_the_state_of_a_loss_class():
    class Counting:
        calls = 0

        def __call__(self, logprobs):
            self.calls += 1
            return logprobs, {"calls": torch.full_like(logprobs, self.calls)}

    config = file_config(
        "unused", "unused", "unused", loss={"policy": Counting}, off_policy_correction={}
    )
    ones = torch.ones(2)
    shard = Shard(ones.bool(), torch.arange(2), 2)
    result = build_objective(config, torch.device("cpu")).policy(PolicyTokens(-ones, ones), shard)
    assert result.metric_sums.metrics()["loss/calls"] == 1


def test_batch_normalization_leaves_equal_advantages_unchanged():
    found, _ = rl.compute_advantages(
        torch.ones(2, 1),
        torch.ones(2, 1),
        [0, 0],
        lambda rewards: rewards / 2,
        normalize_std="batch",
    )
    assert found.tolist() == [[0.5], [0.5]]
