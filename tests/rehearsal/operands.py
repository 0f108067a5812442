"""The sizes and descriptions of the tensors that a kernel is given."""

import math

import torch

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}


def device_tensors(values):
    """Return the dense CUDA tensors among the values, and within any lists among them."""
    tensors = []
    for value in values:
        if isinstance(value, (list, tuple)):
            tensors += device_tensors(value)
        elif isinstance(value, torch.Tensor) and value.is_cuda and value.layout == torch.strided:
            tensors.append(value)
    return tensors


def tensor_bytes(tensor):
    """Return the bytes of a view's own elements. A broadcast dimension counts once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return min(math.prod(sizes), tensor.numel()) * tensor.element_size()


def total_bytes(values):
    """Return the bytes of the CUDA tensors among the values. A repeated operand counts once."""
    views = {(view.data_ptr(), view.shape, view.stride()): view for view in device_tensors(values)}
    return sum(map(tensor_bytes, views.values()))


def describe(name, values, limit=3):
    """Return a label such as `mm bf16[8,4] bf16[4,2]*`. A star marks a non-contiguous tensor."""
    tensors = device_tensors(values)
    words = [name]
    for tensor in tensors[:limit]:
        dtype = DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype).removeprefix("torch."))
        shape = ",".join(map(str, tensor.shape))
        words.append(f"{dtype}[{shape}]{'' if tensor.is_contiguous() else '*'}")
    if len(tensors) > limit:
        words.append(f"and {len(tensors) - limit} more")
    return " ".join(words)
