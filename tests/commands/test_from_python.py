"""`megatron_rl.train` from a script and a notebook, with dicts, datasets and closures."""

import dataclasses
import json
import re
import signal
import sys
import threading

import datasets
import pytest

import megatron_rl
from megatron_rl.config import Hook
from megatron_rl.monitor.report import write_report
from tests.support import commands
from tests.support.rollouts import write
from tests.support.runs import read_metrics, sampling_config

ROWS = [{"prompt": "q" * length, "letter": letter} for length, letter in enumerate("abcd", 1)]

# This script has no `if __name__ == "__main__"`, because users' scripts must not need one.
PROGRAM = """
import json, megatron_rl
from datasets import Dataset

def closeness(weight):
    def reward(completions, letter):
        return [weight * sum(c > l for c in text) for text, l in zip(completions, letter)]
    return reward

print("started")
steps = megatron_rl.train(
    {settings}, data=Dataset.from_list({rows}), rewards=[closeness(2)], nproc={nproc}
)
print("returned " + json.dumps([step["reward_mean"] for step in steps]), flush=True)
"""


def settings_for(model, folder):
    """Return a config, as a dict, that has neither data nor rewards."""
    rollout = {"groups_per_step": 2, "group_size": 4, "max_new_tokens": 6}
    return {"output_dir": str(folder), "model": {"path": str(model)}, "rollout": rollout}


@pytest.fixture(scope="module")
def from_files(tiny_model, tmp_path_factory):
    """Train from a YAML config, a data file and a reward file, and return each step's reward.

    The tests give the same data and reward as Python objects, and must get the same rewards.
    """
    folder = tmp_path_factory.mktemp("files")
    (folder / "reward.py").write_text(
        "def f(completions, letter):\n"
        "    return [2 * sum(c > l for c in text) for text, l in zip(completions, letter)]"
    )
    settings = settings_for(tiny_model(), folder / "run") | {"rewards": [f"{folder}/reward.py:f"]}
    settings["data"] = {"path": str(write(folder / "rows.jsonl", ROWS))}
    (folder / "config.yaml").write_text(json.dumps(settings))
    steps = megatron_rl.train(folder / "config.yaml")
    assert steps == read_metrics(folder / "run")
    assert len({step["reward_mean"] for step in steps}) == 2
    return [step["reward_mean"] for step in steps]


def test_a_dict_a_dataset_and_closures_give_the_run_that_files_give(
    from_files, tiny_model, tmp_path
):
    factor = 2

    def reward(completions, letter):
        pairs = zip(completions, letter, strict=True)
        return [factor * sum(char > limit for char in text) for text, limit in pairs]

    data = datasets.Dataset.from_list([{"prompt": "no", "letter": "z"}, *ROWS[::-1]])
    arguments = {
        "data": data.select([4, 3, 2, 1]),
        "eval_data": {"a": ROWS[:1], "b": data},
        "rewards": [reward, {lambda completions: [1] * len(completions): {"weight": 0}}],
    }
    settings = settings_for(tiny_model(), tmp_path)
    settings["rollout"] |= {"filters": [lambda group: group]}
    first = megatron_rl.train(settings | {"train": {"steps": 1}}, **arguments)
    both = megatron_rl.train(settings | {"train": {"steps": 2}}, **arguments)
    assert both[:1] == first, "a resumed run returns its earlier steps too"
    assert first[0]["reward_mean"] == first[0]["reward/reward"] == from_files[0]
    assert both[1]["reward_mean"] == from_files[1]
    assert (both[1]["eval/a/prompts"], both[1]["eval/b/prompts"]) == (1, 5)
    assert "Reward: &lt;lambda&gt;" in write_report(tmp_path).read_text()


def test_an_environment_may_be_a_class_and_arguments_override_the_config(
    tiny_model, prompts, tmp_path
):
    class TwoTurns:
        def reset(self, prompt):
            self.turns = 0
            return prompt

        def step(self, response):
            self.turns += 1
            return "more", None, self.turns == 2

    config = sampling_config(tiny_model(), prompts, tmp_path, rollout={"environment": TwoTurns})
    (step,) = megatron_rl.train(
        config, data=ROWS[:2], rewards=lambda transcripts: list(map(len, transcripts))
    )
    assert (step["turns_mean"], step["reward_mean"]) == (2, 4)


def test_bad_arguments_raise_user_errors_that_name_the_mistake(tiny_model, tmp_path):
    lock = threading.Lock()
    settings = settings_for(tiny_model(), tmp_path)
    good = {"data": ROWS, "rewards": lambda completions: [0] * len(completions)}
    for arguments, words in [
        ({"data": None}, "data.path must name"),
        ({"data": ["a question"]}, "<data>, row 1 must be a dict, not"),
        ({"data": {"prompt": ["a"]}}, "list of dicts or a `datasets.Dataset`"),
        ({"data": [{"question": "a"}]}, "prompt"),
        ({"eval_data": {"a/b": ROWS}}, "cannot be called `a/b`"),
        ({"rewards": [lambda completions, solution: []]}, "'solution'"),
        ({"rewards": [lambda completions: [lock.locked()]]}, "cannot be sent there.*lock"),
        ({"nproc": 0}, "nproc"),
    ]:
        with pytest.raises(megatron_rl.UserError, match=words):
            megatron_rl.train(settings, **good | arguments)


SPAWNED = """
import contextlib, multiprocessing
from megatron_rl.config import Reward
from megatron_rl.rollout.rewards import start_rewards

def reward(completions):
    return [1] * len(completions)

def rank():
    with contextlib.ExitStack() as cleanup:
        rewards = start_rewards({"": [Reward.model_validate(reward)]}, 60, cleanup)[""]
        assert rewards.functions[0].pool.first_worker.call(bool)

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=rank)
    process.start()
    process.join()
    exit(process.exitcode)
"""


@pytest.mark.slow
def test_a_reward_from_a_script_that_spawns_its_ranks_reaches_the_reward_process(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNED)
    assert commands.run(sys.executable, tmp_path / "script.py").stderr == ""


def test_an_option_that_is_an_object_is_saved_as_its_type_name():
    judge = dataclasses.make_dataclass("Judge", ["key"])("secret")
    urls = iter(["a"])
    options = {"judges": [judge], "urls": urls, "bytes": b"\xff", "plain": {"a": (1, None)}}
    saved = {"judges": ["<Judge>"], "urls": "<list_iterator>", "bytes": "<bytes>"}
    dumped = Hook.model_validate({"score": options}).model_dump(mode="json")
    assert dumped == {"score": saved | {"plain": {"a": [1, None]}}}
    assert list(urls) == ["a"]


def printed_rewards(output):
    """Return each list of rewards that `PROGRAM` printed in `output`."""
    return list(map(json.loads, re.findall(r"returned (\[.*?\])", output)))


@pytest.mark.slow
def test_a_script_under_torchrun_gets_each_runs_metrics_on_every_rank(
    from_files, tiny_model, tmp_path
):
    settings = settings_for(tiny_model(), tmp_path / "run") | {"parallel": {"tensor": 2}}
    again = settings | {"output_dir": str(tmp_path / "again")}
    first = PROGRAM.format(settings=settings, rows=ROWS, nproc=1)
    second = PROGRAM.format(settings=again, rows=ROWS, nproc=1)
    # Rank 1 starts the second run a second after rank 0.
    late = "import os, time; time.sleep(int(os.environ['RANK']))"
    (tmp_path / "script.py").write_text(first + late + second)
    launch = *commands.TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    assert printed_rewards(commands.run(*launch, tmp_path / "script.py").stdout) == [from_files] * 4


@pytest.mark.slow
def test_a_notebook_trains_on_one_rank_and_on_two(from_files, tiny_model, tmp_path):
    import nbclient
    import nbformat

    cells = [
        PROGRAM.format(settings=settings_for(tiny_model(), tmp_path / name), rows=ROWS, nproc=nproc)
        for name, nproc in {"one": 1, "two": 2, "again": 1}.items()
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=300).execute(env=commands.environment())
    for cell in notebook.cells:
        shown = "".join(
            part.get("text") or part.get("data", {}).get("text/plain", "") for part in cell.outputs
        )
        assert printed_rewards(shown) == [from_files]
        assert shown.count("started") == 1
        assert "step 2/2" in shown


@pytest.mark.slow
def test_with_nproc_ctrl_c_saves_and_a_ranks_error_reaches_the_caller(tiny_model, tmp_path):
    settings = settings_for(tiny_model(), tmp_path) | {"train": {"steps": 10_000}}
    program = PROGRAM.format(settings=settings, rows=ROWS, nproc=2)
    with commands.started(sys.executable, "-c", program, forked=True) as script:
        metrics = tmp_path / "metrics.jsonl"
        commands.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
        script.send_signal(signal.SIGINT)
        (steps,) = printed_rewards(commands.finish(script).stdout)
    assert (tmp_path / "checkpoints" / f"step_{len(steps)}").is_dir()

    with pytest.raises(megatron_rl.UserError, match="'solution'"):
        megatron_rl.train(settings, data=ROWS, rewards=lambda completions, solution: [], nproc=2)
