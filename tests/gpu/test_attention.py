"""Attention's forward and backward passes, against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.compare import TOLERANCE, relative_error
from tests.support.trees import (
    dense,
    inputs,
    one_sequence_mask,
    our_attention,
    output_and_gradients,
    plain_attention,
    tree_mask,
)

pytestmark = pytest.mark.gpu


def fused_attention(query, key, value, mask, window):
    """torch's own kernel. `plain_attention` is no peer in bfloat16, since it works in float32."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    heads_first = (x.transpose(0, 1)[None] for x in (query, key, value))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        output = F.scaled_dot_product_attention(*heads_first, dense(mask, window), scale=0.3)
    return output[0].transpose(0, 1)


def assert_matches_float64(mask, window, dtype, head_dim):
    tensors = inputs(mask, dtype, head_dim)
    exact = output_and_gradients(plain_attention, [x.double() for x in tensors], mask, window)
    ours, torchs = (
        output_and_gradients(attend, tensors, mask, window)
        for attend in (our_attention, fused_attention)
    )
    for own, peer, wanted in zip(ours, torchs, exact, strict=True):
        limit = TOLERANCE if dtype == torch.float32 else 2 * relative_error(peer, wanted)
        print(f"{dtype}: {relative_error(own, wanted):.1e} of {limit:.1e} allowed")
        assert relative_error(own, wanted) <= limit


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
        assert_matches_float64(mask, window, dtype, head_dim)
    assert len(sizes) > 1


@pytest.mark.parametrize("head_dim", [128, 256])
def test_on_one_sequence(head_dim):
    assert_matches_float64(one_sequence_mask(1152, "cuda"), None, torch.bfloat16, head_dim)
