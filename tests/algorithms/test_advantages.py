"""`compute_advantages`: baselines, multi-turn trajectories, discounting and bad arguments."""

import math

import pytest
import torch

from megatron_rl import compute_advantages

ESTIMATORS = ["grpo", "rloo", "maxrl", "reinforce++", "gae"]


def outcome_advantages(rewards, estimator="grpo", **options):
    column = torch.tensor(rewards, dtype=torch.float64)[:, None]
    advantages, _ = compute_advantages(
        column, torch.ones_like(column), [0] * len(rewards), estimator, **options
    )
    return advantages[:, 0].tolist()


@pytest.mark.parametrize("estimator", ESTIMATORS[:4])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [0.7], [0.7, math.nan]])
def test_equal_rewards_or_a_single_reward_give_exactly_zero(estimator, rewards):
    assert outcome_advantages(rewards, estimator) == [0] * len(rewards)


def test_an_unscored_trajectory_is_left_out_of_the_baseline():
    advantages = outcome_advantages([1, 0, math.nan, 1], normalize_std=False)
    assert advantages == pytest.approx([1 / 3, -2 / 3, 0, 1 / 3])


def test_maxrl_refuses_a_negative_reward():
    with pytest.raises(ValueError, match="negative reward"):
        outcome_advantages([1, -3], "maxrl")


# Trajectory A has two turns, whose trainable tokens sit at different positions. B has one.
TURN_MASKS = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 1], [1, 1, 1, 0]])
TURN_REWARDS = torch.tensor([[0.0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]])


def multi_turn_advantages(estimator, **options):
    values = torch.linspace(-1, 1, 12).view(3, 4).where(TURN_MASKS.bool(), math.nan)
    return compute_advantages(
        TURN_REWARDS,
        TURN_MASKS,
        ["q"] * 3,
        estimator,
        trajectory_ids="AAB",
        values=values,
        **options,
    )


def test_a_trajectory_counts_once_in_the_baseline_and_each_turn_keeps_its_mask():
    advantages, _ = multi_turn_advantages("grpo", normalize_std=False)
    assert advantages.tolist() == [[0.5, 0.5, 0, 0], [0, 0, 0, 0.5], [-0.5, -0.5, -0.5, 0]]
    raw, _ = multi_turn_advantages("grpo", normalize_std=False, return_raw_scores=True)
    assert raw.tolist() == [[0.5] * 4, [0.5] * 4, [-0.5] * 4]


def test_discounting_joins_turns_and_skips_masked_tokens():
    _, returns = multi_turn_advantages("reinforce++", gamma=0.5)
    assert returns.tolist() == [[0.25, 0.5, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_raw_scores_times_the_mask_are_the_default(estimator):
    options = {"gamma": 0.9, "lambd": 0.8}
    raw = multi_turn_advantages(estimator, return_raw_scores=True, **options)
    for unmasked, masked in zip(raw, multi_turn_advantages(estimator, **options), strict=True):
        assert unmasked.shape == (3, 4)
        assert unmasked.isfinite().all()
        assert unmasked[0, 3] != 0
        assert torch.equal(unmasked * TURN_MASKS, masked)


def test_a_reward_on_a_masked_turn_moves_to_the_nearest_trainable_token():
    rewards = torch.tensor([[0.0, 1], [0, 0], [0, 10], [0, 100]])
    mask = torch.tensor([[0, 0], [1, 1], [0, 0], [1, 0]])
    _, returns = compute_advantages(
        rewards, mask, [0] * 4, "reinforce++", gamma=0.0, trajectory_ids=[0] * 4
    )
    assert returns.tolist() == [[0, 0], [1, 10], [0, 0], [100, 0]]


def test_groups_may_be_a_tensor_and_trajectory_ids_are_within_a_group():
    rewards = torch.tensor([[1.0], [0], [4], [0]])
    advantages, _ = compute_advantages(
        rewards, torch.ones(4, 1), torch.tensor([7, 7, 8, 8]), "rloo", trajectory_ids=[0, 1, 0, 1]
    )
    assert advantages[:, 0].tolist() == [1, -1, 4, -4]


@pytest.mark.parametrize(
    ("mask", "index", "estimator", "message"),
    [
        (TURN_MASKS, [0, 0], "grpo", "N labels"),
        (TURN_MASKS[:, :3], [0] * 3, "grpo", "seqlen"),
        (TURN_MASKS, [0] * 3, "gae", "values"),
        (TURN_MASKS, [0] * 3, "gpro", "grpo"),
    ],
)
def test_the_error_names_the_bad_argument(mask, index, estimator, message):
    with pytest.raises(ValueError, match=message):
        compute_advantages(TURN_REWARDS, mask, index, estimator)
