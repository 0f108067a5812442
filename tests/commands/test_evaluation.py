"""Tests of evaluation on held-out sets, during training and with `megatron-rl eval`."""

import itertools
import json
from statistics import fmean

import pytest

import megatron_rl
from megatron_rl.rollout.evaluation import pass_at
from tests.support import commands
from tests.support.commands import MEGATRON_RL
from tests.support.rollouts import write
from tests.support.runs import sampling_config

SAMPLES = 6
PASS_REWARD = 0.6


def pass_at_k_by_enumeration(passed, k):
    """Return the share of all subsets of `k` flags in `passed` that have a true flag."""
    return fmean(map(any, itertools.combinations(passed, k)))


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for samples in range(1, 8):
        for passed, k in itertools.product(range(samples + 1), range(1, samples + 1)):
            flags = [index < passed for index in range(samples)]
            assert pass_at(k, samples, passed) == pytest.approx(pass_at_k_by_enumeration(flags, k))


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """Train two steps with two held-out sets, and return the config and the steps' metrics."""
    folder = tmp_path_factory.mktemp("evaluated")
    files = {
        name: write(folder / f"{name}.jsonl", [{"prompt": name + "?" * n} for n in range(size)])
        for name, size in {"train": 4, "easy": 3, "hard": 5}.items()
    }
    config = sampling_config(
        tiny_model(),
        files.pop("train"),
        folder / "run",
        data={"eval_path": files},
        eval={"samples": SAMPLES, "pass_reward": PASS_REWARD, "every": 1},
    )
    return config, megatron_rl.train(config)


def test_the_metrics_of_every_held_out_set_match_its_saved_episodes(run):
    config, (first, second) = run
    for step, metrics, prefix in ((0, first, "initial_"), (1, first, ""), (2, second, "")):
        lines = (config.output_dir / "evals" / f"step_{step}.jsonl").read_text().splitlines()
        rows = list(map(json.loads, lines))
        assert len({row["response"] for row in rows}) > 8, "the sampled responses should differ"
        for name, size in {"easy/": 3, "hard/": 5, "": 8}.items():
            set_rows = [row for row in rows if name in ("", row["set"] + "/")]
            assert all(row["prompt"].startswith(row["set"]) for row in set_rows)
            passed = [
                [row["reward"] >= PASS_REWARD for row in group]
                for _, group in itertools.groupby(set_rows, lambda row: row["prompt"])
            ]
            assert list(map(len, passed)) == [SAMPLES] * size
            expected = {"reward_mean": fmean(row["reward"] for row in set_rows)} | {
                f"pass@{k}": fmean(pass_at_k_by_enumeration(group, k) for group in passed)
                for k in (1, 2, 4, 6)
            }
            assert {key: metrics[f"eval/{name}{prefix}{key}"] for key in expected} == pytest.approx(
                expected
            )
    assert 0 < second["eval/pass@1"] < second["eval/pass@4"]
    assert "eval/pass@3" not in second


@pytest.mark.slow
def test_the_eval_command_reproduces_a_runs_first_evaluation_and_changes_none_of_its_files(
    run, tmp_path
):
    config, (first, _) = run
    modified_times = {path: path.stat().st_mtime_ns for path in config.output_dir.rglob("*")}
    command = [*MEGATRON_RL, "eval", config.output_dir / "config.yaml", "data.path=null"]
    saved = tmp_path / "episodes.jsonl"
    reported = json.loads(commands.run(*command, "--json", "--nproc=2", f"--save={saved}").stdout)
    initial = {key.replace("initial_", ""): first[key] for key in first if "initial_" in key}
    assert reported == initial
    assert saved.read_text() == (config.output_dir / "evals" / "step_0.jsonl").read_text()
    assert modified_times == {
        path: path.stat().st_mtime_ns for path in config.output_dir.rglob("*")
    }

    assert "already exists" in commands.run(*command, f"--save={saved}", status=2).stderr
    assert "eval_path" in commands.run(*command, "data.eval_path=null", status=2).stderr


@pytest.mark.slow
def test_the_eval_command_needs_no_training_settings_and_prints_a_table(run, tiny_model, tmp_path):
    sets = {"[odd]": run[0].data.eval_sets["easy"]}
    settings = {"model": {"path": str(tiny_model())}, "data": {"eval_path": sets}}
    settings |= {"rewards": [{"regex": {"pattern": "^"}}], "rollout": {"max_new_tokens": 3}}
    (tmp_path / "eval.yaml").write_text(json.dumps(settings))
    output = commands.run(*MEGATRON_RL, "eval", tmp_path / "eval.yaml").stdout
    header, *rows = map(str.split, output.splitlines())
    assert header == ["all", "[odd]"]
    assert ["prompts", "3", "3"] in rows
    assert ["pass@1", "1.000", "1.000"] in rows

    (tmp_path / "broken.py").write_text("def score(completions): raise KeyError('its own words')")
    broken = f"rewards=[{tmp_path}/broken.py:score]"
    errors = commands.run(*MEGATRON_RL, "eval", tmp_path / "eval.yaml", broken, status=1).stderr
    assert "its own words" in errors
    assert "no episode got a reward" in errors
