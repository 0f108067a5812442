"""The FLOPs and the memory traffic of an ATen operation, from its schema and its operands."""

import functools
import math

import torch

from megatron_rl.data.pack import GPU_BLOCK
from megatron_rl.engine import roofline
from tests.rehearsal.operands import describe, device_tensors, tensor_bytes, total_bytes

# The names in these tables have no trailing underscore, so they cover the in-place forms too.
# For each matrix product, the position of its left factor. The right factor follows it.
PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
# The matrix products for each pair of a query and a key. Backward computes the scores again.
FLASH_PRODUCTS = {"_flash_attention_forward": 2, "_flash_attention_backward": 5}
GATHERS = {"index", "index_select", "gather", "take"}
OVERWRITING_SCATTERS = {"scatter", "index_copy", "index_fill", "_index_put_impl"}
ADDING_SCATTERS = {"scatter_add", "scatter_reduce", "index_add", "index_reduce"}
# These overwrite their first argument without reading it.
OVERWRITES = {"copy", "fill", "zero", "normal", "uniform", "_foreach_copy", "_foreach_zero"}


def aten_kernel(schema, arguments, keywords, result, launches):
    """Return the cost of one call of an ATen operation, without the operations that it called.

    Args:
        schema: The operation's `torch.FunctionSchema`.
        arguments: The call's positional arguments.
        keywords: The call's keyword arguments.
        result: What the call returned.
        launches: How many kernel launches the stand-in GPU counted during the call.

    Returns:
        A `roofline.Kernel`.
    """
    full_name = schema.name.removeprefix("aten::")
    name = full_name.removesuffix("_")
    names = [argument.name for argument in schema.arguments]
    operands = dict(zip(names, arguments, strict=False)) | keywords
    read, written = _read_and_written(name, schema, operands, result)
    label = describe(full_name, operands.values())

    if name in PRODUCTS:
        return _product(name, label, arguments, operands, written, launches)
    if name in FLASH_PRODUCTS:
        return _causal_attention(name, operands, total_bytes(read) + total_bytes(written), launches)
    if name in GATHERS:
        source, *indices = read
        gathered = min(tensor_bytes(source), total_bytes(written))
        traffic = gathered + total_bytes(indices) + total_bytes(written)
    elif name in OVERWRITING_SCATTERS | ADDING_SCATTERS:
        traffic = _scatter_bytes(name, operands, read)
    elif name == "embedding_dense_backward":
        # A separate operation zeroes the result. This one writes only the tokens' rows.
        traffic = total_bytes(read) + min(tensor_bytes(read[0]), tensor_bytes(result))
    else:
        traffic = total_bytes(read) + total_bytes(written)
    kind = "copies and casts" if name in ("copy", "cat") else "other ATen operations"
    is_strided = _is_strided(name, schema, device_tensors(read + written))
    return roofline.Kernel(kind, label, traffic, launches=launches, is_strided=is_strided)


def _is_strided(name, schema, tensors):
    """Return whether an elementwise operation has to do without ATen's vectorized kernel.

    That kernel needs operands of one shape, one dense layout and one dtype, apart from masks.
    """
    if name == "cat":
        return not all(tensor.is_contiguous() for tensor in tensors)
    if name != "copy" and not _is_pointwise(schema.name, schema.overload_name):
        return False
    dtypes = {tensor.dtype for tensor in tensors} - {torch.bool}
    if len(dtypes) > 1 or len({tensor.numel() for tensor in tensors}) > 1:
        return True
    if all(tensor.is_contiguous() for tensor in tensors):
        return False
    layouts = {tensor.squeeze().stride() for tensor in tensors}
    return len(layouts) > 1 or not torch.ops.aten.is_non_overlapping_and_dense(tensors[0])


@functools.cache
def _is_pointwise(name, overload):
    overloads = getattr(torch.ops.aten, name.removeprefix("aten::"))
    return torch.Tag.pointwise in getattr(overloads, overload or "default").tags


def _read_and_written(name, schema, operands, result):
    """Return the operands that the operation reads, and those that it writes."""
    read = []
    written = []
    for position, argument in enumerate(schema.arguments):
        value = operands.get(argument.name)
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        if name.startswith("_fused_adam") and argument.name == "grads":
            # Fused Adam stores the gradients only if it has rescaled them.
            is_written = operands.get("grad_scale") is not None
        if is_written:
            written.append(value)
        if not argument.is_out and not (position == 0 and name in OVERWRITES):
            read.append(value)
    return read, written or [result]


def _product(name, label, arguments, operands, written, launches):
    first = PRODUCTS[name]
    left, right = arguments[first : first + 2]
    columns = right.shape[-1] if right.dim() > 1 else 1
    multiply_adds = left.numel() * columns
    if name == "_grouped_mm" and left.dim() > right.dim():
        multiply_adds //= len(left)  # Each column meets only its own group's matrix.
    read = [left, right]
    if first == 1 and operands.get("beta", 1) != 0:
        read.append(arguments[0])
    is_half = left.element_size() == 2
    return roofline.Kernel(
        kind="grouped products" if name == "_grouped_mm" else "products",
        name=label,
        bytes=total_bytes(read) + total_bytes(written),
        flops=2 * multiply_adds,
        flops_per_second=roofline.BFLOAT16_FLOPS if is_half else roofline.FLOAT32_FLOPS,
        launches=launches,
    )


def _causal_attention(name, operands, traffic, launches):
    """Charge torch's causal kernel for whole blocks, and at the same rate as FlexAttention."""
    assert operands["is_causal"]
    _, tokens, heads, width = operands["query"].shape
    rows = math.ceil(tokens / GPU_BLOCK)
    pairs = rows * (rows + 1) // 2 * GPU_BLOCK**2
    return roofline.Kernel(
        kind="attention",
        name=describe(name, [operands["query"], operands["key"]]),
        bytes=traffic,
        flops=2 * FLASH_PRODUCTS[name] * heads * pairs * width,
        flops_per_second=roofline.ATTENTION_FLOPS,
        launches=launches,
    )


def _scatter_bytes(name, operands, read):
    """Count only the elements of the destination that the indices reach."""
    destination, *others = read
    if name == "_index_put_impl":
        indices = operands["indices"]
        indexed = [dim for dim, index in enumerate(indices) if index is not None]
        rows = math.prod(torch.broadcast_shapes(*(indices[dim].shape for dim in indexed)))
        elements = rows * _elements_outside(destination, indexed)
    elif name.startswith("index_"):
        dim = operands["dim"] % max(destination.dim(), 1)
        elements = operands["index"].numel() * _elements_outside(destination, [dim])
    else:
        elements = operands["index"].numel()
    passes = 2 if name in ADDING_SCATTERS or operands.get("accumulate") else 1
    touched = min(elements, destination.numel()) * destination.element_size()
    return passes * touched + total_bytes(others)


def _elements_outside(tensor, dims):
    return math.prod(size for dim, size in enumerate(tensor.shape) if dim not in dims)
