"""The HTML report, and the traces from which it is made."""

import json
import math
import re
import shutil
from collections import Counter

import pytest
import torch

import megatron_rl
from megatron_rl.engine.verification.reference import score
from megatron_rl.engine.verification.reference_model import load_reference
from megatron_rl.monitor import curves
from megatron_rl.monitor.report import write_report
from tests.support.ranks import run_ranks
from tests.support.reports import HOSTILE, browser_page
from tests.support.rollouts import TEMPERATURE, write
from tests.support.runs import TOKEN_MASK, file_config, read_metrics

CORRECTIONS = TOKEN_MASK | {
    "outlier_token_is_threshold_high": 1.45,
    "sequence_mask_metric": "geometric",
    "geo_mask_low": 0.95,
    "geo_mask_high": 1.05,
}


@pytest.fixture(scope="module")
def run(tiny_model, rollout_file, tmp_path_factory):
    """Train on eight ranks with every group of every step traced, and return the run's folder."""
    folder = tmp_path_factory.mktemp("run")
    rows = list(map(json.loads, rollout_file("single_turn").read_text().splitlines()))
    rows[-1] = {
        "group_id": 11,
        "prompt": HOSTILE,
        "response": HOSTILE,
        "reward": 0,
        "finish_reason": HOSTILE,
    }
    rows = [
        row | {"group_id": HOSTILE if row["group_id"] == 11 else row["group_id"]} for row in rows
    ]
    config = file_config(
        tiny_model(),
        write(folder / "rollouts.jsonl", rows),
        folder,
        parallel={"tensor": 2, "pipeline": 2},
        train={"micro_batch_tokens": 40, "minibatches": 2},
        off_policy_correction=CORRECTIONS,
        report={"every": 1, "groups": 4},
    )
    run_ranks(8, megatron_rl.train, config)
    return folder


def trace_of(run, step):
    """Read one step's trace from a run's folder."""
    return json.loads((run / "traces" / f"step_{step}.json").read_text())


def tokens_of(trace):
    """Return the response tokens of all the samples in a trace."""
    return [
        token
        for group in trace["groups"]
        for sample in group["samples"]
        for token in sample["tokens"]
    ]


def test_the_traced_tokens_that_each_stage_removed_match_the_metrics(run):
    seen = Counter()
    for step in read_metrics(run):
        trace = trace_of(run, step["step"])
        fates = Counter(token["fate"] for token in tokens_of(trace))
        counted = {
            name.rpartition("/")[2]: count
            for name, count in step.items()
            if name.startswith("tokens/")
        }
        assert counted.pop("sampled") == fates.total()
        assert fates == +Counter(counted | {"kept": step["kept_tokens"]})
        assert sum(trace["histogram"]) == step["trainable_tokens"]
        seen += fates
    assert len(seen) == 7


def test_a_trace_holds_the_right_logprob_and_advantage_of_each_token(run, tiny_model):
    reference = load_reference(tiny_model())
    for group, shown in zip(
        megatron_rl.RolloutFiles(run / "rollouts.jsonl", tiny_model()),
        trace_of(run, 1)["groups"],
        strict=False,
    ):
        rewards = torch.tensor([sample.reward for sample in group if sample.reward is not None])
        for sample, described in zip(group, shown["samples"], strict=True):
            trained = [token for token in described["tokens"] if "old_logprob" in token]
            if sample.reward is None or sample.truncated:
                assert not trained
                continue
            logprobs = score(reference, sample, TEMPERATURE)[0].tolist()
            assert [token["old_logprob"] for token in trained] == pytest.approx(logprobs, abs=1e-5)
            advantage = float((sample.reward - rewards.mean()) / rewards.std())
            for token in trained:
                assert token["advantage"] == pytest.approx(advantage, abs=1e-4)
                ratio = math.exp(
                    token["old_logprob"] - (token["rollout_logprob"] or token["old_logprob"])
                )
                assert token["fate"] == "outlier_mask" or (token["fate"] == "token_mask") != (
                    0.8 <= ratio <= 1.28
                )


def test_no_built_in_metric_is_taken_for_a_users_metric(run):
    assert "Your metrics" not in curves.sections({"run": read_metrics(run)})


def test_a_long_run_in_progress_gives_a_small_report(run, tmp_path):
    shutil.copy(run / "config.yaml", tmp_path)
    (tmp_path / "traces").mkdir()
    row = read_metrics(run)[0]
    trace = trace_of(run, 1)
    for sample in (sample for group in trace["groups"] for sample in group["samples"]):
        sample["tokens"] *= 100
    trace_text = json.dumps(trace)
    for step in range(200, 3_001, 200):
        (tmp_path / "traces" / f"step_{step}.json").write_text(trace_text)
    lines = "".join(
        json.dumps(row | {"step": step, "grad_norm": None}) + "\n" for step in range(1, 3_001)
    )
    (tmp_path / "metrics.jsonl").write_text(lines + '{"step": 3001, "lo')
    page = write_report(tmp_path).read_text()
    assert "3,000 steps" in page
    assert page.count('class="step"') == 8
    assert max(points.count(",") for points in re.findall(r'points="(.*?)"', page)) == 300
    assert len(page) < 6_000_000


def test_a_folder_needs_a_metrics_file_but_no_finished_step(run, tmp_path):
    with pytest.raises(megatron_rl.UserError, match="is not a run's folder"):
        write_report(tmp_path)
    shutil.copy(run / "config.yaml", tmp_path)
    (tmp_path / "metrics.jsonl").touch()
    assert "No step has finished yet" in write_report(tmp_path).read_text()


@pytest.mark.slow
def test_in_a_browser_the_report_shows_the_right_numbers_and_runs_no_quoted_html(run):
    with browser_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        url = write_report(run).as_uri()
        page.goto(url)

        assert requests == [url]
        assert page.locator("script, img").count() == 0
        for part in (".tokens", ".prompt", "h3"):
            assert any(
                HOSTILE in text for text in page.locator(f"#step-3 {part}").all_text_contents()
            )

        *_, after_masks, kept = (
            row.split()[-1] for row in page.locator("#funnel tr").all_inner_texts()
        )
        assert after_masks == kept == str(sum(step["kept_tokens"] for step in read_metrics(run)))
        assert page.locator("#histogram .bound-name").all_text_contents() == [
            "token mask 0.8",
            "token mask 1.28",
            "outlier 1.45",
        ]
        assert page.locator(".curves polyline").count() >= 8

        tokens = tokens_of(trace_of(run, 3))
        spans = page.locator("#step-3 .tokens span")
        struck = spans.evaluate_all(
            "all => all.map(e => getComputedStyle(e).textDecorationLine == 'line-through')"
        )
        assert struck == [token["fate"] != "kept" for token in tokens]
        index = [token["fate"] for token in tokens].index("token_mask")
        token = tokens[index]
        spans.nth(index).hover()
        tip, colour = spans.nth(index).evaluate(
            "e => [getComputedStyle(e, '::after').content, getComputedStyle(e).backgroundColor]"
        )
        assert tip.startswith('"token mask')
        assert f"trainer logprob {token['old_logprob']:.3f}" in tip
        assert f"advantage {token['advantage']:.3f}" in tip
        assert colour != "rgba(0, 0, 0, 0)"
