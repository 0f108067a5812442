"""Tests of runs that replay sampling masks and expert routes, or are given their advantages."""

import functools

import pytest

import megatron_rl
from megatron_rl import UserError
from megatron_rl.batching.rules import packing_rules
from megatron_rl.commands.dry_run import dry_run
from megatron_rl.model.architecture import Architecture
from megatron_rl.orchestrator.stream import Stream
from megatron_rl.runtime.worker import InProcess
from tests.support import models, rollouts, stand_in
from tests.support.compare import assert_tensors_match
from tests.support.ranks import run_ranks
from tests.support.replay import ignoring_sampling_masks
from tests.support.runs import file_config, read_metrics, sampling_config, train_watched

# These are valid routes: two experts for each of two layers, at each of two positions.
ROUTES = [[[0, 1], [2, 3]]] * 2


def _train_with_and_without_masks(config, unmasked):
    """Train with `config` as usual, and then with `unmasked` while sampling masks are ignored."""
    megatron_rl.train(config)
    with ignoring_sampling_masks():
        megatron_rl.train(unmasked)


def test_with_top_p_the_importance_ratio_is_1_only_if_masks_are_replayed(
    tiny_model, prompts, tmp_path
):
    settings = functools.partial(sampling_config, tiny_model(), prompts, rollout={"top_p": 0.9})
    run_ranks(1, _train_with_and_without_masks, settings(tmp_path / "a"), settings(tmp_path / "b"))
    for step, unreplayed_step in zip(
        *(read_metrics(tmp_path / name) for name in "ab"), strict=True
    ):
        assert (step["is_ratio_min"], step["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-5)
        assert unreplayed_step["is_ratio_min"] > 0.9 - 1e-5
        assert unreplayed_step["is_ratio_mean"] < 0.92


def test_saved_masks_and_routes_give_the_same_weights_as_the_live_run(
    tiny_model, prompts, tmp_path
):
    """The run has two replicas, and several turns whose history comes from the prefix cache."""
    model = tiny_model("qwen3_moe")
    replay = {"top_p": 0.8, "top_k": 20, "replay_routing": True, "groups_per_step": 2}
    turns = {"environment": "tests.support.hooks:Echo", "max_turns": 3, "save": True}
    common = {"train": {"steps": 2}, "parallel": {"expert": 2}}
    live = sampling_config(model, prompts, tmp_path / "live", rollout=replay | turns, **common)
    saved = file_config(
        model,
        tmp_path / "live" / "rollouts",
        tmp_path / "saved",
        rollout=replay | {"filters": []},
        off_policy_correction={},
        **common,
    )
    live_history, replayed_history = run_ranks(2, train_watched, live, saved)[0]
    assert_tensors_match(replayed_history.weights, live_history.weights, "weights")
    for step in live_history.metrics:
        assert (step["is_ratio_min"], step["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-4)
        assert (step["routing_mismatch_ratio"], step["turns_mean"]) == (0, 3)


@pytest.mark.parametrize(("experts", "size"), [(256, 1), (257, 2)])
def test_routes_are_packed_in_the_smallest_integer_type(experts, size, tiny_model, tmp_path):
    model = Architecture.of(models.config("qwen3_moe", num_local_experts=experts))
    row = {"prompt_ids": [5], "response_ids": [6, 7], "reward": 1}
    file = rollouts.write(
        tmp_path / "rows.jsonl", [row | {"routed_experts": [[[0, 1], [2, experts - 1]]] * 2}]
    )
    config = file_config(
        "unused", file, tmp_path, rollout={"replay_routing": True}, off_policy_correction={}
    )
    rules = packing_rules(config, model, 1, gpu=False)
    stream = InProcess(lambda: Stream(config, tiny_model(), model.vocab, model.context, rules))
    (((pack,), *_),) = stream.call(Stream.prepare, 1).replica_batches[0]
    assert (pack.routes.itemsize, pack.routes.max()) == (size, experts - 1)


def test_routes_from_a_vllm_server_match_the_trainers(tiny_model, prompts, tmp_path):
    with stand_in.serving("vllm", tiny_model("mixtral")) as url:
        rollout = {"source": "vllm", "urls": [url], "replay_routing": True}
        config = sampling_config(tiny_model("mixtral"), prompts, tmp_path, rollout=rollout)
        (steps,) = run_ranks(1, megatron_rl.train, config)
    assert [step["routing_mismatch_ratio"] for step in steps] == [0] * 3


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"sampling_mask": [[6], [8]]}, {}, r"response_ids\[1\] is 7, which sampling_mask\[1\]"),
        ({"sampling_mask": [[6]]}, {}, "1 entries for 2"),
        ({"sampling_mask": [[6], []]}, {}, "not a list of ids or null"),
        ({"sampling_mask": [6, 7]}, {"rollout": {"top_k": 5}}, "need a sampling_mask"),
        ({"sampling_mask": [[6, 101], None]}, {}, "holds 101"),
        ({}, {"rollout": {"top_p": 0.9}}, "need a sampling_mask"),
        ({}, {"rollout": {"replay_routing": True}}, "needs routed_experts"),
        (
            {"routed_experts": ROUTES[:1]},
            {"rollout": {"replay_routing": True}},
            r"\[2 or 3 positions",
        ),
        (
            {"routed_experts": [[[0, 1], [2, 4]]] * 2},
            {"rollout": {"replay_routing": True}},
            r"\[0\]\[1\] is \[2, 4\]",
        ),
        (
            {"routed_experts": [[[0, 0], [2, 3]]] * 2},
            {"rollout": {"replay_routing": True}},
            "not different experts",
        ),
        (
            {"routed_experts": [[[0], [2, 3]]] * 2},
            {"rollout": {"replay_routing": True}},
            "whole numbers",
        ),
        ({}, {"advantage": {"estimator": "given"}}, "needs `advantages`"),
        ({"advantages": [1]}, {"advantage": {"estimator": "given"}}, "1 entries for 2"),
        (
            {"advantages": [1, None]},
            {"advantage": {"estimator": "given"}},
            "token 1 is not a finite",
        ),
        ({"advantages": "high"}, {"advantage": {"estimator": "given"}}, "'high', not a number"),
    ],
)
def test_the_dry_run_and_the_stream_both_name_the_line_of_an_invalid_column(
    fields, settings, message, tiny_model, tmp_path
):
    row = {"prompt_ids": [5], "response_ids": [6, 7], "reward": 1} | fields
    folder = tiny_model("qwen3_moe")
    file = rollouts.write(tmp_path / "rows.jsonl", [row])
    config = file_config(folder, file, tmp_path / "run", off_policy_correction={}, **settings)
    model = Architecture.read(folder)
    rules = packing_rules(config, model, 1, gpu=False)
    stream = InProcess(lambda: Stream(config, folder, model.vocab, model.context, rules))
    for check in (lambda: list(dry_run(config, 1)), lambda: stream.call(Stream.prepare, 1)):
        with pytest.raises(UserError, match=f"rows.jsonl:1: .*{message}"):
            check()


def test_replay_and_advantage_columns_that_the_run_does_not_use_are_kept_as_metadata(tmp_path):
    fields = {"advantages": "high", "routed_experts": [1, [2]], "sampling_mask": [1]}
    row = {"prompt_ids": [5], "response_ids": [6], "reward": 1} | fields
    (step,) = megatron_rl.RolloutLoader(
        megatron_rl.RolloutFiles(rollouts.write(tmp_path / "a.jsonl", [row]))
    )
    assert step.micro_batches[0].samples[0].metadata == fields
