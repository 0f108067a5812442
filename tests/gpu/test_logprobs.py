"""On a GPU, the output layer matches float64 when its logits take several tiles.

The tiny models of the other tests have too small a vocabulary to need more than one tile.
"""

from unittest import mock

import numpy as np
import pytest
import torch

from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.parallel import logprobs
from tests.support.compare import TOLERANCE, relative_error
from tests.support.ranks import megatron_groups, run_ranks
from tests.support.scores import plain_scores

pytestmark = pytest.mark.gpu

VOCAB = 5003
TEMPERATURE = 0.7


def _errors_and_limits(dtype, rows):
    """Yield the relative error and its limit for each score and for both gradients."""
    torch.manual_seed(rows)
    hidden = torch.randn(rows, 64, device="cuda").to(dtype) / 2
    weight = torch.randn(VOCAB, 64, device="cuda").to(dtype) / 2
    row = np.arange(rows).repeat(2)
    mix = torch.randn(3, 2 * rows, device="cuda")
    likeliest = (hidden @ weight.T).topk(20).indices[row].tolist()
    token = np.array([ids[number % 3] for number, ids in enumerate(likeliest)])
    sets = [ids if number % 5 else None for number, ids in enumerate(likeliest)]
    targets = logprobs.Targets(row, token, "cuda", SamplingMask.from_sets(sets))

    def tiled(hidden, weight):
        scores = logprobs.vocab_parallel_scores(hidden, weight, targets, VOCAB, TEMPERATURE)
        return torch.stack(scores)

    def plain(hidden, weight):
        return plain_scores((hidden @ weight.T).double() / TEMPERATURE, row, token, sets)

    def results(score, dtype):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (hidden, weight)]
        scores = score(*inputs)
        return *scores, *torch.autograd.grad((scores * mix).sum(), inputs)

    found = results(tiled, dtype), results(plain, dtype), results(plain, torch.float64)
    for result, baseline, exact in zip(*found, strict=True):
        limit = TOLERANCE if dtype == torch.float32 else 2 * relative_error(baseline, exact)
        yield relative_error(result, exact), limit


def _on_two_sizes(dtype):
    with megatron_groups(), mock.patch.dict(logprobs.TILE_ELEMENTS, cuda=2**19):
        return [pair for rows in (300, 433) for pair in _errors_and_limits(dtype, rows)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scores_and_gradients_match_float64(dtype):
    """Allow, in bfloat16, twice the error of computing all the logits at once."""
    (found,) = run_ranks(1, _on_two_sizes, dtype, gpu=True)
    print(*(f"{error:.1e} of {limit:.1e} allowed" for error, limit in found), sep="\n")
    assert all(error <= limit for error, limit in found)
