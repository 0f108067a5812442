import math

import pytest

from megatron_rl import UserError
from megatron_rl.rollout.engines import Completion
from megatron_rl.rollout.sampler import Sampler, reward_metrics
from megatron_rl.samples.text import Tokenizer
from tests.support.models import EOS, OTHER_EOS
from tests.support.rollouts import write
from tests.support.runs import sampling_config

X = 5 + ord("x") - 32
REWARDS = """
calls = []

def spy(prompts, completions, completion_ids, **columns):
    calls.append((prompts, completions, completion_ids, columns))
    return [1, None, None, True]

async def waits(completions, bonus):
    return [bonus, bonus, None, 0]

def short(completions):
    return [1]

def needs_solution(completions, solution, **kwargs):
    return solution
"""


class ScriptedEngine:
    def generate(self, prompts, sampling):
        responses = [[X, EOS], [X, OTHER_EOS], [X, X], [EOS]]
        return [[Completion(ids, [-1.0] * len(ids)) for ids in responses] for _ in prompts]


@pytest.fixture
def sampler(tiny_model, tmp_path):
    (tmp_path / "own.py").write_text(REWARDS)

    def make(rewards, prompt="q", engine=ScriptedEngine):
        prompts = write(
            tmp_path / "prompts.jsonl",
            [{"prompt": prompt, "answer": " x"}, {"prompt": prompt, "level": 2}],
        )
        named = [
            {name.replace("own:", f"{tmp_path}/own.py:"): options}
            for name, options in rewards.items()
        ]
        config = sampling_config(
            tiny_model(), prompts, tmp_path, rewards=named, rollout={"max_new_tokens": 2}
        )
        return Sampler(config, Tokenizer(tiny_model()), 100, engine)

    return make


def test_every_eos_id_finishes_a_response_even_at_the_limit(sampler):
    (group,) = sampler({"exact_match": {}}).sample([0], seed=0)
    assert [sample.finish_reason for sample in group] == ["stop", "stop", "length", "stop"]
    assert [sample.reward for sample in group] == [1, 1, 0, 0]


def test_weighted_scores_are_summed_leaving_out_none(sampler):
    groups = sampler({"own:spy": {"weight": 2}, "own:waits": {"bonus": 0.5}}).sample([0], seed=0)
    assert [sample.reward for sample in groups[0]] == pytest.approx(
        [2.5, 0.5, math.nan, 2], nan_ok=True
    )
    assert reward_metrics(groups) == {"reward/spy": 1, "reward/waits": 1 / 3}


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [("q", "x"), ([{"role": "user", "content": "q"}], [{"role": "assistant", "content": "x"}])],
)
def test_functions_get_what_trl_gives_them(prompt, completion, sampler):
    sampler({"own:spy": {}}, prompt).sample([0], seed=0)
    from megatron_rl_hook_own import calls

    ((prompts, completions, ids, columns),) = calls
    assert (prompts, completions[0], ids[0]) == ([prompt] * 4, completion, [X, EOS])
    assert (columns["answer"], columns["level"]) == ([" x"] * 4, [None] * 4)


def test_a_missing_column_is_found_before_the_engine_starts(sampler):
    with pytest.raises(UserError, match=r"needs_solution.*'solution'.*answer, level"):
        sampler({"own:needs_solution": {}}, engine=pytest.fail)


def test_a_result_of_the_wrong_length_is_named(sampler):
    with pytest.raises(UserError, match=r"`short` must return .* each of its 4"):
        sampler({"own:short": {}}).sample([0], seed=0)
