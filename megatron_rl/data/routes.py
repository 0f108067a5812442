"""The experts that the sampler sent each position to."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from megatron_rl.data.sample import Sample


def narrowest(experts: int) -> type:
    """The smallest integers that can number them. torch has few operations for uint16."""
    return np.uint8 if experts <= 2**8 else np.int16 if experts <= 2**15 else np.int32


class RouteShape(NamedTuple):
    """What a model's `routed_experts` look like: [positions, layers, choices]."""

    layers: int
    choices: int
    experts: int
    dense_layers: int = 0
    """Before the MoE layers. Servers report a row for each of those too."""

    @property
    def dtype(self) -> type:
        return narrowest(self.experts)

    def problems_of(self, sample: "Sample") -> Iterator[str]:
        routes, positions = sample.routed_experts, len(sample.prompt_ids) + len(sample.response_ids)
        if routes is None:
            yield "rollout.replay_routing needs routed_experts, and the sample has none"
        elif not isinstance(routes, np.ndarray) or routes.dtype.kind not in "iu":
            yield "routed_experts must be whole numbers, as [position][MoE layer][choice]"
        elif routes.shape[1:] != self[:2] or len(routes) not in (positions, positions - 1):
            yield (
                f"routed_experts has the shape {list(routes.shape)}, and must have "
                f"[{positions - 1} or {positions} positions of the prompt and the response, "
                f"{self.layers} MoE layers, {self.choices} choices]"
            )
        else:
            ordered = np.sort(routes[: positions - 1], axis=2)
            is_wrong = (ordered[..., 0] < 0) | (ordered[..., -1] >= self.experts)
            is_wrong |= (ordered[..., 1:] == ordered[..., :-1]).any(axis=2)
            for position, layer in np.argwhere(is_wrong)[:1]:
                yield (
                    f"routed_experts[{position}][{layer}] is {routes[position, layer].tolist()}, "
                    f"not different experts in [0, {self.experts})"
                )
