"""The public library leaks no process groups, and leaves the caller's random generators alone."""

import contextlib
import gc
import pickle
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

import megatron_rl as rl
from megatron_rl.parallel.world import joined_job
from megatron_rl.runtime.errors import PeerError
from tests.support import commands
from tests.support.ranks import megatron_groups, run_ranks
from tests.support.runs import read_metrics, sampling_config

VOCAB = 10


def make_groups(prompt_id=1, count=1):
    return [
        [rl.Sample([prompt_id], [2 + reward, 4], float(reward)) for reward in range(2)]
        for _ in range(count)
    ]


def failing_filter(group):
    raise rl.UserError("this filter always fails")


def compute_both_losses(loader):
    """Pass the loader's first step through `PolicyLoss` and `ShardedLoss`."""
    (batch,) = next(iter(loader)).micro_batches
    logits = torch.zeros(*batch.tokens.shape, VOCAB, requires_grad=True)

    policy_loss = rl.PolicyLoss(rl.LossConfig(policy=lambda logprobs: -logprobs))
    loss_sum = policy_loss(logits, batch)
    (loss_sum.total / policy_loss.denominator([loss_sum])).backward()
    assert policy_loss.metrics([loss_sum])["kept_tokens"] == 4

    model_config = SimpleNamespace(calculate_per_token_loss=True, tensor_model_parallel_size=1)
    sharded_loss = rl.ShardedLoss(model_config, VOCAB)
    sharded_loss.logprobs(logits, batch)
    assert sharded_loss.metrics([sharded_loss(logits, batch).metric_sums])["kept_tokens"] == 4


def _count_groups_after_each_round():
    counts = []
    with megatron_groups() as control:
        for _ in range(4):
            # Loaders end in three ways: exhausted, abandoned after a step, or by an error.
            assert len(list(rl.RolloutLoader(make_groups()))) == 1
            loader = rl.RolloutLoader(make_groups(count=2), groups_per_step=1)
            compute_both_losses(loader)
            if control.rank == 0:
                del loader  # Rank 1 keeps its loader for longer, so the ranks must agree.
            with contextlib.suppress(rl.UserError, PeerError):
                list(rl.RolloutLoader(make_groups(), filters=[failing_filter]))
            gc.collect()
            counts.append(dist.get_pg_count())
    return counts


def test_new_loaders_and_losses_create_no_more_process_groups():
    for counts in run_ranks(2, _count_groups_after_each_round):
        assert counts[1] == counts[2] == counts[3], f"process groups after each round: {counts}"


def _read_two_loaders_in_threads():
    def read_prompt_ids(loader):
        return [int(step.micro_batches[0].tokens[0, 0]) for step in loader]

    with joined_job(), ThreadPoolExecutor(2) as threads:
        loaders = [
            rl.RolloutLoader(make_groups(prompt_id, count=20), groups_per_step=1)
            for prompt_id in (5, 6)
        ]
        return list(threads.map(read_prompt_ids, loaders))


def test_loaders_that_are_read_concurrently_do_not_mix_their_steps():
    assert run_ranks(2, _read_two_loaders_in_threads) == [[[5] * 20, [6] * 20]] * 2


def _count_samples_as_the_layout_changes():
    def count_samples():
        (step,) = rl.RolloutLoader(make_groups())
        return sum(sample is not None for sample in step.micro_batches[0].samples)

    counts = []
    with joined_job():
        # A nested job closes the process groups that its loaders created.
        with joined_job():
            counts.append(count_samples())
        counts.append(count_samples())
        parallel_state.initialize_model_parallel(2, create_gloo_process_groups=False)
        counts.append(count_samples())
        parallel_state.destroy_model_parallel()
        counts.append(count_samples())
    return counts


def test_a_loader_reuses_only_open_process_groups_of_the_current_layout():
    assert run_ranks(2, _count_samples_as_the_layout_changes) == [[1, 1, 2, 1]] * 2


def _generator_states_around_library_calls(rollout_path):
    def generator_states():
        return pickle.dumps(
            [random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()]
        )

    with megatron_groups():
        initial_states = generator_states()
        compute_both_losses(rl.RolloutLoader(make_groups(), filters=["mask_truncated"]))
        for group in rl.RolloutFiles(rollout_path):
            rl.validate_rollout_for_grpo_training_step(group)
            rl.drop_zero_advantage(rl.drop_truncated(rl.mask_token_truncated(group)))
        rewards = torch.eye(2)
        for estimator in ("grpo", "gae"):
            rl.compute_advantages(rewards, torch.ones(2, 2), [0, 0], estimator, values=rewards)
        return initial_states, generator_states()


def test_library_calls_leave_the_random_generators_untouched(rollout_file):
    states = run_ranks(2, _generator_states_around_library_calls, rollout_file("single_turn"))
    for initial_states, final_states in states:
        assert final_states == initial_states


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_keeps_its_random_state(tiny_model, prompts, tmp_path):
    config = sampling_config(
        tiny_model(),
        prompts,
        tmp_path / "run",
        train={"stall_timeout": 600},
        checkpoint={"every": 50},
        rewards=["tests.support.hooks:noisy"],
    )
    path = commands.write_config(config, tmp_path / "config.yaml")
    (tmp_path / "script.py").write_text(
        "import random, numpy, torch, megatron_rl\n"
        "def seed():\n"
        "    random.seed(1); numpy.random.seed(2); torch.manual_seed(3)\n"
        "def draw():\n"
        "    print('drew', random.random(), numpy.random.rand(), torch.rand(()).item())\n"
        "seed(); draw(); seed()\n"
        f"megatron_rl.train(megatron_rl.load_config('{path}'))\n"
        "draw()\n"
    )
    output = commands.run(sys.executable, tmp_path / "script.py").stdout
    without_training, after_training = re.findall("drew.*", output)
    assert after_training == without_training
    assert len(read_metrics(config.output_dir)) == 3
