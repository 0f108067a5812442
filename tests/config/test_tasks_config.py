"""How `tasks` is read: what a task inherits, and which mistakes are refused."""

import re

import pytest

from megatron_rl import load_config
from megatron_rl.config.saved import describe_changes, settings_of
from megatron_rl.runtime.errors import UserError

MIX = """
output_dir: run
model: {path: m}
data: {path: top.jsonl, system_prompt: Be brief.}
rewards: [math]
rollout: {max_new_tokens: 32, max_turns: 3}
tasks:
  2024:
    weight: 3
    data: {path: 1.10, system_prompt: null}
  agent:
    rewards: [{"own.py:score": {api_key: hunter2}}]
    rollout: {environment: "own.py:Game", max_new_tokens: 256}
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "mix.yaml").write_text(MIX)
    return lambda *overrides: load_config(tmp_path / "mix.yaml", overrides)


def test_a_task_takes_what_it_leaves_out_from_the_top_level(load):
    config = load()
    year, game = config.task_configs.values()
    assert config.task_weights == {"2024": 3, "agent": 1}
    assert (year.data.path, year.data.system_prompt, year.rewards) == ("1.10", None, config.rewards)
    assert (game.data.path, game.data.system_prompt) == ("top.jsonl", "Be brief.")
    # 256 is also the default, and must still override the top level.
    assert (year.rollout.max_new_tokens, game.rollout.max_new_tokens) == (32, 256)
    assert (game.rollout.max_turns, config.longest_response) == (3, 256)


def test_overrides_reach_into_a_task_and_can_remove_one(load):
    config = load("tasks.2024.data.system_prompt=Rule #1: go", "tasks.2024.weight=0.5")
    assert config.task_configs["2024"].data.system_prompt == "Rule #1: go"
    assert config.task_weights == {"2024": 0.5, "agent": 1}
    assert list(load("tasks.2024=null").tasks) == ["agent"]


def test_a_resume_names_the_task_that_changed_and_no_key_is_saved(load):
    settings = settings_of(load())
    changed = load("tasks.agent.weight=2", "tasks.agent.data.shuffle=false", "tasks.2024=null")
    assert set(describe_changes(settings, settings_of(changed))) == {
        "tasks has changed",
        "tasks.agent.weight was 1.0 and is now 2.0",
        "tasks.agent.data.shuffle was inherited and is now False",
    }
    assert "hunter2" not in str(settings) + load().model_dump_json()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("tasks=[a,b]", "tasks: must give each task a name"),
        ("tasks.a/b={}", "a task cannot be called `a/b`"),
        ("tasks.reward={}", "a task cannot be called `reward`"),
        ("tasks.agent.weight=-1", "tasks.agent.weight: should be greater than or equal to 0"),
        ("tasks.agent.weight=0 tasks.2024.weight=0", "every task has the weight 0"),
        ("tasks.agent.wieght=1", "did you mean `tasks.agent.weight`?"),
        ("tasks.agent.path=a.jsonl", "did you mean `tasks.agent.data.path`?"),
        ("tasks.agent.data.path=", "`tasks.agent.data.path` has no value"),
        ("tasks.agent.rollout.temperature=0.5", "rollout.temperature applies to the whole run"),
        ("data.path=null", "tasks.agent: data.path must name the prompts"),
        ("rewards=[]", "tasks.2024: `rewards` must name at least one reward function"),
        ("rollout.group_size=1", "tasks.2024 and 1 more: grpo compares a prompt's responses"),
        ("rollout.agent=own.py:play", "tasks.agent: rollout.environment and rollout.agent would"),
        ("tasks.2024.rollout.max_turns=2", "tasks.2024: rollout.max_turns needs"),
        ("tasks.agent=null", "rollout.max_turns needs"),
        ("eval.every=2", "eval.every needs data.eval_path"),
        ("rewards=[] distillation.teacher=t", "tasks.2024 has no rewards while other tasks"),
        ("rollout={source: file, path: r.jsonl}", "so `tasks` would not be read"),
        (
            "advantage.estimator=gae rollout.group_size=1 data.skip_flat_passes=1",
            "data.skip_flat_passes compares a prompt's responses",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_cause(load, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(*re.split(r" (?=[\w.]+=)", overrides))
