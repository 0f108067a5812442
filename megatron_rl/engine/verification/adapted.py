"""LoRA the plain way: add it to the weights, and pass their gradient on by the chain rule."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Adapter


class Adaptation:
    """An adapter's factors in float64, for a Transformers model that knows nothing of them."""

    def __init__(self, adapter: Adapter, model: Architecture) -> None:
        self._model, self._table = model, adapter.lora.table(model)
        self.factors = {name: each.double() for name, each in adapter.factors(model).items()}

    @torch.no_grad()
    def merge_into(self, reference: Any, sign: int = 1) -> Any:
        weights = self._model.storage.views(reference.state_dict())
        for name, a, b, scale in self._terms():
            weights[name] += (
                sign * scale * self.factors[b][:, : len(self.factors[a])] @ self.factors[a]
            )
        return reference

    def gradients(self, of_weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = {name: torch.zeros_like(each) for name, each in self.factors.items()}
        for name, a, b, scale in self._terms():
            whole, rank = scale * of_weights[name].double(), len(self.factors[a])
            found[a] += self.factors[b][:, :rank].T @ whole
            found[b][:, :rank] = whole @ self.factors[a].T
        return found

    def _terms(self) -> Iterator[tuple[str, str, str, float]]:
        for pair in (pair for adapted in self._table for pair in adapted.pairs):
            for part in pair.covers:
                yield f"{part}.weight", f"{pair.module}.lora_A", f"{part}.lora_B", pair.scale
