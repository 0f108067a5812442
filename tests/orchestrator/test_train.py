"""Tests of complete training runs: their sampling, metrics and files, and how errors end them."""

import gc
import json
import math
import os
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import megatron_rl
from megatron_rl.algorithms.objective import Objective
from megatron_rl.checkpoint.hf_weights import Safetensors
from megatron_rl.inference.embedded.decoder import Decoder
from megatron_rl.model.distributed.network import Network
from tests.support.compare import assert_tensors_match
from tests.support.ranks import rank_errors, reuses_ranks, run_ranks
from tests.support.rollouts import write
from tests.support.runs import TOKEN_MASK, file_config, read_metrics, read_weights, sampling_config

DOCUMENTED_METRICS = """
step loss grad_norm lr reward_mean reward_std response_length_mean truncated_ratio trainable_tokens
kept_tokens token_mask_ratio is_ratio_mean is_ratio_std is_ratio_min is_ratio_max entropy
clip_ratio computed_tokens skipped_updates missing_rollout_logprobs unscored_trajectories
time_rollout time_train time_weight_sync time_checkpoint
"""


def train(ranks, config):
    """Train on this number of ranks, and return the metrics of every step."""
    run_ranks(ranks, megatron_rl.train, config)
    return read_metrics(config.output_dir)


@pytest.mark.parametrize(
    ("model", "layout"), [("llama", {"tensor": 2, "pipeline": 2}), ("mixtral", {"expert": 2})]
)
def test_the_embedded_sampler_gets_the_trainers_weights_in_any_layout(
    model, layout, tiny_model, prompts, tmp_path
):
    changes = {
        "data": {"eval_path": str(prompts)},
        "eval": {"every": 2},
        "off_policy_correction": TOKEN_MASK,
    }
    one_rank = train(
        1, sampling_config(tiny_model(model), prompts, tmp_path / "one_rank", **changes)
    )
    four_ranks = train(
        4,
        sampling_config(
            tiny_model(model), prompts, tmp_path / "four_ranks", parallel=layout, **changes
        ),
    )
    for step, parallel_step in zip(one_rank, four_ranks, strict=True):
        assert set(DOCUMENTED_METRICS.split()) | {"reward/share_of_letters"} <= set(step)
        assert (parallel_step["is_ratio_min"], parallel_step["is_ratio_max"]) == pytest.approx(
            (1, 1), abs=1e-4
        )
        assert parallel_step["reward_mean"] == step["reward_mean"]
        assert parallel_step["grad_norm"] == pytest.approx(step["grad_norm"], rel=1e-4)
    assert ["eval/initial_reward_mean" in step for step in four_ranks] == [True, False, False]
    assert ["eval/reward_mean" in step for step in four_ranks] == [False, True, True]
    assert (
        AutoModelForCausalLM.from_pretrained(tmp_path / "four_ranks" / "hf").dtype == torch.float32
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "four_ranks" / "hf").chat_template


def _train_and_count_requests(config, failing_rank=None):
    """Train, and return how many requests this rank's decoder got.

    The decoder of `failing_rank` raises an error once it has had more than four.
    """
    requests = []
    advance = Decoder.advance

    def counting_advance(decoder, new_requests):
        requests.extend(new_requests)
        if torch.distributed.get_rank() == failing_rank and len(requests) > 4:
            raise MemoryError("the decoder's own words")
        return advance(decoder, new_requests)

    with mock.patch.object(Decoder, "advance", counting_advance):
        megatron_rl.train(config)
    return len(requests)


def test_only_the_first_rank_of_each_replica_samples(tiny_model, prompts, tmp_path):
    config = sampling_config(tiny_model(), prompts, tmp_path, parallel={"tensor": 2})
    assert run_ranks(4, _train_and_count_requests, config) == [10, 0, 10, 0]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_sampling_error_on_one_replica_saves_a_checkpoint_and_ends_every_rank(
    rank, tiny_model, prompts, tmp_path
):
    config = sampling_config(tiny_model(), prompts, tmp_path, checkpoint={"every": 9})
    for error in rank_errors(2, _train_and_count_requests, config, rank, deadline=60):
        assert "the decoder's own words" in str(error)
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["step_1"]


def test_the_saved_config_and_the_saved_rollouts_both_reproduce_the_weights(
    tiny_model, prompts, tmp_path
):
    first = tmp_path / "first"
    train(1, sampling_config(tiny_model(), prompts, first, rollout={"save": True}))
    train(1, megatron_rl.load_config(first / "config.yaml", [f"output_dir={tmp_path / 'again'}"]))
    changes = {"rollout": {"groups_per_step": 2, "filters": []}, "off_policy_correction": {}}
    train(1, file_config(tiny_model(), first / "rollouts", tmp_path / "replay", **changes))
    for name in ("again", "replay"):
        assert_tensors_match(read_weights(tmp_path / name), read_weights(first), name, 0)


def test_each_pass_takes_every_prompt_once_in_a_new_order(tiny_model, prompts, tmp_path):
    train(
        1,
        sampling_config(
            tiny_model(), prompts, tmp_path, rollout={"save": True}, train={"steps": 6}
        ),
    )
    files = (tmp_path / "rollouts" / f"step_{step}.jsonl" for step in range(1, 7))
    # A group has four lines, so this lists the prompts in the order in which they were taken.
    taken = [
        json.loads(line)["group_id"]
        for file in files
        for line in file.read_text().splitlines()[::4]
    ]
    assert len(set(taken[:5])) == len(set(taken[5:])) == 5
    assert taken[:5] != taken[5:]


def test_a_fully_masked_step_warns_and_leaves_the_weights_unchanged(tiny_model, tmp_path):
    rows = [
        {"prompt_ids": [5], "response_ids": [7], "reward": reward, "finish_reason": "length"}
        for reward in (0, 1)
    ]
    config = file_config(tiny_model(), write(tmp_path / "r.jsonl", rows), tmp_path)
    (warnings,) = run_ranks(1, _train_and_collect_warnings, config)
    (step,) = read_metrics(tmp_path)
    assert "none of its tokens was kept" in warnings
    assert (step["loss"], step["skipped_updates"], step["filter/mask_truncated"]) == (0, 1, 2)
    assert all(math.isfinite(value) for value in step.values())
    assert_tensors_match(
        read_weights(tmp_path), load_file(tiny_model() / "model.safetensors"), "weights", 0
    )


@reuses_ranks
def _train_and_collect_warnings(config):
    """Train, and return all logged warnings as one string."""
    with mock.patch("logging.Logger.warning") as warning:
        megatron_rl.train(config)
    return str(warning.call_args_list)


def test_dropped_groups_are_refilled(tiny_model, tmp_path):
    rewards_differ = [True, False, False, True, True, True, False]
    rows = [
        {"prompt_ids": [group + 5], "response_ids": [7 + sample], "reward": sample * differ}
        for group, differ in enumerate(rewards_differ)
        for sample in (0, 1)
    ]
    rollout = {"groups_per_step": 2, "filters": ["drop_zero_advantage"], "refill_rounds": 2}
    config = file_config(
        tiny_model(),
        write(tmp_path / "r.jsonl", rows),
        tmp_path,
        rollout=rollout,
        off_policy_correction={},
    )
    steps = [(step["kept_tokens"], step["filter/drop_zero_advantage"]) for step in train(1, config)]
    assert steps == [(4, 4), (4, 0), (0, 2)]


def test_repeated_empty_steps_end_the_run_with_the_filters_counts(tiny_model, prompts, tmp_path):
    rollout = {"filters": ["drop_zero_advantage"], "refill_rounds": 50, "max_empty_steps": 2}
    changes = {"rewards": ["tests.support.hooks:constant"], "train": {"steps": 100}}
    config = sampling_config(tiny_model(), prompts, tmp_path, rollout=rollout, **changes)
    for error in rank_errors(2, megatron_rl.train, config):
        assert "2 steps in a row had nothing to train on" in str(error)
        assert "drop_zero_advantage: 40" in str(error)


def test_an_error_in_a_filter_ends_every_rank_with_its_message(tiny_model, rollout_file, tmp_path):
    rollout = {"filters": ["tests.support.hooks:fails_on_second_group"]}
    config = file_config(
        tiny_model(),
        rollout_file("single_turn"),
        tmp_path,
        rollout=rollout,
        parallel={"pipeline": 2},
    )
    rank_zero_error, *other_errors = rank_errors(4, megatron_rl.train, config, deadline=30)
    assert isinstance(rank_zero_error, KeyError)
    assert {str(error) for error in other_errors} == {
        'rank 0 failed: KeyError: "the filter\'s own words"'
    }


def test_an_off_policy_correction_without_rollout_logprobs_is_refused(tiny_model, tmp_path):
    rows = [{"prompt_ids": [5], "response_ids": [7], "reward": 1, "rollout_logprobs": [None]}]
    (error,) = rank_errors(
        1, megatron_rl.train, file_config(tiny_model(), write(tmp_path / "r.jsonl", rows), tmp_path)
    )
    assert "these rollouts have none" in str(error)


def _train_with_nan_in(calls, config):
    """Train with a loss that is NaN in the given calls, which are numbered from 0."""
    policy = Objective.policy
    counter = iter(range(1000))

    def policy_with_nan(*arguments):
        result = policy(*arguments)
        return result._replace(total=result.total * math.nan) if next(counter) in calls else result

    with mock.patch.object(Objective, "policy", policy_with_nan):
        megatron_rl.train(config)


def test_a_non_finite_gradient_is_skipped_and_several_stop_the_run(
    tiny_model, rollout_file, tmp_path
):
    def config(name, steps):
        changes = {"train": {"steps": steps}, "optimizer": {"warmup_steps": 4}}
        return file_config(tiny_model(), rollout_file("single_turn"), tmp_path / name, **changes)

    train(2, config("clean", 3))
    run_ranks(2, _train_with_nan_in, range(3), config("skipping", 6))
    skipped = [step["skipped_updates"] for step in read_metrics(tmp_path / "skipping")]
    assert skipped == [1, 1, 1, 0, 0, 0]
    assert_tensors_match(
        read_weights(tmp_path / "skipping"), read_weights(tmp_path / "clean"), "weights", 0
    )
    for error in rank_errors(2, _train_with_nan_in, range(1, 9), config("diverged", 9)):
        assert "not finite in 5 updates in a row" in str(error)


@reuses_ranks
def _count_models_and_passes(config):
    """Train, and return the number of networks built and of non-empty passes over a batch."""
    with (
        mock.patch.object(
            Network, "__init__", autospec=True, side_effect=Network.__init__
        ) as build,
        mock.patch.object(
            Network, "run_schedule", autospec=True, side_effect=Network.run_schedule
        ) as run,
    ):
        megatron_rl.train(config)
    return build.call_count, sum(bool(call.args[2]) for call in run.call_args_list)


@pytest.mark.parametrize(
    ("changes", "models", "passes"),
    [
        ({}, 1, 1),
        ({"train": {"minibatches": 2}}, 1, 3),
        ({"loss": {"kl_coef": 0.1}}, 2, 2),
        ({"advantage": {"estimator": "gae"}}, 2, 3),
        ({"advantage": {"estimator": "gae"}, "critic": {"warmup_steps": 1}}, 2, 2),
    ],
)
def test_a_step_uses_only_the_models_and_passes_that_the_config_needs(
    changes, models, passes, tiny_model, rollout_file, tmp_path
):
    config = file_config(
        tiny_model(),
        rollout_file("single_turn"),
        tmp_path,
        rollout={"groups_per_step": 12},
        **changes,
    )
    assert run_ranks(1, _count_models_and_passes, config) == [(models, passes)]


def test_a_finished_model_is_never_overwritten(tiny_model, rollout_file, tmp_path):
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path)
    metrics = train(1, config)
    (error,) = rank_errors(1, megatron_rl.train, config)
    assert "holds a trained model" in str(error)
    assert read_metrics(tmp_path) == metrics


def test_steps_without_a_learning_signal_get_a_warning(tiny_model, prompts, tmp_path):
    changes = {"rewards": ["tests.support.hooks:constant"], "train": {"steps": 6}}
    (warnings,) = run_ranks(
        1, _train_and_collect_warnings, sampling_config(tiny_model(), prompts, tmp_path, **changes)
    )
    assert warnings.count("no learning signal for 5 steps") == 1


def _threads_and_models_after_each_run(configs):
    counts = []
    for config in configs:
        megatron_rl.train(config)
        gc.collect()
        models = sum(type(item) is Network for item in gc.get_objects())
        counts.append((psutil.Process().num_threads(), models))
    return counts


def test_a_run_frees_its_model_and_its_process_groups(tiny_model, rollout_file, tmp_path):
    """A run has about 20 process groups, each with three threads. Megatron keeps the last few."""
    inputs = (tiny_model("qwen3_moe"), rollout_file("single_turn", "qwen3_moe"))
    configs = [file_config(*inputs, tmp_path / name, train={"steps": 1}) for name in "abc"]
    (counts,) = run_ranks(1, _threads_and_models_after_each_run, configs)
    assert [models for _, models in counts] == [0, 0, 0]
    assert counts[-1][0] < counts[0][0] + 20


def _train_with_unreadable_weights_on_rank_1(config):
    if os.environ["RANK"] == "1":
        Safetensors.read = mock.Mock(side_effect=KeyError("rank 1's own error"))
    megatron_rl.train(config)


def test_the_rank_that_fails_within_a_command_raises_its_own_error(
    tiny_model, rollout_file, tmp_path
):
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path)
    first, second = rank_errors(2, _train_with_unreadable_weights_on_rank_1, config)
    assert str(first) == 'rank 1 failed: KeyError: "rank 1\'s own error"'
    assert isinstance(second, KeyError)
