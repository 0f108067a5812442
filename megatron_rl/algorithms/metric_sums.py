"""Metrics that travel as sums, counts, minima and maxima, and are divided last."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass
class MetricSums:
    """Kept on the device in float64, since float32 counts exactly only to 16.7 million."""

    entries: dict[tuple[str, str], Tensor] = field(default_factory=dict)
    """By metric and part. The parts `min` and `max` merge as such, and the rest add."""

    def total(self, name: str, values: Tensor) -> None:
        self._record(name, "sum", values.detach().sum(dtype=torch.float64))

    def quotient(self, name: str, values: Tensor, count: Tensor) -> None:
        self.total(name, values)
        self._record(name, "count", count.sum(dtype=torch.float64))

    def mean(self, name: str, values: Tensor, over: Tensor) -> None:
        self.quotient(name, torch.where(over, values.detach(), 0), over)

    def distribution(self, name: str, values: Tensor, over: Tensor) -> None:
        """Reported as `name_mean`, `_std`, `_min` and `_max`."""
        values = values.detach().double()
        self.mean(name, values, over)
        self._record(name, "squares", torch.where(over, values.square(), 0).sum())
        # The extra entry gives an empty shard a minimum and a maximum.
        beyond = values.new_full((1,), math.inf)
        self._record(name, "min", torch.cat([values.where(over, math.inf), beyond]).min())
        self._record(name, "max", torch.cat([values.where(over, -math.inf), -beyond]).max())

    def histogram(self, name: str, bins: Tensor, size: int, over: Tensor) -> None:
        """Read by `counts_of`, and no part of `metrics`."""
        counts = bins.new_zeros(size, dtype=torch.float64).index_add_(0, bins, over.double())
        self._record(name, "histogram", counts)

    def counts_of(self, name: str) -> list[int] | None:
        counts = self.entries.get((name, "histogram"))
        return None if counts is None else counts.long().tolist()

    def take(self, name: str) -> float:
        """A total, which is then no metric."""
        return float(self.entries.pop((name, "sum"), 0))

    def _record(self, name: str, part: str, value: Tensor) -> None:
        if (earlier := self.entries.get((name, part))) is not None:
            value = {"min": torch.minimum, "max": torch.maximum}.get(part, torch.add)(
                earlier, value
            )
        self.entries[name, part] = value

    @classmethod
    def merged(cls, parts: Iterable["MetricSums"]) -> Self:
        result = cls()
        for metric_sums in parts:
            for (name, part), value in metric_sums.entries.items():
                result._record(name, part, value)
        return result

    def __getstate__(self) -> dict[tuple[str, str], np.ndarray]:
        """With one copy from the device."""
        if not self.entries:
            return {}
        parts = [value.reshape(-1) for value in self.entries.values()]
        on_host = torch.cat(parts).cpu().split([len(part) for part in parts])
        return {key: part.numpy() for key, part in zip(self.entries, on_host, strict=True)}

    def __setstate__(self, state: dict[tuple[str, str], np.ndarray]) -> None:
        self.entries = {key: torch.tensor(numbers) for key, numbers in state.items()}

    def metrics(self) -> dict[str, float]:
        by_name: dict[str, dict[str, float]] = {}
        for (name, part), numbers in self.__getstate__().items():
            if part != "histogram":
                by_name.setdefault(name, {})[part] = numbers.item()
        metrics = {}
        for name, parts in by_name.items():
            if "count" not in parts:
                metrics[name] = int(parts["sum"]) if parts["sum"].is_integer() else parts["sum"]
            elif "squares" not in parts:
                metrics[name] = parts["sum"] / max(parts["count"], 1)
            elif parts["count"]:
                mean = parts["sum"] / parts["count"]
                metrics[f"{name}_mean"] = mean
                metrics[f"{name}_std"] = math.sqrt(
                    max(parts["squares"] / parts["count"] - mean**2, 0)
                )
                metrics[f"{name}_min"], metrics[f"{name}_max"] = parts["min"], parts["max"]
        return metrics
