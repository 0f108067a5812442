"""What `RolloutLoader` does with the samples that it is given."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import megatron_rl as rl
from megatron_rl.parallel.world import joined_job
from tests.support.ranks import run_ranks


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


def spoil(group):
    group[0].loss_mask[0], group[0].metadata["seen"], group[0].reward = 0, True, 9.0
    return group


def test_filters_leave_the_given_samples_as_they_were():
    first = rl.Sample([1], [2, 3], 1.0, loss_mask=[1, 1])
    second = rl.Sample([1], [4], 0.0, finish_reason="length")
    (step,) = rl.RolloutLoader([[first, second]], filters=["mask_truncated", spoil])
    assert step.micro_batches[0].loss_mask.sum() == 1
    assert (first.loss_mask.tolist(), first.metadata, first.reward) == ([1, 1], {}, 1.0)
    assert not second.remove_sample


def test_a_step_that_is_let_go_keeps_no_sample_alive():
    alive = []

    def groups():
        while True:
            yield [watched(), watched()]

    def watched():
        alive.append(weakref.ref(sample := rl.Sample([1], [2], len(alive))))
        return sample

    steps = iter(rl.RolloutLoader(groups(), groups_per_step=2))
    step = next(steps)
    assert sum(each() is not None for each in alive) == 4
    del step
    gc.collect()
    assert not any(each() for each in alive)


@pytest.mark.parametrize("packed", [False, True])
def test_each_token_leads_back_to_its_sample(packed):
    groups, found = make_groups(), []
    (step,) = rl.RolloutLoader(groups, micro_batch_size=4)
    for batch in step.micro_batches:
        batch = (batch.packed(multiple=4) if packed else batch).to("cpu")
        trained = (
            each[batch.loss_mask] for each in (batch.sample_ids, batch.position_ids, batch.tokens)
        )
        for index, position, token in zip(*trained, strict=True):
            sample = batch.samples[index]
            assert sample.response_ids[position - len(sample.prompt_ids)] == token
            found.append(sample)
    given = [sample for group in groups for sample in group]
    assert [found.count(sample) for sample in given] == [len(s.response_ids) for s in given]


def _micro_batches(budget):
    groups = make_groups()
    groups[0][0].metadata["lock"] = threading.Lock()  # which cannot be sent
    with joined_job():
        (step,) = rl.RolloutLoader(groups, micro_batch_tokens=budget, pad_to_multiple=2)
    return step.micro_batches


@pytest.mark.parametrize("budget", [64, 20])
def test_a_token_budget_bounds_each_micro_batch_and_loses_nothing(budget):
    first, second = run_ranks(2, _micro_batches, budget)
    assert [each.tokens.shape for each in first] == [each.tokens.shape for each in second]
    assert all(each.tokens.numel() <= budget or len(each.tokens) == 1 for each in first)
    assert max(len(each.tokens) for each in first) > 1
    (plain,) = rl.RolloutLoader(make_groups())

    def advantages(batches):
        return torch.cat([each.advantages[each.loss_mask] for each in batches]).sort().values

    assert torch.equal(advantages(first + second), advantages(plain.micro_batches))
    names = [s.metadata.get("name") for batch in first + second for s in batch.samples if s]
    assert len(set(names)) == len(names) == 18
