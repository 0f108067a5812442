"""The order in which a run takes the groups of rollout files and SFT data."""

import contextlib
import json

import pytest

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.orchestrator.feeds import FileFeed
from megatron_rl.runtime.event_loop import EventLoop
from megatron_rl.sources import sft_trial
from tests.support.rollouts import write
from tests.support.runs import file_config

CONTEXT = 64


@pytest.fixture
def open_feed(tiny_model, tmp_path):
    def make(path, **changes):
        config = file_config(tiny_model(), path, tmp_path / "run", **changes)
        return FileFeed(config, Tokenizer(tiny_model()), CONTEXT), config

    return make


def draw(feed, count):
    with contextlib.closing(EventLoop()) as loop:
        future = loop.start(feed.draw, count, 0)
        loop.wait(future)
        return future.result()


def row_numbers(drawn):
    return [int(group[0].origin.rpartition(":")[2]) for group in drawn.groups]


def write_sft_rows(path, count, too_long):
    lengths = [2 * CONTEXT if number in too_long else 1 for number in range(1, count + 1)]
    return write(path, [{"prompt": "q" * length, "completion": "a"} for length in lengths])


SFT = {"loss": {"policy": "sft"}, "off_policy_correction": {}, "rollout": {"groups_per_step": 2}}


def test_each_shuffled_pass_has_every_group_once_in_a_new_order(open_feed, tmp_path):
    (tmp_path / "data").mkdir()
    for file in range(2):
        ids = range(10 * file, 10 * file + 10)
        rows = [{"prompt_ids": [number], "response_ids": [1], "reward": 0} for number in ids]
        write(tmp_path / "data" / f"{file}.jsonl", rows)
    feed, _ = open_feed(tmp_path / "data", rollout={"shuffle": True}, train={"steps": 2})
    first, second = ([group[0].prompt_ids[0] for group in draw(feed, 99).groups] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first not in (second, list(range(20)))


def test_rows_that_are_left_out_late_are_replaced_and_shorten_the_run(
    open_feed, tmp_path, monkeypatch
):
    monkeypatch.setattr(sft_trial, "MAX_GROUPS_TRIED", 2)  # Only rows 1 and 5 are tried.
    feed, config = open_feed(write_sft_rows(tmp_path / "a.jsonl", 7, {2, 6, 7}), **SFT)
    first = draw(feed, 2)
    assert (row_numbers(first), first.end.total_steps(1, config)) == ([1, 3], 3)
    second = draw(feed, 2)
    assert (row_numbers(second), second.end.total_steps(2, config)) == ([4, 5], 2)
    assert draw(feed, 2) is None


def test_sft_data_that_outgrows_the_full_check_keeps_its_numbering(
    open_feed, tmp_path, monkeypatch
):
    monkeypatch.setattr(sft_trial, "MAX_GROUPS_TRIED", 6)
    feed, _ = open_feed(write_sft_rows(tmp_path / "a.jsonl", 6, {2}), **SFT)
    first = draw(feed, 3)
    progress = {"data": feed.describe(), **first.end.state.for_checkpoint()}
    resumed, _ = open_feed(write_sft_rows(tmp_path / "a.jsonl", 9, {2}), **SFT)
    resumed.resume(json.loads(json.dumps(progress)))
    assert row_numbers(first) + row_numbers(draw(resumed, 99)) == [1, 3, 4, 5, 6, 7, 8, 9]
