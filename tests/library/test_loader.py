"""`RolloutLoader`: it copies and frees samples, maps tokens to them, and obeys a token budget."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import megatron_rl as rl
from megatron_rl.parallel.world import joined_job
from tests.support.ranks import reuses_ranks, run_ranks


def make_groups(count=6):
    rng = np.random.default_rng(0)
    return [
        [
            rl.Sample(
                rng.integers(1, 99, rng.integers(1, 9)),
                rng.integers(1, 99, rng.integers(1, 30)),
                reward=rng.random(),
                metadata={"name": (group, number)},
            )
            for number in range(3)
        ]
        for group in range(count)
    ]


def edit_in_place(group):
    group[0].loss_mask[0] = 0
    group[0].metadata["seen"] = True
    group[0].reward = 9.0
    return group


def test_filters_leave_the_given_samples_as_they_were():
    first = rl.Sample([1], [2, 3], 1.0, loss_mask=[1, 1])
    second = rl.Sample([1], [4], 0.0, finish_reason="length")
    (step,) = rl.RolloutLoader([[first, second]], filters=["mask_truncated", edit_in_place])
    assert step.micro_batches[0].loss_mask.sum() == 1
    assert (first.loss_mask.tolist(), first.metadata, first.reward) == ([1, 1], {}, 1.0)
    assert not second.remove_sample


def test_samples_are_freed_when_the_caller_drops_their_step():
    alive = []

    def groups():
        while True:
            yield [tracked_sample(), tracked_sample()]

    def tracked_sample():
        sample = rl.Sample([1], [2], len(alive))
        alive.append(weakref.ref(sample))
        return sample

    steps = iter(rl.RolloutLoader(groups(), groups_per_step=2))
    step = next(steps)
    assert sum(reference() is not None for reference in alive) == 4
    del step
    gc.collect()
    assert not any(reference() for reference in alive)


@pytest.mark.parametrize("packed", [False, True])
def test_sample_ids_and_position_ids_locate_each_token_in_its_sample(packed):
    groups = make_groups()
    found = []
    (step,) = rl.RolloutLoader(groups, micro_batch_size=4)
    for batch in step.micro_batches:
        batch = (batch.packed(multiple=4) if packed else batch).to("cpu")
        trained = (
            tensor[batch.loss_mask]
            for tensor in (batch.sample_ids, batch.position_ids, batch.tokens)
        )
        for index, position, token in zip(*trained, strict=True):
            sample = batch.samples[index]
            assert sample.response_ids[position - len(sample.prompt_ids)] == token
            found.append(sample)
    given = [sample for group in groups for sample in group]
    assert [found.count(sample) for sample in given] == [len(s.response_ids) for s in given]


@reuses_ranks
def _micro_batches(budget):
    groups = make_groups()
    groups[0][0].metadata["lock"] = threading.Lock()  # A lock cannot be pickled.
    with joined_job():
        (step,) = rl.RolloutLoader(groups, micro_batch_tokens=budget, pad_to_multiple=2)
    return step.micro_batches


@pytest.mark.parametrize("budget", [64, 20])
def test_a_token_budget_bounds_each_micro_batch_and_loses_nothing(budget):
    first, second = run_ranks(2, _micro_batches, budget)
    assert [batch.tokens.shape for batch in first] == [batch.tokens.shape for batch in second]
    assert all(batch.tokens.numel() <= budget or len(batch.tokens) == 1 for batch in first)
    assert max(len(batch.tokens) for batch in first) > 1
    (plain,) = rl.RolloutLoader(make_groups())

    def advantages(batches):
        return torch.cat([batch.advantages[batch.loss_mask] for batch in batches]).sort().values

    assert torch.equal(advantages(first + second), advantages(plain.micro_batches))
    names = [
        sample.metadata.get("name")
        for batch in first + second
        for sample in batch.samples
        if sample
    ]
    assert len(set(names)) == len(names) == 18
