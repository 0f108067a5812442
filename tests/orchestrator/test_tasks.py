"""Whole runs on a mix of tasks: their gradient, metrics, held-out sets, report and resume."""

import asyncio
import contextlib
import json
import os

import psutil
import pytest
import torch

import megatron_rl
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.commands.dry_run import dry_run
from megatron_rl.monitor import curves
from megatron_rl.rollout.generator import RolloutGenerator
from megatron_rl.runtime.errors import UserError
from tests.support import commands
from tests.support.compare import assert_tensors_match
from tests.support.oracle import expected_history
from tests.support.ranks import run_ranks
from tests.support.rollouts import write
from tests.support.runs import file_config, merge, sampling_config, train_watched
from tests.support.scripted import STATE, Scripted

HOOKS = "tests.support.hooks"
STEPS = 3


@pytest.fixture(scope="module")
def mix(tiny_model, tmp_path_factory):
    """Train a mix on two ranks: once straight through, and once with a resume after step 1."""
    folder = tmp_path_factory.mktemp("mix")
    words = write(folder / "words.jsonl", [{"prompt": text} for text in ("ab", "cde", "f")])
    chats = write(folder / "chats.jsonl", [{"question": text} for text in ("gh", "i")])
    tasks = {
        "words": {"weight": 3, "data": {"eval_path": words}},
        "chats": {
            "data": {
                "path": chats,
                "eval_path": {"easy": chats, "hard": chats},
                "prompt_key": "question",
                "system_prompt": "s",
            },
            "rewards": [f"{HOOKS}:noisy", {f"{HOOKS}:constant": {"weight": 2}}],
            "rollout": {"environment": f"{HOOKS}:Echo", "max_turns": 2, "max_new_tokens": 3},
        },
    }

    def config(name, steps):
        return sampling_config(
            tiny_model(),
            words,
            folder / name,
            tasks=tasks,
            rollout={"groups_per_step": 6, "save": True},
            parallel={"tensor": 2},
            train={"steps": steps},
            checkpoint={"every": 1},
        )

    whole = config("whole", STEPS)
    histories = run_ranks(2, train_watched, whole, config("parts", 1), config("parts", STEPS))[0]
    return whole, histories[0], histories[2]


def test_the_gradient_is_one_token_mean_over_all_tasks(mix, tiny_model, tmp_path):
    config, history, _ = mix
    # The step holds a row of `words` twice, and its saved file must keep those groups apart.
    groups = list(megatron_rl.RolloutFiles(config.output_dir / "rollouts" / "step_1.jsonl"))
    assert len(groups) == 6
    rows = [
        {name: getattr(sample, name) for name in ("group_id", "trajectory_id", "reward")}
        | {name: getattr(sample, name).tolist() for name in ("prompt_ids", "response_ids")}
        for group in groups
        for sample in group
    ]
    rollouts = write(tmp_path / "plain.jsonl", rows)
    settings = {"rollout": {"filters": [], "groups_per_step": 6}, "train": {"steps": 1}}
    replayed = file_config(tiny_model(), rollouts, tmp_path, off_policy_correction={}, **settings)
    expected = expected_history(replayed)
    assert_tensors_match(history.gradients[0], expected.gradients[0], "the gradient")
    assert history.metrics[0]["trainable_tokens"] == expected.metrics[0]["trainable_tokens"]


def test_each_task_has_its_own_rewards_episodes_and_metrics(mix):
    config, history, _ = mix
    counts = [[step[f"task/{name}/groups"] for name in config.tasks] for step in history.metrics]
    assert counts == [[5, 1], [4, 2], [5, 1]]
    step = history.metrics[0]
    assert {name for name in step if name.startswith("task/") and "/reward/" in name} == {
        "task/words/reward/share_of_letters",
        "task/chats/reward/noisy",
        "task/chats/reward/constant",
    }
    assert step["task/chats/reward_mean"] == pytest.approx(step["task/chats/reward/noisy"] + 0.7)
    assert (step["task/words/turns_mean"], step["task/chats/turns_mean"]) == (1, 2)
    assert step["task/chats/exit_status/MaxTurnsReached"] == 4
    assert step["task/chats/response_length_mean"] <= 3 < step["task/words/response_length_mean"]
    mean = (5 * step["task/words/reward_mean"] + step["task/chats/reward_mean"]) / 6
    assert step["reward_mean"] == pytest.approx(mean)


def test_each_task_is_evaluated_with_its_own_rewards_and_plotted(mix):
    config, history, _ = mix
    last = history.metrics[-1]
    sets = ["", "words/", "chats/", "chats/easy/", "chats/hard/"]
    assert [last[f"eval/{name}prompts"] for name in sets] == [7, 3, 4, 2, 2]
    assert "eval/chats/easy/reward/noisy" in last
    assert "eval/words/reward/noisy" not in last
    lines = (config.output_dir / "evals" / f"step_{STEPS}.jsonl").read_text().splitlines()
    assert {json.loads(line)["set"] for line in lines} == {"words", "chats/easy", "chats/hard"}

    sections = curves.sections({"mix": history.metrics})
    assert "Your metrics" not in sections
    steps = {chart.title: chart.steps for section in sections.values() for chart in section}
    assert steps["Held-out reward: chats/easy"] == steps["Held-out reward: words"] == (0, STEPS)
    assert steps["Reward of chats"] == steps["Reward of words"] == (1, STEPS)


def test_a_resumed_mix_ends_with_the_same_weights(mix):
    _, whole, resumed = mix
    assert len(resumed.gradients) == STEPS - 1
    assert all(torch.equal(resumed.weights[name], whole.weights[name]) for name in whole.weights)


def test_the_saved_config_reads_back_as_the_same_tasks(mix):
    config, _, _ = mix
    saved = megatron_rl.load_config(config.output_dir / "config.yaml")
    assert saved.task_configs == config.task_configs


def test_a_dry_run_counts_all_tasks(mix):
    config, _, _ = mix
    unlimited = config.model_copy(update={"train": config.train.model_copy(update={"steps": None})})
    assert "8 groups, 2 steps" in list(dry_run(unlimited, world_size=2))


def test_a_script_passes_each_tasks_rows_and_functions(tiny_model, tmp_path, caplog):
    def scaled(factor):
        return lambda completions, level, **_: [factor * number for number in level]

    rows = [{"prompt": "q", "level": 1}]
    tasks = {
        name: {"data": {"path": rows, "eval_path": rows}, "rewards": [scaled(factor)]}
        for name, factor in [("two", 2), ("five", 5)]
    }
    tasks["five"]["weight"] = 0
    config = merge(dict(sampling_config(tiny_model(), "unread", tmp_path)), {"tasks": tasks})
    (step,) = megatron_rl.train(config)
    assert (step["task/two/groups"], step["reward_mean"]) == (2, 2)
    assert (step["eval/two/reward_mean"], step["eval/five/reward_mean"]) == (2, 5)
    assert "every task has its own data.path and rewards" in caplog.text


OWN_CODE = """
import os

def level(completions, value):
    return [value] * len(completions)

class Game:
    def __init__(self, prize):
        self.prize = prize

    def reset(self, prompt):
        return prompt

    def step(self, response):
        return None, self.prize, True
"""


def open_generator(tiny_model, tmp_path, tasks, rows):
    (tmp_path / "own.py").write_text(OWN_CODE)
    path = write(tmp_path / "rows.jsonl", rows)
    config = sampling_config(tiny_model(), path, tmp_path, tasks=tasks, rewards=[])
    return contextlib.closing(RolloutGenerator(config, Tokenizer(tiny_model()), 60))


def test_a_hundred_tasks_share_their_processes_and_keep_their_options(tiny_model, tmp_path):
    def task(number):
        return {
            "rewards": [{f"{tmp_path}/own.py:level": {"value": number}}],
            "rollout": {"environment": {f"{tmp_path}/own.py:Game": {"prize": 1000 * number}}},
        }

    def processes_for(count):
        before = set(psutil.Process(os.getpid()).children())
        tasks = {f"t{number}": task(number) for number in range(count)}
        with open_generator(tiny_model, tmp_path, tasks, [{"prompt": "q"}]) as generator:
            generator.use(Scripted())
            last = generator.tasks[f"t{count - 1}"]
            rollouts = asyncio.run(last.sample({0: last.prompts.get(0)}, STATE))
            assert rollouts.episodes[0][0].reward == 1001 * (count - 1)
            return len(set(psutil.Process(os.getpid()).children()) - before)

    assert processes_for(100) == processes_for(1) == 2


def test_a_task_whose_reward_lacks_its_column_is_named(tiny_model, tmp_path):
    tasks = {"sums": {"rewards": ["exact_match"]}}
    with pytest.raises(UserError, match=r"tasks\.sums: the reward `exact_match` cannot be called"):
        open_generator(tiny_model, tmp_path, tasks, [{"prompt": "q"}])


def test_a_tasks_template_variables_lie_between_the_runs_and_the_rows(tiny_model, tmp_path):
    chat = [{"role": "user", "content": "q"}]
    rows = [{"prompt": chat}, {"prompt": chat, "chat_template_kwargs": {"b": "row"}}]
    template = "{{ a }} {{ b }} {% for m in messages %}{{ m.content }}{% endfor %}"
    variables = {"chat_template": template, "a": "run", "b": "run"}
    config = sampling_config(
        tiny_model(),
        write(tmp_path / "rows.jsonl", rows),
        tmp_path,
        data={"chat_template_kwargs": variables},
        tasks={"plain": {}, "own": {"data": {"chat_template_kwargs": {"b": "task"}}}},
    )
    tokenizer = Tokenizer(tiny_model(), variables)
    with contextlib.closing(RolloutGenerator(config, tokenizer, 60)) as generator:
        prompts = [prompt for task in generator.tasks.values() for prompt in task.prompts]
    texts = [tokenizer.decode(prompt.ids.tolist()) for prompt in prompts]
    assert texts == ["run run q", "run row q", "run task q", "run row q"]


def test_the_eval_command_scores_each_task_with_no_training_data(mix):
    config, history, _ = mix
    model = f"model.path={config.output_dir / 'hf'}"
    unread = ["data.path=null", "tasks.chats.data.path=null", "parallel.tensor=1"]
    saved = config.output_dir / "config.yaml"
    result = commands.run(*commands.MEGATRON_RL, "eval", saved, model, *unread, "--json")
    scores = json.loads(result.stdout)
    assert scores["eval/chats/hard/prompts"] == 2
    trained = history.metrics[-1]["eval/words/reward_mean"]
    assert scores["eval/words/reward_mean"] == pytest.approx(trained)
