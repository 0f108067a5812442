"""Replacements for the slow code that Megatron falls back on without Transformer Engine or Apex."""

from typing import Any

import torch
from megatron.core.optimizer import clip_grads
from torch import Tensor

from megatron_rl.parallel.accumulation import accumulate_gradients_in_place


def replace_slow_fallbacks() -> None:
    """Replace them for the whole process, whichever of those libraries is installed."""
    accumulate_gradients_in_place()
    if torch.cuda.is_available():
        # Megatron's gradient norm would read each tensor's norm on the host.
        clip_grads.l2_norm_impl = _l2_norm


def _l2_norm(_: int, __: Tensor, tensor_lists: list[list[Tensor]], *___: Any) -> Any:
    # With no tensors, torch's zero is on the host.
    return torch.nn.utils.get_total_norm(tensor_lists[0]).reshape(1).cuda(), None
