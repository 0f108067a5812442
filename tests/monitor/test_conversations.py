"""What the report shows of episodes: their turns and branches, long responses, and several runs."""

import json
import re
import shutil

import pytest

import megatron_rl
from megatron_rl.monitor.conversations import read_traces
from megatron_rl.monitor.report import write_report
from tests.support import models
from tests.support.reports import browser_page
from tests.support.rollouts import write
from tests.support.runs import file_config, saved_rows

FIRST = "<s>u:Q</s><s>a:"
LEFT = f"{FIRST}one</s><s>u:L</s><s>a:"
RIGHT = f"{FIRST}one</s><s>u:R</s><s>a:"
# These are the prompt and the response of each turn, in the order in which they were sampled.
BRANCHING = [
    (FIRST, "one"),
    (LEFT, "left"),
    (RIGHT, "right"),
    (f"{LEFT}left</s><s>u:on</s><s>a:", "deeper"),
    ("<s>u:summary</s><s>a:", "last"),
]
LONG = "START" + "." * 1500 + "END"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Train on 20 plain episodes, one that branches and a long one. Return the config."""
    folder = tmp_path_factory.mktemp("conversations")
    model = models.save("llama", folder / "model", max_position_embeddings=4096)
    rows = [{"prompt": FIRST, "response": "plain", "reward": 0.5} for _ in range(20)]
    rows += [
        {"prompt": prompt, "response": response, "reward": None, "trajectory_id": "tree"}
        for prompt, response in BRANCHING
    ]
    rows[-1] |= {"reward": 1, "exit_status": "Submitted", "rewards": {"judge": 1, "note": "text"}}
    rows.append({"prompt": "HEAD" + "-" * 900 + "TAIL", "response": LONG, "reward": 0})
    rollouts = write(folder / "rollouts.jsonl", [row | {"group_id": "q"} for row in rows])
    config = file_config(
        model,
        rollouts,
        folder / "run",
        rollout={"filters": [], "save": True},
        off_policy_correction={},
    )
    megatron_rl.train(config)
    return config


def episodes_of(run, max_tokens=40_000):
    """Return the episodes that the report would show within a budget of tokens."""
    (trace,) = read_traces(run.output_dir / "traces", 1, max_tokens)
    return trace["groups"][0]["episodes"]


def text_of(tokens):
    """Join a trace's tokens into their text."""
    return "".join(token["text"] for token in tokens)


def test_each_turn_is_listed_under_the_turn_that_it_continues(run):
    shown = [
        (turn["turn"], turn["parent"], turn["depth"], turn["prompt"], text_of(turn["tokens"]))
        for turn in episodes_of(run)[-2]
    ]
    assert shown == [
        (1, None, 0, FIRST, "one</s>"),
        (2, 1, 1, "<s>u:L</s><s>a:", "left</s>"),
        (4, 2, 1, "<s>u:on</s><s>a:", "deeper</s>"),
        (3, 1, 1, "<s>u:R</s><s>a:", "right</s>"),
        (5, None, 0, "<s>u:summary</s><s>a:", "last</s>"),
    ]


def test_long_texts_keep_their_start_and_their_end(run):
    (turn,) = episodes_of(run)[-1]
    start = turn["tokens"][: turn["gap_at"]]
    end = turn["tokens"][turn["gap_at"] :]
    assert (text_of(start)[:5], text_of(end)[-7:]) == ("START", "END</s>")
    assert len(turn["tokens"]) + turn["tokens_left_out"] == len(LONG) + 1
    assert all(token["fate"] == "kept" and token["advantage"] < 0 for token in end)
    assert (turn["prompt_start"][:4], turn["prompt"][-4:]) == ("HEAD", "TAIL")


def test_the_best_and_the_worst_episode_are_the_last_to_be_left_out(run):
    assert len(episodes_of(run)) == 16
    assert [turns[0]["reward"] for turns in episodes_of(run, max_tokens=1400)] == [1, 0]
    assert [len(turns) for turns in episodes_of(run, max_tokens=1)] == [5]


def test_saved_rollouts_hold_their_text(run):
    rows = [row for row in saved_rows(run, 1) if row["trajectory_id"] == "tree"]
    assert "".join(row["prompt"] + row["response"] for row in rows[:2]) == f"{LEFT}left</s>"


def test_the_responses_of_a_preference_pair_are_shown_as_chosen_and_rejected(run, tmp_path):
    pairs = write(tmp_path / "pairs.jsonl", [{"prompt": "Q", "chosen": "y", "rejected": "n"}])
    settings = {"output_dir": tmp_path / "run", "model": run.model, "checkpoint": {"every": 0}}
    megatron_rl.train(settings | {"data": {"path": pairs}, "loss": {"policy": "dpo"}})
    page = write_report(tmp_path / "run").read_text()
    shown = re.findall(r'class="about".*?<b>(.*?)</b>.*?data-tip=".*?">(.)', page, re.DOTALL)
    assert shown == [("chosen", "y"), ("rejected", "n")]
    assert re.findall("<h2>(.*?)</h2>", page)[0] == "Preferences"


@pytest.mark.slow
def test_a_comparison_of_two_runs_renders_in_a_narrow_browser(run, tmp_path):
    folders = [shutil.copytree(run.output_dir, tmp_path / name / "run") for name in "ab"]
    (step,) = map(json.loads, (folders[1] / "metrics.jsonl").read_text().splitlines())
    write(folders[1] / "metrics.jsonl", [step, step | {"step": 2, "reward_mean": 9}])
    with browser_page(width=400) as page:
        page.goto(write_report(*folders).as_uri())

        reward = page.locator("figure").first
        assert reward.locator("figcaption").inner_text() == "Reward: mean a/run 0.5 b/run 9"
        lines = reward.locator("polyline")
        assert len(set(lines.evaluate_all("all => all.map(e => getComputedStyle(e).stroke)"))) == 2
        assert "waiting for rollouts" in page.locator("#times-run-2").inner_text()

        page.locator("#step-1 > summary").click()
        tree = page.locator("#step-1 .episode", has_text="Submitted")
        assert "judge 1" in tree.inner_text()
        assert tree.locator(".note").all_inner_texts() == [
            "turn 1",
            "turn 2 · branches from turn 1",
            "turn 4 · continues turn 2",
            "turn 3 · branches from turn 1",
            "turn 5 · starts a new context",
        ]
        edges = [turn.bounding_box()["x"] for turn in tree.locator(".turn").all()]
        assert edges[0] == edges[4] < edges[1] == edges[2] == edges[3]
        long = page.locator("#step-1 .tokens").last.inner_text()
        assert (long[:5], "[485 tokens left out]" in long, long[-7:]) == ("START", True, "END</s>")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
