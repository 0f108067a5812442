"""Speed on a GPU that has neither Transformer Engine nor Apex."""

from typing import Any

import torch
from megatron.core import utils
from megatron.core.optimizer import clip_grads
from torch import Tensor


def replace_slow_fallbacks() -> None:
    """Megatron's gradient norm would read each tensor's on the host, and its clipping copy each."""
    if clip_grads.l2_norm_impl is utils.local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = _l2_norm, _scale_in_place


def _l2_norm(_: int, __: Tensor, tensor_lists: list[list[Tensor]], *___: Any) -> Any:
    # With no tensors, torch's zero is on the host.
    return torch.nn.utils.get_total_norm(tensor_lists[0]).reshape(1).cuda(), None


def _scale_in_place(_: int, __: Tensor, tensor_lists: list[list[Tensor]], scale: float) -> None:
    if tensor_lists[1]:
        torch._foreach_mul_(tensor_lists[1], scale)
