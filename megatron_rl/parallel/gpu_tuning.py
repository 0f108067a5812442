"""Replacements for the slow code that Megatron falls back on without Transformer Engine or Apex."""

from typing import Any

import torch
from megatron.core.optimizer import clip_grads
from torch import Tensor

from megatron_rl.parallel.accumulation import accumulate_gradients_in_place


def replace_slow_fallbacks() -> None:
    """Replace Megatron's kernels for weight gradients and, on a GPU, for the gradient norm.

    The change applies to the whole process, whether or not Transformer Engine or Apex is installed.
    """
    accumulate_gradients_in_place()
    if torch.cuda.is_available():
        # Megatron's own gradient norm would wait for the GPU once for every tensor.
        clip_grads.l2_norm_impl = _l2_norm


def _l2_norm(_chunk_size: int, _overflow: Tensor, tensor_lists: list[list[Tensor]], *_: Any) -> Any:
    """Return the L2 norm of `tensor_lists[0]`, with the signature of Apex's multi-tensor kernel."""
    # torch returns a CPU tensor for an empty list, so the result is moved to the GPU.
    return torch.nn.utils.get_total_norm(tensor_lists[0]).reshape(1).cuda(), None
