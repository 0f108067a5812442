"""When reward functions are called and with how many responses, also if they are slow or fail."""

import asyncio
import json

import pytest

from megatron_rl import RunError
from megatron_rl.config import Reward
from megatron_rl.rollout import reward_function
from megatron_rl.rollout.metrics import reward_metrics
from megatron_rl.runtime import worker_pool
from tests.support.scripted import Sampling, Scripted, calling_episode, rewards_of, sample_step

HOOKS = """
import asyncio, json, os, pathlib, random, re, signal, time

FOLDER = pathlib.Path(__file__).parent

def record_call(completions):
    with open(FOLDER / "calls", "a") as calls:
        print(json.dumps({"size": len(completions), "pid": os.getpid()}), file=calls)

def ranks_slowly(completions):
    record_call(completions)
    time.sleep(len(completions) * float((FOLDER / "seconds_per_response").read_text()))
    return list(range(len(completions)))

def slow_on_some_rows(completions, seconds):
    record_call(completions)
    time.sleep(sum(seconds))
    return list(range(len(completions)))

def fails(completions, how):
    record_call(completions)
    for text, failure in zip(completions, how):
        if text == "xx" and failure == "raises" or failure == "always raises":
            raise ZeroDivisionError("the reward's error text")
        if text == "xx" and failure == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if text == "xx" and failure == "hangs":
            re.match("(a*)*b", "a" * 60)  # This hangs in C, where no Python signal handler runs.
    return [1] * len(completions)

async def waits_for_partner(completions, name, partner):
    (FOLDER / name).touch()
    while not (FOLDER / partner).exists():
        await asyncio.sleep(0.05)
    return [1] * len(completions)

also_waits_for_partner = waits_for_partner

def waits_for_a_second_process(completions):
    record_call(completions)
    (FOLDER / f"{os.getpid()}.pid").touch()
    while len(list(FOLDER.glob("*.pid"))) < 2:
        time.sleep(0.05)
    return [random.random() for _ in completions]

def draws(completions):
    record_call(completions)
    return [random.random() for _ in completions]

def rows_in_order(row):
    assert row == sorted(row)
    return [random.random() for _ in row]
"""


@pytest.fixture
def sample(tiny_model, tmp_path):
    return Sampling(tiny_model(), tmp_path, HOOKS)


@pytest.fixture
def take_calls(tmp_path):
    """Return a function that lists one field of each call recorded since its last use."""

    def take(field="size"):
        lines = (tmp_path / "calls").read_text().splitlines()
        (tmp_path / "calls").unlink()
        return [json.loads(line)[field] for line in lines]

    return take


def rows_with(column, values):
    """Return one row of data for each value of a column, all with different prompts."""
    return [{"prompt": f"q{index}", column: value} for index, value in enumerate(values)]


def all_rewards(groups):
    return [reward for group in groups for reward in rewards_of(group)]


def test_a_slow_reward_gets_one_call_per_step_once_its_pace_is_known(sample, take_calls, tmp_path):
    """A group takes 0.1 s, a step takes 1.6 s, and `hook_timeout` is 1 s."""
    (tmp_path / "seconds_per_response").write_text("0.025")
    rows = rows_with("row", range(16))
    with sample.open({"own:ranks_slowly": {}}, rows=rows, hook_timeout=1) as generator:
        assert all_rewards(sample_step(generator, 16)) == list(range(64))
        assert take_calls() == [64, 4, 64], "a timeout, a probe with one group, and the real call"

        second_step = sample_step(generator, 16)
        assert all_rewards(second_step) == list(range(64))
        assert take_calls() == [64]
        assert reward_metrics(second_step)["reward_retries"] == 0


@pytest.mark.slow
def test_a_slow_reward_gets_the_whole_step_even_if_the_probe_was_misleading(sample, take_calls):
    """The probe picks the third group, which takes no time. Each other group takes 0.48 s."""
    rows = rows_with("seconds", [0.12, 0.12, 0, 0.12])
    with sample.open({"own:slow_on_some_rows": {}}, rows=rows, hook_timeout=1) as generator:
        assert all_rewards(sample_step(generator, 4)) == list(range(16))
    assert take_calls() == [16, 4, 16, 4, 4, 4, 4, 16]


def test_a_reward_that_becomes_stuck_stops_the_run_after_four_timeouts(
    sample, take_calls, tmp_path
):
    (tmp_path / "seconds_per_response").write_text("0")
    rows = rows_with("row", range(16))
    with sample.open({"own:ranks_slowly": {}}, rows=rows, hook_timeout=0.5) as generator:
        sample_step(generator, 16)
        take_calls()
        (tmp_path / "seconds_per_response").write_text("600")
        message = r"(?s)every response.*own.py.* in ranks_slowly.*was ended after 0.5 s$"
        with pytest.raises(RunError, match=message):
            sample_step(generator, 16)
    assert take_calls() == [64, 4, 4, 4]


def test_a_stuck_per_group_reward_is_not_tried_on_every_group(sample, take_calls, monkeypatch):
    monkeypatch.setattr(reward_function, "MAX_PROCESSES", 1)
    rewards = {"own:fails": {"per_group": True}}
    with (
        sample.open(rewards, rows=rows_with("how", ["hangs"] * 16), hook_timeout=0.5) as generator,
        pytest.raises(RunError, match=r"(?s)every response.* in fails.*ended after 0.5 s$"),
    ):
        sample_step(generator, 16)
    assert take_calls() == [4, 4, 4]


@pytest.mark.parametrize("per_group", [False, True])
def test_a_response_that_hangs_a_reward_costs_its_group_which_is_never_split(
    per_group, sample, take_calls, caplog
):
    rewards = {"own:fails": {"per_group": per_group}}
    with sample.open(
        rewards, rows=rows_with("how", ["hangs", "ok"]), hook_timeout=0.7
    ) as generator:
        groups = sample_step(generator, 2)
    assert all_rewards(groups) == [None] * 4 + [1] * 4
    assert min(take_calls()) == 4
    assert "failed on 4 of 8 responses" in caplog.text


@pytest.mark.parametrize(("how", "per_group"), [("raises", False), ("dies", True)])
def test_a_response_that_crashes_a_reward_costs_only_itself(
    how, per_group, sample, take_calls, caplog
):
    rewards = {"own:fails": {"per_group": per_group}}
    with sample.open(rewards, rows=rows_with("how", [how, "ok"])) as generator:
        groups = sample_step(generator, 2)
    assert all_rewards(groups) == [1, 1, None, 1] + [1] * 4
    assert take_calls().count(1) == 4, "only the group with the bad response is split"
    assert reward_metrics(groups)["reward_failures"] == 1
    assert "failed on 1 of 8 responses" in caplog.text


def test_a_failure_of_one_reward_leaves_a_response_unscored_despite_the_others(sample):
    group = sample({"own:fails": {}, "own:draws": {"weight": 0}}, rows=rows_with("how", ["raises"]))
    assert rewards_of(group) == [1, 1, None, 1]


def test_a_reward_that_always_raises_stops_the_run_with_its_traceback(sample):
    with pytest.raises(RunError, match=r"(?s)own.py.*ZeroDivisionError: the reward's error text$"):
        sample({"own:fails": {}}, rows=rows_with("how", ["always raises"]))


def test_different_rewards_run_at_the_same_time(sample):
    """Each function returns only after the other has started."""
    rewards = {
        "own:waits_for_partner": {"name": "first", "partner": "second"},
        "own:also_waits_for_partner": {"name": "second", "partner": "first"},
    }
    group = sample(rewards, hook_timeout=20)
    assert rewards_of(group) == [2] * 4
    assert reward_metrics([group])["reward_retries"] == 0


def test_built_in_and_per_group_rewards_score_a_group_while_others_are_still_sampled(
    sample, monkeypatch
):
    finished_calls = []
    call = reward_function.RewardFunction.call

    async def recording_call(function, *arguments):
        result = await call(function, *arguments)
        finished_calls.append(function.name)
        return result

    class HoldsBackTheFirstGroup(Scripted):
        async def generate(self, request, affinity):
            if calling_episode().prompt.columns["row"] == 0:
                async with asyncio.timeout(60):
                    while len(finished_calls) < 2:
                        await asyncio.sleep(0.01)
            return await super().generate(request, affinity)

    monkeypatch.setattr(reward_function.RewardFunction, "call", recording_call)
    rewards = {"own:rows_in_order": {}, "own:draws": {"per_group": True}, "regex": {"pattern": "x"}}
    rows = rows_with("row", range(2))
    with sample.open(rewards, engine=HoldsBackTheFirstGroup, rows=rows) as generator:
        late_first_group = sample_step(generator, 2)
        assert sorted(finished_calls[:2]) == ["draws", "regex"]
        assert finished_calls[4:] == ["rows_in_order"]
        generator.use(Scripted())
        assert all_rewards(sample_step(generator, 2)) == all_rewards(late_first_group)


def test_the_pool_grows_only_when_groups_wait_and_scores_do_not_depend_on_its_size(
    sample, take_calls, monkeypatch
):
    rows = rows_with("row", range(4))
    monkeypatch.setattr(worker_pool, "QUEUE_SECONDS_TO_GROW", 600)
    with sample.open({"own:draws": {"per_group": True}}, rows=rows) as generator:
        from_one_process = all_rewards(sample_step(generator, 4))
    assert len(set(take_calls("pid"))) == 1
    assert len(set(from_one_process)) == 16

    monkeypatch.setattr(worker_pool, "QUEUE_SECONDS_TO_GROW", 0.05)
    monkeypatch.setattr(reward_function, "MAX_PROCESSES", 2)
    rewards = {"own:waits_for_a_second_process": {"per_group": True}}
    with sample.open(rewards, rows=rows, hook_timeout=30) as generator:
        assert all_rewards(sample_step(generator, 4)) == from_one_process
    assert len(set(take_calls("pid"))) == 2


def test_per_group_is_saved_with_the_config_and_is_not_passed_to_the_function():
    written = {"file.py:judge": {"model": "small", "per_group": True}}
    reward = Reward.model_validate(written)
    assert reward.per_group
    assert reward.options == {"model": "small"}
    assert reward.model_dump(mode="json") == written


@pytest.mark.slow
def test_several_groups_in_a_row_that_hang_a_reward_do_not_cost_the_later_groups(
    sample, monkeypatch
):
    monkeypatch.setattr(reward_function, "MAX_PROCESSES", 1)
    rows = rows_with("how", ["works", "hangs", "hangs", "hangs", "works", "works"])
    with sample.open({"own:fails": {"per_group": True}}, rows=rows, hook_timeout=0.5) as generator:
        groups = sample_step(generator, 6)
    assert all_rewards(groups) == [1] * 4 + [None] * 12 + [1] * 8
