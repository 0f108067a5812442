"""Small operations for `test_estimate.py` to trace on the stand-in GPU."""

import functools

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron_rl.model.ops.attention import TreeMask, tree_attention
from tests.rehearsal.kernel_trace import recording
from tests.support.trees import one_sequence_mask


def trace_examples():
    """Run each small example operation, and return a `Trace` with one phase for each."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    torch.backends.cuda.enable_cudnn_sdp(False)  # The stand-in GPU has no cuDNN.
    examples = _aten_examples() | _compiled_examples()
    for example in examples.values():
        example()  # The first call compiles and tunes.
    with recording() as trace:
        for name, example in examples.items():
            with trace.in_phase(name):
                example()
    return trace


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def _aten_examples():
    x = _empty(64, 32)
    weight = _empty(32, 16)
    y = _empty(64, 16)
    x32 = x.float()
    weight32 = weight.float()
    experts = _empty(4, 32, 16)
    offsets = _empty(4, dtype=torch.int32)
    table = _empty(1000, 32, dtype=torch.float32)
    rows = _empty(64, dtype=torch.int64)
    main_grad = table.view(-1)[:512].view(32, 16)
    scale = _empty(dtype=torch.float32)
    state = [[_empty(size, dtype=torch.float32) for size in (100, 300)] for _ in range(4)]
    settings = {"lr": 1.0, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1.0}
    adam = functools.partial(
        torch._fused_adamw_, *state, [], [scale, scale], amsgrad=False, maximize=False, **settings
    )
    return {
        "views and allocations": lambda: torch.empty_like(x).t()[1:].unsqueeze(0),
        "collective": lambda: dist.all_to_all_single(torch.empty_like(x), x),
        "product": lambda: x @ weight,
        "float32 product": lambda: x32 @ weight32,
        "product into float32": lambda: torch.mm(x, weight, out_dtype=torch.float32),
        "weight gradient": lambda: torch.addmm(
            main_grad, x.t(), y, out_dtype=torch.float32, out=main_grad
        ),
        "grouped product": lambda: torch._grouped_mm(x, experts, offsets),
        "grouped weight gradient": lambda: torch._grouped_mm(x.t(), y, offsets),
        "times a number": lambda: x * 2.5,
        "broadcast": lambda: x * x[0],
        "cast": lambda: x.float(),
        "fill a slice": lambda: table[:10].zero_(),
        "gather": lambda: table.index_select(0, rows),
        "index_add": lambda: table.index_add_(0, rows, x32),
        "foreach": lambda: torch._foreach_mul_(state[0], 0.5),
        "Adam": adam,
        "Adam with a scale": lambda: adam(grad_scale=scale),
    }


@torch.compile(fullgraph=True)
def _scaled_rows(table, rows):
    return table[rows] * 2


@torch.compile(fullgraph=True)
def _add_product(total, left, right):
    total.add_(left * right)


class _GatherAndAccumulate(torch.autograd.Function):
    """An autograd function whose forward and backward passes each call a compiled function."""

    @staticmethod
    def forward(ctx, anchor, table, rows, total):
        """Gather rows of `table`. `anchor` needs a gradient, so that a backward pass runs."""
        ctx.total = total
        torch._dynamo.mark_dynamic(rows, 0)
        return _scaled_rows(table, rows)

    @staticmethod
    def backward(ctx, gradient):
        """Add the squared gradient to `total`, on autograd's own thread."""
        _add_product(ctx.total, gradient, gradient)
        return None, None, None, None


def _compiled_examples():
    anchor = _empty(1).requires_grad_()
    table = _empty(1000, 32)
    rows = _empty(64, dtype=torch.int64)
    total = _empty(64, 32, dtype=torch.float32)
    gradient = _empty(64, 32)
    return {
        "compiled": lambda: _GatherAndAccumulate.apply(anchor, table, rows, total).backward(
            gradient
        ),
        "attention": _attend_over_two_branches,
        "causal attention": lambda: _attend(one_sequence_mask(384, "cuda")),
    }


def _attend_over_two_branches():
    """Attend over a prompt of one block, which two responses of one block each follow."""
    depth = torch.from_numpy(np.r_[0:256, 128:256])
    subtree_end = torch.tensor([384, 256, 384]).repeat_interleave(128)
    mask = TreeMask(range(384), depth.cuda(), subtree_end.cuda())
    mask.on_host = TreeMask(range(384), depth, subtree_end)
    _attend(mask)


def _attend(mask):
    query = _empty(384, 2, 32).requires_grad_()
    key = _empty(384, 1, 32).requires_grad_()
    value = _empty(384, 1, 32).requires_grad_()
    tree_attention(query, key, value, mask, None, 1.0).sum().backward()
