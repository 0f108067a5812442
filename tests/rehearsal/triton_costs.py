"""The FLOPs and the memory traffic of Triton kernels: Inductor's, FlexAttention's and FLA's."""

import functools
import math
import re
from collections import Counter

import torch

from megatron_rl.data.pack import GPU_BLOCK
from megatron_rl.engine import roofline
from tests.rehearsal.operands import describe, tensor_bytes, total_bytes

MEMORY_ACCESS = re.compile(r"tl\.(load|store|atomic_\w+)\((\w+)")
LOOP_SIZE = re.compile(r"([xyz]|r\d+_)numel")


def inductor_kernel(tuner, arguments, launches, visited_blocks):
    """Return the `Kernel` of one call of a kernel that `torch.compile` generated.

    Args:
        tuner: Inductor's `CachingAutotuner`, which holds the kernel's source and signature.
        arguments: The values of the call, in the order of the signature.
        launches: How many launches the stand-in GPU counted during the call.
        visited_blocks: Maps the `kv_num_blocks` tensor of a block mask to how many pairs of a
            query block and a key block FlexAttention computes for each head.
    """
    operands = dict(zip(tuner.triton_meta["signature"], arguments, strict=False))
    name = tuner.inductor_meta["kernel_name"]
    if "arg_KV_NUM_BLKS" in operands:
        return _flex_attention(operands, launches, visited_blocks(operands["arg_KV_NUM_BLKS"]))
    # The number at the end of a name only tells the kernels of one graph apart.
    label = describe(re.sub(r"^triton_|_\d+$", "", name)[:70], arguments)
    traffic = _generated_kernel_bytes(tuner.fn.src, operands)
    return roofline.Kernel("compiled kernels", label, traffic, launches=launches)


def handwritten_kernel(function, arguments, launches):
    """Return the `Kernel` of a `triton.jit` call, assuming one pass over each operand's bytes."""
    kind = "recurrences" if function.__module__.startswith("fla.") else "other Triton kernels"
    label = describe(function.__name__, arguments)
    return roofline.Kernel(kind, label, total_bytes(arguments), launches=launches)


def _generated_kernel_bytes(source, operands):
    """Count each operand once if it is read, and once if it is written.

    One load or store in the source reaches at most one element for each iteration of the kernel's
    loops. That bounds the traffic of a gather, a scatter, or a slice of a larger operand.
    """
    sizes = [size for name, size in operands.items() if LOOP_SIZE.fullmatch(name)]
    iterations = math.prod(sizes) if sizes else math.inf
    loads, stores = _memory_accesses(source)
    traffic = 0
    for name, tensor in operands.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        counts = [count for count in (loads[name], stores[name]) if count]
        # An operand that is reached in some other way counts in full.
        for count in counts or [math.inf]:
            traffic += min(tensor_bytes(tensor), count * iterations * tensor.element_size())
    return traffic


@functools.cache
def _memory_accesses(source):
    """Count the loads and the stores of each pointer. An atomic operation is both."""
    accesses = MEMORY_ACCESS.findall(source)
    loads = Counter(pointer for access, pointer in accesses if access != "store")
    stores = Counter(pointer for access, pointer in accesses if access != "load")
    return loads, stores


def _flex_attention(operands, launches, blocks):
    heads_per_kv_head, kv_heads, _ = operands["arg_LSE"].shape
    heads = heads_per_kv_head * kv_heads
    key_width = operands["arg_Q"].shape[-1]
    value_width = operands["arg_V"].shape[-1]
    is_backward = "arg_DO" in operands
    # Forward multiplies Q by K, and the probabilities by V. Backward has one loop for dQ and one
    # for dK and dV, and both loops recompute the scores and the gradient of the probabilities.
    widths = 4 * key_width + 3 * value_width if is_backward else key_width + value_width
    is_half = operands["arg_Q"].element_size() == 2
    name = "flex_attention_backward" if is_backward else "flex_attention"
    return roofline.Kernel(
        kind="attention",
        name=describe(name, [operands["arg_Q"], operands["arg_K"]]),
        bytes=total_bytes(operands.values()),
        flops=2 * heads * blocks * GPU_BLOCK**2 * widths,
        flops_per_second=roofline.ATTENTION_FLOPS if is_half else roofline.FLOAT32_FLOPS,
        launches=launches,
    )
