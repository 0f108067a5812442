"""Logprobs over a vocabulary that is split across ranks are exact, and need no full logits."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.parallel import logprobs
from megatron_rl.parallel.logprobs import Targets, vocab_parallel_scores
from tests.support.memory import largest_tensor
from tests.support.ranks import megatron_groups, reuses_ranks, run_ranks
from tests.support.scores import plain_scores


@reuses_ranks
def _scores_of_uniform_logits(ranks):
    """Score one token in a vocabulary of 5 ids that is padded to 8."""
    with megatron_groups(tensor=ranks):
        targets = Targets(np.array([0]), np.array([4]), "cpu")
        scores = vocab_parallel_scores(torch.zeros(1, 8 // ranks), None, targets, 5, 1.0)
    return [score.item() for score in scores]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_padding_ids_get_no_probability(ranks):
    """On four ranks, the last rank holds only padding."""
    expected = pytest.approx([-math.log(5), math.log(5), -math.log(5)])
    assert run_ranks(ranks, _scores_of_uniform_logits, ranks) == [expected] * ranks


@reuses_ranks
def _backpropagate_from_alternate_targets():
    """Return the scores and gradients on this rank, and those of plain float64 logits."""
    torch.manual_seed(0)
    hidden = torch.randn(6, 5) * 3
    weight = torch.randn(52, 5)
    row = np.array([0, 0, 0, 2, 3, 5, 5])
    token = np.array([1, 49, 1, 25, 26, 0, 30])
    # Sampling masks lie on one rank or on both, have one id or all, are absent, or repeat an id.
    sets = [[1, 2], [49, 3, 26], [1], None, list(range(50)), [0, 40, 40], [30, 31]]
    targets = Targets(row, token, "cpu", SamplingMask.from_sets(sets))
    mix = torch.randn(3, 7)

    exact_hidden = hidden.double().requires_grad_()
    exact_weight = weight.double().requires_grad_()
    exact = plain_scores(exact_hidden @ exact_weight[:50].T / 0.5, row, token, sets)
    (exact * mix).sum().backward()

    with megatron_groups(tensor=2) as control, mock.patch.dict(logprobs.TILE_ELEMENTS, cpu=42):
        rank = control.rank
        weight_slice = weight.chunk(2)[rank].requires_grad_()
        scores = torch.stack(
            vocab_parallel_scores(hidden.requires_grad_(), weight_slice, targets, 50, 0.5)
        )
        (scores * mix)[:, rank::2].sum().backward()
        dist.all_reduce(hidden.grad)
    actual = scores.detach(), hidden.grad, weight_slice.grad
    return actual, (exact.detach(), exact_hidden.grad, exact_weight.grad.chunk(2)[rank])


def test_the_gradient_is_right_if_each_rank_takes_its_loss_from_different_targets():
    for actual, expected in run_ranks(2, _backpropagate_from_alternate_targets):
        torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=3e-5)


@reuses_ranks
def _memory_with_a_qwen_vocabulary(rows):
    """Return the elements of the largest tensor, and all that are saved apart from the weight."""
    hidden = torch.randn(rows, 3, requires_grad=True)
    weight = torch.randn(151_936, 3, requires_grad=True)
    mask = SamplingMask.from_sets([[row, 100_000, 151_935] for row in range(rows)])
    targets = Targets(np.arange(rows), np.arange(rows), "cpu", mask)
    saved = []

    def record_size(tensor):
        saved.append(tensor.numel())
        return tensor

    def work():
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            scores = vocab_parallel_scores(hidden, weight, targets, 151_936, 1.0)
        sum(score.sum() for score in scores).backward()

    with megatron_groups():
        return largest_tensor(work), sum(saved) - weight.numel()


def test_full_logits_are_never_made_or_kept():
    """The logits of these 500 tokens would have 76 million elements, or 145 tiles."""
    ((largest, saved),) = run_ranks(1, _memory_with_a_qwen_vocabulary, 500)
    assert largest <= logprobs.TILE_ELEMENTS["cpu"]
    assert saved < 100 * 500
