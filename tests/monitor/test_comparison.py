"""The table of settings and results that opens a report on several runs."""

import html
import math
import re
import shutil
from pathlib import Path

import pytest
import yaml

import megatron_rl
from megatron_rl.config.redaction import redacted_text
from megatron_rl.monitor.report import write_report
from tests.support.reports import HOSTILE, browser_page, record_run

RELEASED = Path(__file__).parents[1] / "released"
REWARDS = {"reward_mean": [0.5]}


def table_of(*folders):
    """Write a report on the runs. Return the cells of its first table by their row's first cell."""
    page = write_report(*folders).read_text()
    rows = {}
    for row in re.findall("<tr.*?</tr>", page.partition("</table>")[0]):
        cells = re.findall("<t[hd].*?</t[hd]>", row.replace("<wbr>", ""))
        first, *others = (
            html.unescape(" ".join(re.sub("<.*?>", " ", cell).split())) for cell in cells
        )
        rows[first] = others
    return rows


def settings_of(*folders):
    """Return the rows of the table that are about settings."""
    return {
        key: cells for key, cells in table_of(*folders).items() if re.fullmatch(r"\S+\.\S+", key)
    }


def test_the_table_has_the_settings_that_differ_and_the_best_and_last_results(tmp_path):
    reinforcement = {
        "reward_mean": [0.25, 0.75, 0.75, 0.5],
        "loss": [0.1, -0.1, 0.1, 0.1],
        "eval/initial_reward_mean": [0.9, None, None, None],
        "eval/reward_mean": [None, 0.8, None, None],
    }
    supervised = {
        "loss": [3, 0, 1, math.nan],
        "kept_tokens": [5, 0, 5, 5],
        "eval/loss": [None, 1.5, None, 2.5],
        "reward_mean": [math.nan] * 4,
    }
    folders = [
        record_run(tmp_path / "a" / "run", reinforcement, optimizer={"lr": 0.5}),
        record_run(tmp_path / "b" / "run", supervised, loss={"policy": "sft"}),
        record_run(tmp_path / "c" / "own", {"win_rate": [0.4, 0.3]}, seed=7),
    ]
    assert table_of(*folders) == {
        "": ["a/run", "b/run", "own"],
        "Settings that differ": [""],
        "seed": ["0", "0", "7"],
        "loss.policy": ["ppo", "sft", "ppo"],
        "optimizer.lr": ["0.5", "1e-06", "1e-06"],
        "Results": [""],
        "eval/reward_mean higher is better": [
            "best 0.9 at step 0 last 0.8 at step 2",
            *["none"] * 2,
        ],
        "eval/loss lower is better": ["none", "best 1.5 at step 2 last 2.5 at step 4", "none"],
        "win_rate higher is better": ["none", "none", "best 0.4 at step 1 last 0.3 at step 2"],
        "reward_mean higher is better": ["best 0.75 at step 2 last 0.5 at step 4", "none", "none"],
        "loss lower is better": ["none", "best 1 at step 3 last not finite at step 4", "none"],
    }


def test_the_metric_that_chooses_a_runs_best_export_is_the_first_result(tmp_path):
    metrics = {"eval/reward_mean": [1, 1], "response_length_mean": [9, 7]}
    shortest = record_run(tmp_path / "a", metrics, checkpoint={"keep_best": "response_length_mean"})
    table = table_of(shortest, record_run(tmp_path / "b", metrics))
    assert list(table.items())[-2] == (
        "response_length_mean lower is better",
        ["best 7 at step 2 last 7 at step 2"] * 2,
    )


def test_a_sweep_has_a_row_for_each_run_even_if_one_has_no_step_yet(tmp_path):
    folders = [
        record_run(tmp_path / f"seed_{seed}", {"reward_mean": [seed] * seed}, seed=seed)
        for seed in range(7)
    ]
    table = table_of(*folders)
    assert table[""] == ["seed", "reward_mean higher is better"]
    assert table["seed_0"] == ["0", "none"]
    assert table["seed_6"] == ["6", "best 6 at step 1 last 6 at step 6"]


@pytest.mark.parametrize("release", ["bf2819d", "3516665/critic"])
def test_the_keys_that_a_released_run_lacks_are_no_differences(release, tmp_path):
    old = tmp_path / "old"
    shutil.copytree(RELEASED / release / "run", old, ignore=shutil.ignore_patterns("checkpoints"))
    settings = yaml.safe_load((old / "config.yaml").read_text())
    assert "No setting differs" in table_of(old, record_run(tmp_path / "same", REWARDS, **settings))

    settings["data"]["skip_flat_passes"] = 2
    changed = record_run(tmp_path / "changed", REWARDS, **settings)
    assert settings_of(old, changed) == {"data.skip_flat_passes": ["not set", "2"]}


def test_a_task_that_inherits_a_setting_differs_from_one_that_clears_it(tmp_path):
    inherits = record_run(tmp_path / "a", REWARDS, tasks={"sums": {}})
    clears = record_run(tmp_path / "b", REWARDS, tasks={"sums": {"data": {"eval_path": None}}})
    assert settings_of(inherits, clears) == {"tasks.sums.data.eval_path": ["not set", "null"]}


def test_no_credential_in_a_saved_config_reaches_the_page(tmp_path):
    secret = record_run(
        tmp_path / "secret",
        REWARDS,
        rewards=[{"mine.py:score": {"token": "SECRET", "mode": "strict", "api_key": "replaced"}}],
        loss={"policy": {"mine.py:loss": {"token": "SECRET"}}},
        rollout={"urls": ["http://me:SECRET@node7:8000"]},
        server={"command": "env HF_TOKEN=SECRET vllm serve --api-key SECRET --port 1"},
        distillation={"teacher": "http://node8:8000?key=SECRET"},
        trackers=[{"wandb": {"settings": {"key": "SECRET"}}}],
    )
    # Earlier releases saved options such as `api_key` as they were.
    config = secret / "config.yaml"
    config.write_text(config.read_text().replace("<hidden>", "SECRET"))
    plain = record_run(tmp_path / "plain", REWARDS)
    assert table_of(plain, secret)["server.command"] == [
        "null",
        "env HF_TOKEN=<hidden> vllm serve --api-key <hidden> --port 1",
    ]
    for folders in ([plain, secret], [secret]):
        assert "SECRET" not in write_report(*folders).read_text()
    assert "strict" in table_of(plain, secret)["rewards"][1]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("postgres://me:p@ss@db/rows?ssl=1", "postgres://<hidden>@db/rows?<hidden>"),
        ("https://hooks.example/T0/B0/abc", "https://hooks.example/<hidden>"),
        ("serve --api-key one two --port 1", "serve --api-key <hidden> --port 1"),
        ("-H 'Authorization: Bearer abc' -v", "-H 'Authorization: <hidden> -v"),
        ('{"password": "a b", "n": 1}', '{"password": <hidden>, "n": 1}'),
        ({"client": ["sk-" + "a1" * 12]}, '{"client": ["<hidden>"]}'),
        ({"keys": ["a", "b"], "use_token": True}, '{"keys": "<hidden>", "use_token": true}'),
        ("", '""'),
    ],
)
def test_credentials_are_hidden_within_any_value(value, text):
    assert redacted_text("rewards", value) == text


@pytest.mark.parametrize(
    "text",
    [
        "http://judge:8000/v1",
        "serve --max-num-batched-tokens 8192 --tokenizer mine",
        "Find the key to the door.",
        "runs/task-with-a-very-long-name/hf_steps/step_100",
    ],
)
def test_ordinary_values_are_not_hidden(text):
    assert redacted_text("rewards", text) == text


def test_a_config_that_cannot_be_read_is_named(tmp_path):
    folder = record_run(tmp_path / "run", REWARDS)
    with (folder / "config.yaml").open("a") as file:
        file.write("later_setting: 1\n")
    with pytest.raises(
        megatron_rl.UserError, match=r"run/config.yaml: unknown key `later_setting`"
    ):
        write_report(folder)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 12])
def test_in_a_browser_users_text_stays_text_and_each_run_has_its_own_line(count, tmp_path):
    name = HOSTILE.replace("/", "")
    folders = [
        record_run(
            tmp_path / f"{name}{index}",
            {HOSTILE: [0, index]},
            data={"system_prompt": f"{HOSTILE * 50}{index}"},
        )
        for index in range(count)
    ]
    with browser_page(width=360) as page:
        page.goto(write_report(*folders).as_uri())
        assert page.locator("script, img").count() == 0
        cells = page.locator("#comparison div").all_text_contents()
        assert {f"{name}1", HOSTILE, f"{HOSTILE * 50}1"} <= set(cells)
        styles = page.locator("polyline").evaluate_all(
            "all => all.map(e => getComputedStyle(e)).map(s => s.stroke + s.strokeDasharray)"
        )
        assert len(set(styles)) == count
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
