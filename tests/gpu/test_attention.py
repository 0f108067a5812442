"""FlexAttention's forward and backward, against float64."""

import pytest
import torch

from tests.support.compare import TOLERANCE, relative_error
from tests.support.trees import (
    inputs,
    our_attention,
    output_and_gradients,
    plain_attention,
    tree_mask,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("dtype", "head_dim", "ranks", "window"),
    [
        (torch.bfloat16, 128, 1, None),
        (torch.bfloat16, 64, 2, 200),
        (torch.float32, 8, 2, 7),
    ],
)
def test_on_trees_of_several_sizes(dtype, head_dim, ranks, window):
    """The second size gets the kernel that serves all sizes, as in training."""
    sizes = set()
    for seed in range(4):
        mask = tree_mask(ranks, "cuda", seed)
        sizes.add(len(mask.depth))
        tensors = inputs(mask, dtype, head_dim)
        exact = output_and_gradients(plain_attention, [x.double() for x in tensors], mask, window)
        ours, torchs = (
            output_and_gradients(attend, tensors, mask, window)
            for attend in (our_attention, plain_attention)
        )
        for own, peer, wanted in zip(ours, torchs, exact, strict=True):
            limit = TOLERANCE if dtype == torch.float32 else 2 * relative_error(peer, wanted)
            assert relative_error(own, wanted) <= limit
    assert len(sizes) > 1
