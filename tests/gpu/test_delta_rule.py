"""On a GPU, DeltaNet's delta rule on a prefix tree matches float64 in output and gradients."""

import pytest
import torch

from megatron_rl.model.ops.delta_rule import uses_fla
from tests.support.compare import TOLERANCE, relative_error
from tests.support.recurrence import inputs, plain_rule, rule_on_tree
from tests.support.trees import output_and_gradients

pytestmark = pytest.mark.gpu

# FLA rounds each chunk's products to bfloat16, whose own precision is 4e-3.
LIMITS = {torch.float32: TOLERANCE, torch.bfloat16: 2e-2}


@pytest.mark.parametrize("dtype", LIMITS)
def test_the_torch_form_in_float32_and_fla_in_bfloat16_match_float64(dtype):
    if dtype == torch.bfloat16 and not uses_fla(dtype):
        pytest.skip("FLA is not installed")
    tensors = inputs(dtype, "cuda", 128, 128)
    exact = output_and_gradients(plain_rule, [tensor.double() for tensor in tensors])
    errors = list(map(relative_error, output_and_gradients(rule_on_tree, tensors), exact))
    print(dtype, *(f"{error:.1e}" for error in errors))
    assert max(errors) <= LIMITS[dtype]
