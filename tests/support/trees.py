"""Trees to attend over, and attention written the plain way."""

import numpy as np
import torch
import torch.nn.functional as F

from megatron_rl import Sample
from megatron_rl.batching.balance import plan_update
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.model.ops.attention import TreeMask, tree_attention


def tree_mask(ranks, device="cpu", seed=0):
    """Two groups over several blocks, as the last context-parallel rank sees them."""
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(99, size=size) for size in (400, 30)]
    samples = [
        Sample(p, rng.integers(99, size=rng.integers(20, 300))) for p in prompts for _ in range(3)
    ]
    sequences = [TrainingSequence.from_sample(sample) for sample in samples]
    (((pack, _),),) = plan_update(sequences, PackingRules(10_000, length_multiple=128 * ranks))
    tree = pack.tree()
    vectors = (torch.tensor(each, device=device) for each in (tree.depth, tree.subtree_end))
    return TreeMask(range(ranks - 1, pack.size, ranks), *vectors)


def one_sequence_mask(length, device="cpu"):
    depth = torch.arange(length, device=device)
    return TreeMask(range(length), depth, torch.full_like(depth, length), is_one_sequence=True)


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


def our_attention(query, key, value, mask, window):
    return tree_attention(query, key, value, mask, window, 0.3)


def output_and_gradients(function, tensors, *others):
    leaves = [each.detach().requires_grad_() for each in tensors]
    output = function(*leaves, *others)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output))]
