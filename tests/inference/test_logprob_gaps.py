"""The rule that tells wrong weights from rounding, on simulated gaps, and the probe's messages."""

import numpy as np
import pytest

from megatron_rl import UserError
from megatron_rl.algorithms.logprob_gaps import GapHistory, Gaps, sum_gaps
from megatron_rl.orchestrator.probe import LARGEST_GAP, judge_server
from tests.support.runs import sampling_config

# This is about the logit error that bfloat16 gives a real model.
ROUNDING = 0.05


def simulate(rng, error, prompts=16, tokens=200, certainty=3.0):
    """Return one server's gaps, for logits whose heavy-tailed errors differ between prompts."""
    logits = rng.normal(certainty, 2, (prompts, tokens))
    errors = error * rng.lognormal(0, 0.3, (prompts, 1)) * rng.standard_t(3, logits.shape)
    trainer, server = (-np.logaddexp(0, -values).ravel() for values in (logits, logits + errors))
    rows = sum_gaps(trainer, server, np.arange(prompts).repeat(tokens), prompts)
    return [Gaps(1.0, *row) for row in rows]


def started(rng, errors):
    """Return a history of one probe and five steps, for servers with these logit errors."""
    history = GapHistory("bfloat16", LARGEST_GAP)
    probe = {url: simulate(rng, error, 4, 32, certainty=0) for url, error in errors.items()}
    assert history.find_wrong("probe", probe) == []
    for _ in range(5):
        assert check(history, rng, errors) == []
    return history


def check(history, rng, errors, **sizes):
    gaps = {url: simulate(rng, error, **sizes) for url, error in errors.items()}
    return history.find_wrong("samples", gaps)


@pytest.mark.parametrize(("prompts", "tokens"), [(4, 1), (4, 32), (16, 200)])
def test_unequal_servers_pass_while_rounding_grows_and_certainty_swings(prompts, tokens):
    rng = np.random.default_rng(0)
    errors = {"fine": ROUNDING, "alike": ROUNDING, "coarse": 3 * ROUNDING}
    history = started(rng, errors)
    for step in range(200):
        grown = {url: error * (1 + step / 50) for url, error in errors.items()}
        sizes = {"prompts": prompts, "tokens": tokens, "certainty": rng.uniform(-2, 8)}
        assert check(history, rng, grown, **sizes) == []


@pytest.mark.parametrize(
    ("factors", "wrong"),
    [
        ({"a": 5, "b": 1}, ["a"]),
        ({"a": 5, "b": 5, "c": 1}, ["a", "b"]),
        ({"a": 3, "b": 3}, []),
        ({"a": 8, "b": 8}, ["a", "b"]),
        ({"a": 8}, ["a"]),
    ],
)
def test_a_smaller_jump_is_enough_if_another_server_has_none(factors, wrong):
    rng = np.random.default_rng(0)
    history = started(rng, dict.fromkeys(factors, ROUNDING))
    errors = {url: factor * ROUNDING for url, factor in factors.items()}
    assert check(history, rng, errors) == wrong


def test_a_server_that_drifts_away_slowly_is_found_by_the_others():
    rng = np.random.default_rng(0)
    history = started(rng, {"a": ROUNDING, "b": ROUNDING})
    found = [check(history, rng, {"a": ROUNDING * 1.03**n, "b": ROUNDING}) for n in range(50)]
    assert found[0] == []
    assert found[-1] == ["a"]


def test_one_prompt_that_is_far_off_is_not_held_against_its_server():
    rng = np.random.default_rng(0)
    history = started(rng, {"a": ROUNDING})
    gaps = simulate(rng, ROUNDING, prompts=3) + simulate(rng, 100 * ROUNDING, prompts=1)
    assert history.find_wrong("samples", {"a": gaps}) == []


def test_a_server_that_joins_late_may_round_coarsely_but_not_be_far_off():
    rng = np.random.default_rng(0)
    history = started(rng, {"a": ROUNDING})
    errors = {"a": ROUNDING, "coarse": 4 * ROUNDING, "wrong": 10 * ROUNDING}
    gaps = {url: simulate(rng, error, 4, 32, certainty=0) for url, error in errors.items()}
    assert history.find_wrong("probe", gaps) == ["wrong"]


def test_a_nan_counts_against_a_server_but_not_if_it_is_the_trainers():
    trainer = np.log([0.5, np.nan, 0.5, 0.5])
    server = np.log([np.nan, 0.5, 0.25, 0.1])
    sums = sum_gaps(trainer, server, np.array([0, 1, 2, -1]), 3)
    np.testing.assert_allclose(sums, [[10, 0.75, 1], [0, 0, 0], [np.log(2), 0.625, 1]])


@pytest.mark.parametrize(
    ("quantization", "allowed", "remedy"),
    [(None, 0.1, "set server.quantization: fp8"), ("fp8", 0.3, "--to hf --quantization fp8")],
)
def test_a_server_in_the_wrong_format_is_refused_with_the_remedy(quantization, allowed, remedy):
    rollout = {"source": "sglang"}
    server = {"quantization": quantization}
    config = sampling_config("model", "prompts.jsonl", "run", rollout=rollout, server=server)
    judge_server("url", allowed, allowed, config)
    with pytest.raises(UserError, match=remedy):
        judge_server("url", 2 * allowed, 2 * allowed, config)


def test_a_server_is_not_blamed_for_getting_harder_prompts_than_the_others():
    rng = np.random.default_rng(0)
    history = GapHistory("bfloat16", LARGEST_GAP)
    probe = {url: simulate(rng, 2 * ROUNDING, 4, 32, certainty=0) for url in "ab"}
    assert history.find_wrong("probe", probe) == []
    for certainty_of_b in (7, 7, 1):
        gaps = {
            url: simulate(rng, 2 * ROUNDING, tokens=4000, certainty=certainty)
            for url, certainty in (("a", 7), ("b", certainty_of_b))
        }
        assert history.find_wrong("samples", gaps) == []


def test_samples_that_stay_far_off_with_new_weights_that_pass_a_probe_become_the_baseline():
    """Long contexts can round far worse than a probe does, which must not end the run."""
    rng = np.random.default_rng(0)
    history = started(rng, {"a": ROUNDING})
    far_off = {"a": simulate(rng, 40 * ROUNDING)}
    assert history.find_wrong("samples", far_off) == ["a"]
    history.forget_samples("a")
    assert history.find_wrong("samples", far_off) == ["a"]
    assert history.find_wrong("samples", far_off, just_probed={"a"}) == []
    assert history.find_wrong("samples", far_off) == []
