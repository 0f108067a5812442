"""LoRA for the float64 reference: merged weights forward, and the chain rule backward."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Adapter


class ReferenceAdapter:
    """A LoRA adapter in float64, for a reference model that has no LoRA layers.

    Each adapted weight is `W + scale * B @ A`. The reference model runs with those merged weights,
    and the chain rule then turns their gradients into the gradients of A and B.

    Args:
        adapter: The adapter whose factors are copied.
        model: The architecture of the model that it adapts.
    """

    def __init__(self, adapter: Adapter, model: Architecture) -> None:
        self._model = model
        self._table = adapter.lora.table(model)
        self.factors = {name: factor.double() for name, factor in adapter.factors(model).items()}

    @torch.no_grad()
    def merge_into(self, reference: Any, sign: int = 1) -> Any:
        """Add the adapter to a Transformers model's weights in place, and return that model.

        With `sign=-1`, the adapter is subtracted instead, which undoes an earlier merge.
        """
        weights = self._model.storage.views(reference.state_dict())
        for weight_name, a_name, b_name, scale in self._adapted_weights():
            a = self.factors[a_name]
            b = self.factors[b_name][:, : len(a)]
            weights[weight_name] += sign * scale * b @ a
        return reference

    def gradients(self, weight_gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the gradient of each LoRA factor by name, given those of the merged weights."""
        gradients = {name: torch.zeros_like(factor) for name, factor in self.factors.items()}
        for weight_name, a_name, b_name, scale in self._adapted_weights():
            a = self.factors[a_name]
            rank = len(a)
            scaled_gradient = scale * weight_gradients[weight_name].double()
            # Several weights can share one A, so its gradient is a sum.
            gradients[a_name] += self.factors[b_name][:, :rank].T @ scaled_gradient
            gradients[b_name][:, :rank] = scaled_gradient @ a.T
        return gradients

    def _adapted_weights(self) -> Iterator[tuple[str, str, str, float]]:
        """Yield the name of each adapted weight, the names of its A and B, and their scale."""
        for adapted in self._table:
            for pair in adapted.pairs:
                for part in pair.covers:
                    yield f"{part}.weight", f"{pair.module}.lora_A", f"{part}.lora_B", pair.scale
