"""LoRA adapters, whole weights and stop strings, on one real server with a tiny untied Qwen3.

The tests must run in this order, because a server that has had whole weights takes no adapter.
"""

import json

import pytest

from tests.servers.processes import ADAPTER_FLAGS, Server
from tests.servers.training import (
    REAL,
    SIZES,
    assert_on_policy,
    config_for,
    has_sent_adapter,
    train,
)
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.runs import assert_responses_end_in_place, read_metrics, saved_rows

# The model's config.json names these ids as its EOS, but its generation config does not.
STALE_EOS_IDS = list(range(60, 80))


@pytest.fixture(scope="module", params=REAL)
def server(request, tmp_path_factory):
    """Serve a Qwen3 without the attention bias, which vLLM would ignore in the output layer."""
    folder = tmp_path_factory.mktemp("qwen3")
    model = models.save(
        "qwen3", folder / "model", **SIZES, use_sliding_window=False, attention_bias=False
    )
    settings = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(settings | {"eos_token_id": STALE_EOS_IDS}))
    flags = ADAPTER_FLAGS[request.param]
    with Server(request.param, model, folder / "server.log", flags=flags) as started:
        yield started


@pytest.fixture
def run(server, prompts, tmp_path):
    """Return a function that trains on the shared server, and returns the run's config."""

    def train_on_server(name, sync="disk", ranks=1, **changes):
        config = config_for(server, prompts, tmp_path / name, sync, **changes)
        run_ranks(ranks, train, config)
        return config

    return train_on_server


def test_a_new_or_given_adapter_is_sent_alone_and_every_step_is_on_policy(run, server, tmp_path):
    given = models.save_adapter(server.model, tmp_path, ["q_proj", "v_proj", "down_proj"])
    for name, lora in (("new", {"rank": 3}), ("given", {"path": given})):
        config = run(name, ranks=2, model={"lora": lora}, parallel={"tensor": 2})
        assert has_sent_adapter(config)
        assert_on_policy(config.output_dir)


def test_adapters_can_arrive_while_requests_are_running(run):
    rollout = {"max_staleness": 1, "max_new_tokens": 60}
    config = run("stale", model={"lora": {}}, rollout=rollout, train={"steps": 5})
    assert has_sent_adapter(config)
    assert max(step["staleness"] for step in read_metrics(config.output_dir)) > 0


def test_merged_weights_are_sent_if_the_rank_is_too_high_or_the_base_weights_have_changed(run):
    for name, rank in (("rank too high", 17), ("base changed", 3)):
        config = run(name, model={"lora": {"rank": rank}})
        assert not has_sent_adapter(config)
        assert_on_policy(config.output_dir)


def test_every_step_is_on_policy_with_weights_that_a_pipeline_broadcasts(run):
    config = run("broadcast", "collective", ranks=2, parallel={"pipeline": 2})
    assert_on_policy(config.output_dir)


def test_a_response_ends_at_a_stop_string_and_not_at_a_stale_eos(run):
    stop = ["<s>", "ab", "7", "\n"]
    rollout = {"stop": stop, "save": True, "max_new_tokens": 40, "group_size": 8}
    config = run("stops", rollout=rollout, train={"steps": 2})
    assert_on_policy(config.output_dir, steps=2)
    rows = saved_rows(config, 1) + saved_rows(config, 2)
    assert any(set(row["response_ids"][:-1]) & set(STALE_EOS_IDS) for row in rows)
    assert_responses_end_in_place(rows, config)
