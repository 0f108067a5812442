"""Accumulate metrics as sums, counts, minima and maxima, so that merging ranks is exact."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass
class MetricSums:
    """An accumulator of metrics over micro-batches and ranks, which divides only at the end.

    The numbers stay on the device, so recording never makes the host wait. They are in float64,
    because float32 counts exactly only up to 16.7 million.
    """

    entries: dict[tuple[str, str], Tensor] = field(default_factory=dict)
    """The key is a metric's name and a part, such as `sum` or `count`.

    The parts `min` and `max` merge by minimum and maximum, and all other parts merge by addition.
    """

    def total(self, name: str, values: Tensor) -> None:
        """Add the sum of `values` to the metric `name`, which is reported as a total."""
        self._record(name, "sum", values.detach().sum(dtype=torch.float64))

    def quotient(self, name: str, values: Tensor, count: Tensor) -> None:
        """Record a metric that is reported as sum(values) / max(sum(count), 1) over all calls."""
        self.total(name, values)
        self._record(name, "count", count.sum(dtype=torch.float64))

    def mean(self, name: str, values: Tensor, over: Tensor) -> None:
        """Record the mean of `values` over the entries at which the boolean mask `over` is true."""
        self.quotient(name, torch.where(over, values.detach(), 0), over)

    def distribution(self, name: str, values: Tensor, over: Tensor) -> None:
        """Record the mean, standard deviation, minimum and maximum of `values[over]`.

        They are reported as `{name}_mean`, `{name}_std`, `{name}_min` and `{name}_max`.
        """
        values = values.detach().double()
        self.mean(name, values, over)
        self._record(name, "squares", torch.where(over, values.square(), 0).sum())
        # The extra entry gives an empty shard a minimum and a maximum.
        infinity = values.new_full((1,), math.inf)
        self._record(name, "min", torch.cat([values.where(over, math.inf), infinity]).min())
        self._record(name, "max", torch.cat([values.where(over, -math.inf), -infinity]).max())

    def histogram(self, name: str, bins: Tensor, size: int, over: Tensor) -> None:
        """Count values into a histogram, which `histogram_counts` returns and `metrics` leaves out.

        Args:
            name: The histogram's name.
            bins: The index of each value's bin, [values].
            size: The number of bins.
            over: The values to count, as a boolean mask, [values].
        """
        counts = bins.new_zeros(size, dtype=torch.float64).index_add_(0, bins, over.double())
        self._record(name, "histogram", counts)

    def histogram_counts(self, name: str) -> list[int] | None:
        """Return the bin counts of the histogram `name`, or None if it was never recorded."""
        counts = self.entries.get((name, "histogram"))
        return None if counts is None else counts.long().tolist()

    def pop_total(self, name: str) -> float:
        """Remove the total `name` from the metrics and return it, or 0 if it was never recorded."""
        return float(self.entries.pop((name, "sum"), 0))

    def _record(self, name: str, part: str, value: Tensor) -> None:
        earlier = self.entries.get((name, part))
        if earlier is not None:
            merge = {"min": torch.minimum, "max": torch.maximum}.get(part, torch.add)
            value = merge(earlier, value)
        self.entries[name, part] = value

    @classmethod
    def merged(cls, parts: Iterable["MetricSums"]) -> Self:
        """Return a new accumulator that combines those of several micro-batches or ranks."""
        result = cls()
        for metric_sums in parts:
            for (name, part), value in metric_sums.entries.items():
                result._record(name, part, value)
        return result

    def __getstate__(self) -> dict[tuple[str, str], np.ndarray]:
        """Return the entries as NumPy arrays, using a single copy from the device to the host."""
        if not self.entries:
            return {}
        parts = [value.reshape(-1) for value in self.entries.values()]
        on_host = torch.cat(parts).cpu().split([len(part) for part in parts])
        return {key: part.numpy() for key, part in zip(self.entries, on_host, strict=True)}

    def __setstate__(self, state: dict[tuple[str, str], np.ndarray]) -> None:
        self.entries = {key: torch.tensor(numbers) for key, numbers in state.items()}

    def metrics(self) -> dict[str, float]:
        """Divide the sums by their counts, and return every metric as a Python number."""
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
                variance = max(parts["squares"] / parts["count"] - mean**2, 0)
                metrics[f"{name}_std"] = math.sqrt(variance)
                metrics[f"{name}_min"] = parts["min"]
                metrics[f"{name}_max"] = parts["max"]
        return metrics
