"""The rules of a comparison with the reference, and its result."""

import math
from dataclasses import dataclass

import torch

WHOLE_GRADIENT = "whole gradient"
LOSS = "loss"
GRADIENT_NORM = "gradient norm"
KEPT_TOKENS = "kept tokens"


@dataclass(frozen=True)
class Criteria:
    """Which batch a comparison uses, and how large an error it accepts.

    Attributes:
        tolerance: The largest relative error, where no baseline applies.
        baseline: If set, Transformers also runs the batch in this dtype. Its own error against
            the reference then shows how much rounding can explain.
        margin: An error may be this many times the baseline's.
        groups: The number of groups in the batch.
        busy_replicas: How many data-parallel replicas get samples. The others get only padding.
        seed: Chooses the batch.
    """

    tolerance: float
    baseline: torch.dtype | None
    margin: float
    groups: int
    busy_replicas: int
    seed: int = 0

    @property
    def on_policy(self) -> bool:
        """Whether rounding is so coarse that it would carry tokens across a clip's bound."""
        return self.baseline == torch.bfloat16


@dataclass(frozen=True)
class Report:
    """The relative error of each compared quantity, and the limit of that error.

    The keys are the parameters' Hugging Face names, followed by the four constants of this module.
    """

    errors: dict[str, float]
    limits: dict[str, float]

    @property
    def failed(self) -> list[str]:
        """The quantities whose error is over its limit, or is NaN."""
        return [name for name, error in self.errors.items() if not error <= self.limits[name]]

    def share_of_limit(self, name: str) -> float:
        """Return an error divided by its limit. A NaN counts as infinitely large."""
        error = self.errors[name]
        return math.inf if math.isnan(error) else error / max(self.limits[name], 1e-30)
