"""On a GPU, the recurrences on a prefix tree match float64 in output and gradients."""

import pytest
import torch

from megatron_rl.model.ops.recurrence import DELTA_RULE, STATE_SPACE_SCAN, uses_fla
from tests.support.compare import TOLERANCE, relative_error
from tests.support.recurrence import inputs, plain_rule, plain_scan, rule_on_tree, scan_on_tree
from tests.support.trees import output_and_gradients

pytestmark = pytest.mark.gpu

# FLA rounds each chunk's products to bfloat16, whose own precision is 4e-3.
LIMITS = {torch.float32: TOLERANCE, torch.bfloat16: 2e-2}


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize(
    ("name", "on_tree", "plain", "arguments"),
    [(DELTA_RULE, rule_on_tree, plain_rule, 5), (STATE_SPACE_SCAN, scan_on_tree, plain_scan, 4)],
    ids=[DELTA_RULE, STATE_SPACE_SCAN],
)
def test_the_kernel_that_a_run_would_use_matches_float64(name, on_tree, plain, arguments, dtype):
    tensors = inputs(dtype, "cuda", 128, 128)[:arguments]
    exact = output_and_gradients(plain, [tensor.double() for tensor in tensors])
    errors = list(map(relative_error, output_and_gradients(on_tree, tensors), exact))
    print("FLA" if uses_fla(name, dtype) else "torch", dtype, *(f"{error:.1e}" for error in errors))
    assert max(errors) <= LIMITS[dtype]
