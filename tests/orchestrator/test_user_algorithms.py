"""Tests of runs with a user's loss or advantage function, including losses with mistakes."""

import pytest

import megatron_rl
from megatron_rl import RunError, load_config
from megatron_rl.config import Reward
from tests.support.commands import ROOT
from tests.support.compare import check_runs
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import file_config, sampling_config, train_watched

ALGORITHMS = "tests.support.algorithms:"


@pytest.mark.parametrize("function", ["nan_value", "nan_gradient"])
def test_a_nan_from_a_users_loss_raises_an_error_with_its_name_on_every_rank(
    function, tiny_model, rollout_file, tmp_path
):
    settings = {"loss": {"policy": ALGORITHMS + function}, "parallel": {"pipeline": 2}}
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path, **settings)
    for error in rank_errors(2, megatron_rl.train, config):
        assert isinstance(error, RunError)
        assert f"the loss `{ALGORITHMS}{function}` gave NaN or infinity" in str(error)


def test_a_sample_sum_that_one_rank_skips_raises_an_error_on_every_rank(
    tiny_model, rollout_file, tmp_path
):
    settings = {"loss": {"policy": f"{ALGORITHMS}skips_a_sum"}, "parallel": {"tensor": 2}}
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path, **settings)
    for error in rank_errors(2, megatron_rl.train, config):
        assert "skips_a_sum` called sample_mean or sample_sum more often" in str(error)


def test_a_sample_sum_that_an_empty_rank_leaves_unused_does_not_hang(
    tiny_model, rollout_file, tmp_path
):
    settings = {"loss": {"policy": f"{ALGORITHMS}leaves_a_sum_unused"}, "parallel": {"tensor": 2}}
    check_runs(
        2, file_config(tiny_model(), rollout_file("sparse"), tmp_path, **settings), deadline=60
    )


@pytest.mark.slow
def test_the_recipes_with_user_defined_functions_train(tiny_model, tmp_path):
    metric_by_recipe = {
        "gdpo": "reward/regex",
        "icepop": "loss/popped",
        "overlong": "reward/overlong",
    }
    overrides = [f"model.path={tiny_model()}", "data.eval_path=null", "train.steps=1"]
    configs = []
    for name in metric_by_recipe:
        # A tiny model gets nothing right, so a further reward gives it something to learn.
        config = load_config(
            ROOT / "configs" / f"{name}.yaml", [*overrides, f"output_dir={tmp_path / name}"]
        )
        rewards = [*config.rewards, Reward(name="tests.support.hooks:noisy")]
        configs.append(config.model_copy(update={"rewards": rewards}))
    for history, metric in zip(
        run_ranks(1, train_watched, *configs)[0], metric_by_recipe.values(), strict=True
    ):
        assert metric in history.metrics[0]
        assert history.metrics[0]["grad_norm"] > 0


def test_a_users_advantage_function_gets_the_environments_reward(tiny_model, prompts, tmp_path):
    def checking_estimator(rewards, scores):
        assert set(scores) == {"share_of_letters", "episode"}
        assert (scores["episode"] + scores["share_of_letters"] == rewards).all()
        return rewards

    rollout = {"environment": "tests.support.hooks:Echo", "max_turns": 1}
    config = sampling_config(
        tiny_model(),
        prompts,
        tmp_path,
        rollout=rollout,
        advantage={"estimator": checking_estimator},
        train={"steps": 1},
    )
    assert run_ranks(1, megatron_rl.train, config)[0][0]["grad_norm"] > 0
