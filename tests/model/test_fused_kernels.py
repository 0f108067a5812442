"""Each fused kernel, when compiled to C++, matches a plain formula in float64."""

import pytest
import torch

from tests.support.kernels import CASES, check_on_two_sizes
from tests.support.ranks import run_ranks


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_values_and_gradients_match_float64():
    run_ranks(1, check_on_two_sizes, list(CASES), "cpu", torch.float32, deadline=850)
