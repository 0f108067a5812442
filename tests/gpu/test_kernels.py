"""On a GPU, each fused kernel, compiled to Triton, matches its formula in float64."""

import pytest
import torch

from tests.support.kernels import CASES, check_on_two_sizes
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_gradients_match_float64(dtype):
    run_ranks(1, check_on_two_sizes, list(CASES), "cuda", dtype, gpu=True, deadline=400)
