import math
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.parallel import logprobs
from megatron_rl.parallel.logprobs import Targets, vocab_parallel_scores
from tests.support.memory import largest_tensor
from tests.support.ranks import megatron_groups, run_ranks
from tests.support.scores import plain_scores


def _padded_vocabulary():
    with megatron_groups(tensor=dist_size()):
        targets = Targets(np.array([0]), np.array([4]), "cpu")
        return [
            each.item()
            for each in vocab_parallel_scores(
                torch.zeros(1, 8 // dist_size()), None, targets, 5, 1.0
            )
        ]


def dist_size():
    return int(os.environ["WORLD_SIZE"])


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_padding_rows_are_no_part_of_the_distribution(ranks):
    """On four ranks, the last holds only padding."""
    expected = pytest.approx([-math.log(5), math.log(5), -math.log(5)])
    assert run_ranks(ranks, _padded_vocabulary) == [expected] * ranks


def _owner_only_loss():
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 5) * 3, torch.randn(52, 5)
    row, token = np.array([0, 0, 0, 2, 3, 5, 5]), np.array([1, 49, 1, 25, 26, 0, 30])
    # On one rank, on both, alone, everything, and with an id twice.
    sets = [[1, 2], [49, 3, 26], [1], None, list(range(50)), [0, 40, 40], [30, 31]]
    targets, mix = Targets(row, token, "cpu", SamplingMask.of(sets)), torch.randn(3, 7)

    exact_hidden, exact_weight = (each.double().requires_grad_() for each in (hidden, weight))
    exact = plain_scores(exact_hidden @ exact_weight[:50].T / 0.5, row, token, sets)
    (exact * mix).sum().backward()

    with megatron_groups(tensor=2) as control, mock.patch.dict(logprobs.TILE_ELEMENTS, cpu=42):
        rank = control.rank
        own = weight.chunk(2)[rank].requires_grad_()
        scores = torch.stack(vocab_parallel_scores(hidden.requires_grad_(), own, targets, 50, 0.5))
        (scores * mix)[:, rank::2].sum().backward()
        dist.all_reduce(hidden.grad)
    actual = scores.detach(), hidden.grad, own.grad
    return actual, (exact.detach(), exact_hidden.grad, exact_weight.grad.chunk(2)[rank])


def test_each_rank_may_take_its_loss_from_its_own_targets():
    for actual, expected in run_ranks(2, _owner_only_loss):
        torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=3e-5)


def _largest_with_a_qwen_vocabulary(rows):
    hidden, weight = (torch.randn(size, 3, requires_grad=True) for size in (rows, 151_936))
    mask = SamplingMask.of([[row, 100_000, 151_935] for row in range(rows)])
    targets, saved = Targets(np.arange(rows), np.arange(rows), "cpu", mask), []

    def work():
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.numel()) or x, lambda x: x
        ):
            scores = vocab_parallel_scores(hidden, weight, targets, 151_936, 1.0)
        sum(each.sum() for each in scores).backward()

    with megatron_groups():
        return largest_tensor(work), sum(saved) - weight.numel()


def test_full_logits_are_never_made_or_kept():
    """A tenth of 32,768 tokens is trainable. Their logits would be 500 million numbers."""
    ((largest, saved),) = run_ranks(1, _largest_with_a_qwen_vocabulary, 3277)
    assert largest <= logprobs.TILE_ELEMENTS["cpu"]
    assert saved < 100 * 3277
