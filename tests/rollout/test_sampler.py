"""Rewards and environments, around an engine that says what it is told to."""

import pytest

from megatron_rl import RunError, UserError
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.sample import trajectories
from megatron_rl.rollout.metrics import reward_metrics
from megatron_rl.runtime.hooks import Failures
from tests.support.models import EOS, OTHER_EOS
from tests.support.scripted import CHAT, A, B, Scripted, X, rewards_of, sampling

HOOKS = """
import asyncio, concurrent.futures, os, pathlib, random, re, signal, sys, time
from random import choice

import numpy

def spy(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
    seen = zip(prompts, completions, completion_ids, columns["answer"], columns["level"])
    log_extra("seen", list(seen))
    log_metric("step", trainer_state.global_step)
    return [1, None, None, True]

async def waits(completions, bonus):
    await asyncio.sleep(0)
    return [bonus, bonus, None, 0]

def short(completions):
    return [1]

def needs_solution(completions, solution, **kwargs):
    return solution

def breaks(completions, how, on):
    if on == "all" or on in completions:
        if how == "raises":
            raise ZeroDivisionError("the reward's own words")
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        re.match("(a*)*b", "a" * 60)  # stuck in C, where no Python signal handler runs
    return [1] * len(completions)

def alarmed(completions):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.alarm(0)
    return [1] * len(completions)

class Echo:
    def __init__(self, turns=2, reply="ok", fail_on=None):
        self.left, self.reply, self.fail_on = turns, reply, fail_on

    async def reset(self, prompt, answer):
        if isinstance(prompt, list):  # each episode has a copy of its own to change
            assert not prompt[0].get("seen")
            prompt[0]["seen"] = True
        return prompt

    def step(self, response):
        if self.fail_on in ("all", response):
            raise KeyError("the tool broke")
        self.left -= 1
        return self.reply, 0.25, self.left == 0

class Troubled(Echo):
    def __init__(self, folder, how, on="xx"):
        super().__init__()
        self.folder, self.how, self.on = pathlib.Path(folder), how, on

    def step(self, response):
        if self.on in ("all", response):
            if self.how == "raises":
                raise KeyError("the tool broke")
            time.sleep(600)
        return super().step(response)

    async def close(self):
        (self.folder / f"closed_{id(self)}").touch()
        KEPT.append(self)

KEPT = []

class WaitsForTheOthers(Echo):
    ended = 0

    async def step(self, response):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as math_verify does
        while response == "xx" and WaitsForTheOthers.ended < 3:
            await asyncio.sleep(0.01)
        result = super().step(response)
        WaitsForTheOthers.ended += result[2]
        return result

class Dice:
    def __init__(self):
        self.first = random.randrange(10)

    def reset(self, prompt):
        for _ in range(3):  # while the others draw too
            time.sleep(0.02)
            prompt += choice("cdefgh") + str(numpy.random.randint(10))
        return prompt + str(self.first)

    async def step(self, response):
        return None, random.random(), True

class DrawsOnAThread(Echo):
    def reset(self, prompt):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return str(pool.submit(random.randrange, 10**6).result())

class Unseeded(Echo):
    def reset(self, prompt):
        return os.urandom(4).hex()

class Breaks(Echo):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, response):
        return eval(self.how) if response == "xx" else super().step(response)

class BreaksTheLoop(Breaks):
    async def step(self, response):
        await asyncio.sleep(0.1)
        result = super().step(response)
        return await result if asyncio.isfuture(result) else result

def cancelled():
    raise asyncio.CancelledError
"""


@pytest.fixture
def sample(tiny_model, tmp_path):
    return sampling(tiny_model(), tmp_path, HOOKS)


def test_every_eos_id_finishes_a_response_even_at_the_limit(sample):
    group = sample(
        {"exact_match": {}},
        engine=lambda: Scripted([[X, EOS], [X, X, OTHER_EOS], [X] * 3, [X, OTHER_EOS]]),
    )
    assert [each.finish_reason for each in group] == ["stop", "stop", "length", "stop"]
    assert rewards_of(group) == [1, 0, 0, 1]


def test_weighted_scores_are_summed_leaving_out_none(sample):
    group = sample({"own:spy": {"weight": 2}, "own:waits": {"bonus": 0.5}})
    assert rewards_of(group) == [2.5, 0.5, None, 2]
    assert reward_metrics([group]) == {
        "reward/spy": 1,
        "reward/spy/step": 7,
        "reward/waits": 1 / 3,
        **dict.fromkeys(["reward_failures", "reward_retries", "reward_not_finite"], 0),
        **dict.fromkeys(["episode_failures", "episode_retries"], 0),
    }


@pytest.mark.parametrize(
    ("prompt", "completion"), [("q", "x"), (CHAT, [{"role": "assistant", "content": "x"}])]
)
def test_functions_get_what_trl_gives_them(prompt, completion, sample):
    first, *_ = sample({"own:spy": {}}, prompt)
    assert first.metadata["seen"] == (prompt, completion, [X, EOS], " x", None)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rewards": {"own:needs_solution": {}}}, r"needs_solution.*'solution'.*answer.*level"),
        ({"rewards": {"regex": {}}}, "'pattern'"),
        ({"rewards": {"regex": {"pattern": "("}}}, "cannot use the pattern"),
        ({"rewards": {}, "environment": {"own:short": {}}}, "must be a class with"),
        ({"rewards": {}, "environment": {"own:Echo": {"turn": 1}}}, "'turn'"),
    ],
)
def test_a_wrong_hook_is_found_before_the_engine_starts(settings, words, sample):
    with pytest.raises(UserError, match=words):
        sample(**settings, engine=pytest.fail)


def test_a_result_of_the_wrong_length_is_named(sample):
    with pytest.raises(UserError, match=r"`short` must return .* each of its 4"):
        sample({"own:short": {}})


@pytest.mark.parametrize("how", ["raises", "dies", "hangs"])
def test_a_failure_leaves_one_trajectory_unscored(how, sample, caplog):
    group = sample({"own:breaks": {"how": how, "on": "xx"}, "own:alarmed": {}}, hook_timeout=1)
    assert rewards_of(group) == [2, 2, None, 2]
    assert reward_metrics([group])["reward_failures"] == 1
    assert "failed on 1 of 4 responses" in caplog.text


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raises", r"(?s)own.py.*ZeroDivisionError: the reward's own words$"),
        ("hangs", r"(?s)own.py.* in breaks.*`breaks` was ended after 0.5 s$"),
    ],
)
def test_a_function_that_always_fails_stops_the_run(how, words, sample):
    with pytest.raises(RunError, match=words):
        sample({"own:breaks": {"how": how, "on": "all"}}, hook_timeout=0.5)


@pytest.mark.parametrize(("prompt", "between"), [("q", "ok"), (CHAT, "<s>u:ok</s><s>a:")])
def test_each_turn_trains_on_the_very_ids_that_it_saw(prompt, between, sample, tiny_model):
    """The vocabulary also has "ab", which tokenising turn 1 again would use."""
    group = sample(
        {"exact_match": {}}, prompt, lambda: Scripted([[A, B, EOS], [X, EOS]] * 2), {"own:Echo": {}}
    )
    first, second = trajectories(group)[0].turns
    assert first.response_ids.tolist() == [A, B, EOS]
    seen = Tokenizer(tiny_model()).encode_prompt(between, "")
    assert second.prompt_ids.tolist() == [*first.prompt_ids, A, B, EOS, *seen]
    assert rewards_of(group) == [0.5, 1.5, 0.5, 1.5]


def test_a_truncated_turn_is_closed_for_the_next(sample):
    first, second = trajectories(
        sample({}, CHAT, lambda: Scripted([[X] * 3] * 4), {"own:Echo": {}})
    )[0].turns
    assert second.prompt_ids[len(first.prompt_ids) :][:4].tolist() == [X, X, X, EOS]


@pytest.mark.parametrize(
    ("settings", "turns", "status"),
    [({"max_turns": 3}, 3, "MaxTurnsReached"), ({"context": 10}, 2, "ContextWindowExceededError")],
)
def test_an_endless_episode_ends_at_a_limit(settings, turns, status, sample):
    steps = trajectories(sample({}, environment={"own:Echo": {"turns": 99}}, **settings))[0].turns
    assert (len(steps), steps[-1].metadata["exit_status"]) == (turns, status)


def test_an_environments_failure_costs_one_episode_unless_all_fail(sample):
    assert rewards_of(sample({}, environment={"own:Echo": {"fail_on": ""}})) == [
        0.5,
        0.5,
        0.5,
        None,
    ]
    with pytest.raises(RunError, match=r"(?s)every episode.*the tool broke"):
        sample({}, environment={"own:Echo": {"fail_on": "all"}})


@pytest.mark.parametrize(
    ("how", "limit", "status"),
    [
        ("raises", {}, "KeyError"),
        ("hangs", {"hook_timeout": 2}, "Timeout"),
        ("hangs", {"episode_timeout": 2}, "Timeout"),
    ],
)
def test_a_broken_episode_is_unscored_and_every_one_is_closed(how, limit, status, sample, tmp_path):
    troubled = {"own:Troubled": {"folder": str(tmp_path), "how": how}}
    group = sample({"own:alarmed": {}}, environment=troubled, **limit)
    assert rewards_of(group) == [1.5, 1.5, None, 1.5]
    assert trajectories(group)[2].turns[-1].metadata.get("exit_status") == status
    assert len(list(tmp_path.glob("closed_*"))) == 4


@pytest.mark.parametrize(
    ("environment", "how", "words", "replayed"),
    [
        ("Breaks", "sys.exit(0)", "SystemExit: 0", False),
        ("Breaks", "next(iter([]))", "StopIteration", False),
        ("Breaks", "cancelled()", "CancelledError", False),
        ("Breaks", "None, 0, False", "must be a string, as the prompt was, not None", False),
        ("Breaks", "'', float('nan'), False", "returned the reward nan", False),
        ("Breaks", "'', 0, False, {}", "must return (observation, reward, done)", False),
        ("Breaks", "time.sleep(600)", "in step", False),
        ("Breaks", "os._exit(3)", "died, with status 3", True),
        ("BreaksTheLoop", "sys.exit(0)", "SystemExit: 0", False),
        ("BreaksTheLoop", "cancelled()", "CancelledError", False),
        ("BreaksTheLoop", "asyncio.Future()", "in step", False),
        ("BreaksTheLoop", "time.sleep(600)", "blocked its process", True),
    ],
)
def test_whatever_one_episode_does_costs_only_itself(
    environment, how, words, replayed, sample, caplog
):
    group = sample({}, environment={f"own:{environment}": {"how": how}}, hook_timeout=1)
    assert rewards_of(group) == [0.5, 0.5, None, 0.5]
    metrics = reward_metrics([group])
    assert (metrics["episode_failures"], metrics["episode_retries"] > 0) == (1, replayed)
    assert words in caplog.text


def test_an_environment_that_always_hangs_stops_the_run(sample, tmp_path):
    troubled = {"own:Troubled": {"folder": str(tmp_path), "how": "hangs", "on": "all"}}
    with pytest.raises(RunError, match=r"(?s)every episode.*ended after 1 s"):
        sample({}, environment=troubled, hook_timeout=1)


def test_no_episode_waits_for_another_ones_turn(sample):
    """One's first turn lasts until the other three have played both of theirs."""
    group = sample({}, environment={"own:WaitsForTheOthers": {}}, hook_timeout=20)
    assert rewards_of(group) == [0.5] * 4


def test_episodes_beyond_the_limit_wait(sample):
    group = sample(
        {}, environment={"own:WaitsForTheOthers": {}}, hook_timeout=1, max_concurrent_episodes=1
    )
    assert rewards_of(group) == [0.5, 0.5, None, 0.5]


def test_each_turn_and_each_environment_has_a_seed_that_no_timing_changes(sample):
    def play(at_once):
        engine = Scripted()
        group = sample({}, "q", lambda: engine, {"own:Dice": {}}, max_concurrent_episodes=at_once)
        return sorted(engine.seeds), [each.prompt_ids.tolist() for each in group], rewards_of(group)

    seeds, prompts, rewards = play(4)
    assert len(set(seeds)) == len(set(rewards)) == 4
    assert prompts == prompts[:1] * 4, "a group's episodes draw one task"
    assert play(1) == (seeds, prompts, rewards)


def test_an_environments_own_thread_is_seeded_too(sample):
    group = sample({}, environment={"own:DrawsOnAThread": {}}, max_concurrent_episodes=1)
    assert len({tuple(each.turns[0].prompt_ids) for each in trajectories(group)}) == 1


def test_a_group_with_several_tasks_gets_a_warning(sample, caplog):
    sample({}, environment={"own:Unseeded": {}})
    assert "gave one group's episodes different prompts" in caplog.text


def test_a_hook_that_has_worked_outlives_a_few_bad_prompts():
    failures = Failures("the hook", "response")
    for errors in (
        [],
        ["bad"] * 8,
        ["bad"] * 8,
        ["bad"] * 7,
        ["bad"] * 8,
        ["bad"] * 8,
        ["bad"] * 8,
    ):
        failures.note(errors, attempts=8, prompts=1)
    with pytest.raises(RunError, match="the hook failed on every response"):
        failures.note(["bad"] * 8, attempts=8, prompts=1)


def test_a_servers_shorter_context_is_settled_at_load(sample):
    engine = type("Short", (Scripted,), {"context": 8})
    with pytest.raises(UserError, match="all 2 are over 5 tokens"):
        sample({"exact_match": {}}, "q" * 6, engine)
