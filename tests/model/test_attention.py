import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_rl import Sample
from megatron_rl.model.attention import TreeMask, flex_tree_attention, tree_attention
from megatron_rl.packing.plan import PackingRules, plan_update
from megatron_rl.packing.sequence import TrainingSequence
from tests.support.memory import largest_tensor

every_mask = pytest.mark.parametrize(("ranks", "window"), [(1, None), (2, None), (1, 200), (2, 7)])


def tree_mask(ranks, device="cpu"):
    """Two groups over several blocks, as the last context-parallel rank sees them."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(99, size=size) for size in (400, 30)]
    samples = [
        Sample(p, rng.integers(99, size=rng.integers(20, 300))) for p in prompts for _ in range(3)
    ]
    sequences = [TrainingSequence.from_sample(sample) for sample in samples]
    (((pack, _),),) = plan_update(sequences, PackingRules(10_000, length_multiple=128 * ranks))
    tree = pack.tree()
    vectors = (torch.tensor(each, device=device) for each in (tree.depth, tree.subtree_end))
    return TreeMask(range(ranks - 1, pack.size, ranks), *vectors)


def dense(mask, window):
    """From each token's chain of ancestors, not from `subtree_end`."""
    allowed, path = torch.zeros(len(mask.depth), len(mask.depth), dtype=torch.bool), []
    for position, depth in enumerate(mask.depth.tolist()):
        path = [*path[:depth], position]
        allowed[position, path[-window:] if window else path] = True
    return allowed[list(mask.queries)].to(mask.depth.device)


def inputs(mask, dtype, head_dim=8):
    torch.manual_seed(0)
    shapes = [(len(mask.queries), 4), (len(mask.depth), 2), (len(mask.depth), 2)]
    return [
        torch.randn(*shape, head_dim, dtype=dtype, device=mask.depth.device) for shape in shapes
    ]


def plain_attention(query, key, value, mask, window):
    heads_first = (each.transpose(0, 1) for each in (query, key, value))
    return F.scaled_dot_product_attention(
        *heads_first, dense(mask, window), scale=0.3, enable_gqa=True
    ).transpose(0, 1)


def check_forward_and_backward(mask, window, dtype, **tolerance):
    tensors = [each.requires_grad_() for each in inputs(mask, dtype)]
    actual, expected = (
        tree_attention(*tensors, mask, window, 0.3),
        plain_attention(*tensors, mask, window),
    )
    torch.testing.assert_close(actual, expected, **tolerance)
    upstream = torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, tensors, upstream) for output in (actual, expected))
    torch.testing.assert_close(*gradients, **tolerance)


@every_mask
def test_blockwise_attention_is_plain_attention(ranks, window):
    check_forward_and_backward(tree_mask(ranks), window, torch.float64)


@every_mask
def test_flex_block_lists_cover_the_mask_and_skip_the_rest(ranks, window):
    mask = tree_mask(ranks)
    blocks = mask.block_mask(window)
    tiles = (
        dense(mask, window)
        .unflatten(1, (-1, 128))
        .unflatten(0, (-1, 128))
        .transpose(1, 2)
        .flatten(2)
    )
    visited = blocks.to_dense()[0, 0].bool()
    assert (visited >= tiles.any(dim=2)).all()
    assert visited.float().mean() < 0.6
    for row, count in enumerate(blocks.full_kv_num_blocks[0, 0]):
        assert tiles[row, blocks.full_kv_indices[0, 0, row, :count]].all()
    assert window or blocks.full_kv_num_blocks.sum() > 0


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "window"), [(2, 200)])
def test_compiled_flex_attention_forward_on_a_cpu(ranks, window):
    mask = tree_mask(ranks)
    tensors = inputs(mask, torch.float32)
    actual = flex_tree_attention(*tensors, mask, window, 0.3)
    torch.testing.assert_close(
        actual, plain_attention(*tensors, mask, window), rtol=1e-4, atol=1e-5
    )


@pytest.mark.gpu
@every_mask
def test_flex_attention_on_a_gpu(ranks, window):
    check_forward_and_backward(
        tree_mask(ranks, "cuda"), window, torch.float32, rtol=1e-4, atol=1e-4
    )


def test_memory_is_linear_in_the_length():
    def largest(length):
        mask = TreeMask(range(length), torch.arange(length), torch.full((length,), length))
        tensors = [each.requires_grad_() for each in inputs(mask, torch.float32)]
        return largest_tensor(lambda: tree_attention(*tensors, mask, None, 1.0).sum().backward())

    assert largest(4096) <= 4 * largest(1024) < 4096**2 / 8
