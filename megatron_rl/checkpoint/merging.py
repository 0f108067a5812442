"""Merging an adapter into its model for an export, in a dtype that keeps what it learnt."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from megatron_rl.model.lora.adapter import Adapted, merged
from megatron_rl.model.weights import Named

LARGEST_LOST_SHARE = 0.05


@dataclass(frozen=True)
class Merge:
    """An adapter to merge into frozen weights.

    The trainer adds the adapter's product to each layer's output, so a change that is far smaller
    than a bfloat16 weight's last digit still counts there. Added to the weight, it is rounded away.
    """

    table: Sequence[Adapted]
    factors: Mapping[str, Tensor]

    def lost_share(self, frozen: Named) -> float:
        """Return the norm of the rounding error in bfloat16, over the norm of the change."""
        squared_error = 0.0
        squared_change = 0.0
        for before, after in self._before_and_after(frozen):
            squared_error += float((after.bfloat16() - after).square().sum())
            squared_change += float((after - before).square().sum())
        return math.sqrt(squared_error / squared_change) if squared_change else 0.0

    def weights(self, frozen: Named, widen: bool) -> Named:
        """Yield the merged weights: in float32 with `widen`, and else in their own dtypes."""
        if widen:
            frozen = ((name, weight.float()) for name, weight in frozen)
        return merged(frozen, self.table, self.factors)

    def _before_and_after(self, frozen: Named) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each adapted weight without and with the adapter, in float32."""
        matrices = {name: matrix for matrix in self.table for name in matrix.base.parts}
        for name, weight in frozen:
            if name in matrices:
                before = weight.float()
                ((_, after),) = merged(iter([(name, before)]), [matrices[name]], self.factors)
                yield before, after


def describe_loss(lost_share: float) -> str:
    """Say what bfloat16 does to a merged adapter."""
    return f"rounding to bfloat16 loses {lost_share:.0%} of the adapter's change"
