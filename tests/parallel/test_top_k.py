"""A teacher's top tokens, and the KL from them to the policy, are exact without full logits."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_rl.algorithms.top_k_kl import top_k_kl
from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.parallel import logprobs
from megatron_rl.parallel.logprobs import Targets, scores_and_shortlist_logprobs
from megatron_rl.parallel.shortlist import Shortlist
from megatron_rl.parallel.top_k import vocab_parallel_top_k
from tests.support.memory import largest_tensor
from tests.support.ranks import megatron_groups, reuses_ranks, run_ranks
from tests.support.scores import plain_scores

ROWS = 6
VOCAB = 49
TEMPERATURE = 0.5


def _plain_kl(teacher_logits, policy_logits, k):
    """Return the KL over the teacher's top k tokens and the rest, from full float64 logits."""
    order = teacher_logits.argsort(dim=1, descending=True)
    outcomes = []
    for logits in (teacher_logits, policy_logits):
        log_p = logits.log_softmax(dim=1).gather(1, order)
        if k < VOCAB:
            log_p = torch.cat([log_p[:, :k], log_p[:, k:].logsumexp(1, keepdim=True)], dim=1)
        outcomes.append(log_p)
    teacher, policy = outcomes
    return (teacher.exp() * (teacher - policy)).sum(dim=1)


@reuses_ranks
def _distil_on_two_ranks(k, policy_sharpness, teacher_sharpness):
    """Return the scores, the KL and the gradients on this rank, and those of float64 logits.

    Both output layers have a row of padding. Tiles are 7 ids wide, so that some hold only top
    tokens. The two models mostly agree on which tokens are likely.
    """
    torch.manual_seed(0)
    direction = torch.randn(ROWS, 5)
    hidden = direction * policy_sharpness
    teacher_hidden = direction * teacher_sharpness
    weight = torch.randn(VOCAB + 1, 5)
    teacher_weight = weight + 0.1 * torch.randn_like(weight)
    teacher_weight[VOCAB] = 10 * direction[0]
    row = np.array([0, 0, 1, 2, 3, 4, 5])
    token = (direction @ weight[:VOCAB].T).argmax(dim=1).numpy()[row]
    token[1::2] = [3, 48, 25]
    sets = [None if number % 3 else [0, 30, 31, int(id_)] for number, id_ in enumerate(token)]
    targets = Targets(row, token, "cpu", SamplingMask.from_sets(sets))
    mix = torch.randn(4, len(row))

    exact_hidden = hidden.double().requires_grad_()
    exact_weight = weight.double().requires_grad_()
    logits = exact_hidden @ exact_weight[:VOCAB].T / TEMPERATURE
    teacher_logits = teacher_hidden.double() @ teacher_weight[:VOCAB].double().T / TEMPERATURE
    exact_kl = _plain_kl(teacher_logits, logits, k)
    exact = torch.stack([*plain_scores(logits, row, token, sets), exact_kl[row]])
    (exact * mix).sum().backward()

    with megatron_groups(tensor=2) as control, mock.patch.dict(logprobs.TILE_ELEMENTS, cpu=42):
        rank = control.rank
        teacher_slice = teacher_weight.chunk(2)[rank]
        top = vocab_parallel_top_k(teacher_hidden, teacher_slice, k, VOCAB, TEMPERATURE)
        weight_slice = weight.chunk(2)[rank].requires_grad_()
        shortlist = Shortlist(top.ids, VOCAB)
        scores, outcomes = scores_and_shortlist_logprobs(
            hidden.requires_grad_(), weight_slice, targets, shortlist, VOCAB, TEMPERATURE
        )
        results = torch.stack([*scores, top_k_kl(top.logprobs, outcomes)[row]])
        (results * mix)[:, rank::2].sum().backward()
        dist.all_reduce(hidden.grad)
    actual = results.detach(), hidden.grad, weight_slice.grad
    return actual, (exact.detach(), exact_hidden.grad, exact_weight.grad.chunk(2)[rank])


@pytest.mark.parametrize(
    ("k", "policy_sharpness", "teacher_sharpness"),
    [
        pytest.param(1, 0.5, 1, id="one token"),
        pytest.param(30, 1, 0.5, id="more than a rank's slice"),
        pytest.param(20, 4, 0.1, id="the policy's rest is below float32's precision"),
        pytest.param(20, 0.1, 4, id="the teacher's rest is below float32's precision"),
        pytest.param(VOCAB - 1, 1, 0.5, id="the rest is one token"),
        pytest.param(VOCAB + 10, 1, 0.5, id="there is no rest"),
    ],
)
def test_the_kl_the_other_scores_and_their_gradient_equal_those_of_full_logits(
    k, policy_sharpness, teacher_sharpness
):
    for actual, expected in run_ranks(
        2, _distil_on_two_ranks, k, policy_sharpness, teacher_sharpness
    ):
        torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=3e-5)


def test_a_teachers_token_that_the_policy_lacks_goes_to_the_rest_or_is_left_out():
    teacher = torch.tensor([[0.5, 0.2, 0.1]] * 2).log()
    # The policy lacks the second token. In the second row, it has no unlisted token either.
    policy = torch.tensor([[0.25, 0, 0.25, 0.5], [0.5, 0, 0.5, 0]]).log().requires_grad_()
    kl = top_k_kl(teacher, policy)
    with_rest = 0.5 * math.log(2) + 0.1 * math.log(0.4) + 0.4 * math.log(0.8)
    without_rest = 5 / 6 * math.log(5 / 3) + 1 / 6 * math.log(1 / 3)
    assert kl.tolist() == pytest.approx([with_rest, without_rest])
    kl.sum().backward()
    expected = -torch.tensor([[0.5, 0, 0.1, 0.4], [5 / 6, 0, 1 / 6, 0]])
    torch.testing.assert_close(policy.grad, expected)


@reuses_ranks
def _largest_tensor_with_a_qwen_vocabulary(rows):
    hidden = torch.randn(rows, 3, requires_grad=True)
    weight = torch.randn(151_936, 3, requires_grad=True)
    targets = Targets(np.arange(rows), np.arange(rows), "cpu")

    def work():
        top = vocab_parallel_top_k(hidden + 1, weight, 20, len(weight), 1.0)
        shortlist = Shortlist(top.ids, len(weight))
        _, outcomes = scores_and_shortlist_logprobs(
            hidden, weight, targets, shortlist, len(weight), 1.0
        )
        top_k_kl(top.logprobs, outcomes).sum().backward()

    with megatron_groups():
        return largest_tensor(work)


def test_neither_the_teacher_nor_the_policy_makes_full_logits():
    """The logits of these 100 tokens would fill 29 tiles."""
    (largest,) = run_ranks(1, _largest_tensor_with_a_qwen_vocabulary, 100)
    assert largest <= logprobs.TILE_ELEMENTS["cpu"]
