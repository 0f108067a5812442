"""Runs in which a stand-in server has wrong weights after a sync, or is wrong when it joins."""

import itertools
import math
from collections import Counter

import pytest

from megatron_rl.inference.servers.http import ServerError
from megatron_rl.inference.servers.roster import MAX_RETURNS
from tests.servers.training import after_each_step, assert_on_policy, server_test_settings, train
from tests.servers.wrong_weights import (
    assert_updates_equal_those_of_saved_rollouts,
    dropped_episodes,
    steps_that_say,
    train_for_warnings,
    warnings_by_step,
    wrong_tensor_after,
)
from tests.support import models, rollouts, stand_in
from tests.support.pool_session import run_session
from tests.support.ranks import run_ranks
from tests.support.runs import read_metrics, saved_rows, train_watched


@pytest.fixture
def many_prompts(tmp_path):
    """Return the `data` section for more distinct prompts than any of these runs uses."""
    rows = [{"prompt": f"{number} q"} for number in range(60)]
    return {"path": str(rollouts.write(tmp_path / "many.jsonl", rows)), "shuffle": False}


def _train_with_a_wrong_tensor_in_step_2(config):
    """Return the history, the warnings, and the wrong server's number of requests in each step."""
    totals = []

    def count_requests(_):
        totals.append(len(stand_in.statistics(config.rollout.urls[0])["prompts"]))

    with (
        server_test_settings(),
        warnings_by_step() as warnings,
        after_each_step(count_requests),
        wrong_tensor_after(lambda version: version == 1, config),
    ):
        (history,) = train_watched(config)
    return history, warnings, [after - before for before, after in itertools.pairwise([0, *totals])]


def test_a_slightly_wrong_server_is_found_from_its_samples_and_returns_after_a_probe(
    served, many_prompts
):
    # The servers share 9 groups evenly, so one group has episodes from both.
    rollout = {"groups_per_step": 9, "group_size": 4, "max_new_tokens": 2}
    config = served(
        "sglang",
        {},
        {},
        data=many_prompts,
        rollout=rollout | {"filters": ["drop_zero_advantage"]},
        optimizer={"lr": 1e-3},
        train={"steps": 4, "minibatches": 2},
        parallel={"pipeline": 2},
        server={"weight_sync": "collective"},
    )
    (history, warnings, requests), _ = run_ranks(2, _train_with_a_wrong_tensor_in_step_2, config)
    url = config.rollout.urls[0]
    assert steps_that_say(f"{url} has wrong weights: in its samples", warnings) == [2]
    assert steps_that_say(f"{url} has passed a probe", warnings) == [3]
    assert len(warnings) == 2
    gap = float(warnings[0][1].partition(" by ")[2].split()[0])
    assert gap < 0.015  # The check at the start of a run allows ten times this.
    # The server gets a probe of 4 requests only at the start, and before it returns.
    assert requests == [4 + 18, 18, 4, 18]
    assert dropped_episodes(config) == [0, 18, 0, 0]
    assert [step["servers/passed"] for step in history.metrics] == [2, 1, 2, 2]
    assert max(step["servers/logprob_gap"] for step in history.metrics) < 1e-4
    episodes_by_group = Counter(row["group_id"] for row in saved_rows(config, 2))
    assert sorted(episodes_by_group.values()) == [2, 4, 4, 4, 4]
    assert_on_policy(config.output_dir, steps=4)
    assert_updates_equal_those_of_saved_rollouts(history, config, steps=2)


@pytest.mark.slow
def test_whole_episodes_are_dropped_before_the_critic_learns_from_them(served, many_prompts):
    episodes = {"environment": "tests.support.hooks:Echo", "max_turns": 2, "max_new_tokens": 2}
    config = served(
        "sglang",
        {},
        {},
        data=many_prompts,
        rollout=episodes | {"groups_per_step": 3, "group_size": 2},
        advantage={"estimator": "gae"},
        optimizer={"lr": 3e-3},
        train={"steps": 2},
    )
    ((history, warnings, requests),) = run_ranks(1, _train_with_a_wrong_tensor_in_step_2, config)
    # Three groups are too few to judge a server by.
    assert steps_that_say("has wrong weights: in a probe", warnings) == [2]
    _, dropped = dropped_episodes(config)
    assert 0 < 2 * dropped == requests[1] - 4
    assert len(saved_rows(config, 2)) == 2 * (6 - dropped)
    assert len(history.critic_gradients) == 2
    assert_on_policy(config.output_dir, steps=2)
    assert_updates_equal_those_of_saved_rollouts(history, config, steps=2)


def _train_with_one_wrong_sync_and_later_only_wrong_ones(config):
    syncs = Counter()

    def is_spoilt(version):
        syncs[version] += 1
        return version == 2 or (version == 1 and syncs[version] == 1)

    with (
        warnings_by_step() as warnings,
        wrong_tensor_after(is_spoilt, config),
        pytest.raises(ServerError) as raised,
    ):
        train(config)
    return warnings, str(raised.value)


def test_a_lone_server_gets_new_weights_and_ends_the_run_if_they_do_not_cure_it(served):
    config = served("sglang", {}, checkpoint={"every": 100})
    scenario = _train_with_one_wrong_sync_and_later_only_wrong_ones
    ((warnings, error),) = run_ranks(1, scenario, config)
    assert steps_that_say("has wrong weights", warnings) == [2] + [3] * MAX_RETURNS
    assert f"no server is left: {config.rollout.urls[0]} has wrong weights" in error
    assert dropped_episodes(config) == [0, 8]
    assert len(saved_rows(config, 2)) == 8
    assert_on_policy(config.output_dir, steps=2)
    assert [path.name for path in (config.output_dir / "checkpoints").iterdir()] == ["step_2"]
    assert not (config.output_dir / "rollouts" / "step_3.jsonl").exists()


def _train_with_uniform_logprobs_after_step_2(config):
    with wrong_tensor_after(
        lambda version: version == 2, config, name="model.norm.weight", scale=0
    ):
        train(config)


@pytest.mark.slow
def test_stale_samples_are_dropped_only_if_their_weights_were_wrong(served):
    config = served("sglang", {}, {}, rollout={"max_staleness": 1}, train={"steps": 5})
    run_ranks(1, _train_with_uniform_logprobs_after_step_2, config)
    steps = read_metrics(config.output_dir)
    assert max(step["is_ratio_std"] for step in steps) > 0.1
    assert [step["servers/passed"] for step in steps] == [2, 2, 1, 2, 2]
    # Step 4 is sampled with the weights of step 2, and is trained after they have been replaced.
    assert dropped_episodes(config)[3] > 0
    uniform = pytest.approx(-math.log(models.config("llama").vocab_size))
    for step in range(1, 6):
        assert all(uniform not in row["rollout_logprobs"] for row in saved_rows(config, step))


def test_rounding_and_routing_flips_in_bfloat16_take_no_server_out(served, tiny_model):
    folder = tiny_model("mixtral")
    config = served("sglang", {}, {}, model=folder, train={"steps": 4})
    model = config.model.model_copy(update={"path": str(folder), "dtype": "bfloat16"})
    assert run_ranks(1, train_for_warnings, config.model_copy(update={"model": model})) == [[]]
    assert min(step["servers/logprob_gap"] for step in read_metrics(config.output_dir)) > 1e-3


def _train_and_restart_the_first_server_with_other_options(config):
    def restart(step):
        if step == 1:
            stand_in.plant(config.rollout.urls[0], restart=True, untempered=True)

    with after_each_step(restart):
        return train_for_warnings(config)


@pytest.mark.slow
def test_a_server_that_has_restarted_is_probed_before_its_samples_are_used(served):
    config = served("sglang", {}, {}, train={"steps": 4})
    (warnings,) = run_ranks(1, _train_and_restart_the_first_server_with_other_options, config)
    assert steps_that_say(f"{config.rollout.urls[0]} reports logprobs that leave", warnings)
    assert sum(dropped_episodes(config)) > 0
    assert_on_policy(config.output_dir, steps=4)


def _error_after_a_restart_with_a_shorter_context(session):
    session.send(0)
    session.pool.context += 1  # It is as if the server had had a longer one at the start.
    stand_in.plant(session.config.rollout.urls[0], restart=True)
    with pytest.raises(ServerError) as raised:
        session.sample()
    return str(raised.value)


def test_a_server_that_restarts_with_a_shorter_context_is_not_used(served):
    config = served("sglang", {}, server={"retries": 1})
    message = run_session(_error_after_a_restart_with_a_shorter_context, config)
    assert "takes samples of at most 253 tokens, and this run's can have 254" in message
