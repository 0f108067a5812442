"""A tree that branches deeply, and the delta rule a token at a time."""

import numpy as np
import torch
import torch.nn.functional as F

from megatron_rl.model.ops.delta_inputs import unit_length
from megatron_rl.model.ops.delta_rule import delta_rule_on_tree
from megatron_rl.model.ops.segments import Segments

# Each sequence's length, and how much of the one before it shares. Some span several chunks.
BRANCHES = [(200, 0), (150, 70), (151, 150), (72, 71), (90, 1), (1, 0), (64, 0), (129, 64)]
DEPTH = np.concatenate([np.arange(shared, length) for length, shared in BRANCHES])


def inputs(dtype, device="cpu", key_dim=6, value_dim=5):
    torch.manual_seed(0)
    shapes = [(2, key_dim), (2, key_dim), (4, value_dim), (4,), (4,)]
    *qkv, decay, strength = (torch.randn(len(DEPTH), *shape, device=device) for shape in shapes)
    # From a head that forgets almost nothing to one that forgets all at once.
    decay = -F.softplus(decay) * torch.tensor([0.001, 0.05, 1, 30], device=device)
    wide = torch.promote_types(dtype, torch.float32)
    return [*(each.to(dtype) for each in qkv), decay.to(wide), strength.sigmoid().to(dtype)]


def plain_rule(query, key, value, decay, strength):
    query, key = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(2, dim=1)[:, :, None] for x in (query, key))
    path, outputs = [value.new_zeros(4, key.shape[-1], value.shape[-1])], []
    for at, depth in enumerate(DEPTH):
        state = path[depth] * decay[at, :, None, None].exp()
        state = state + strength[at, :, None, None] * key[at].mT @ (
            value[at, :, None] - key[at] @ state
        )
        path = [*path[: depth + 1], state]
        outputs.append((query[at] @ state)[:, 0] / key.shape[-1] ** 0.5)
    return torch.stack(outputs)


def our_rule(query, key, *others):
    segments = Segments(DEPTH, query.device)
    return delta_rule_on_tree(unit_length(query), unit_length(key), *others, segments=segments)
