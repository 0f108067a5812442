"""Send each position to the experts that the sampler chose."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.model.microbatch import MicroBatch


def replay_routes(stages: Sequence[Any], dense_layers: int) -> None:
    """In every later pass through these stages."""
    for stage in stages:
        for layer in (layer for layer in stage.decoder.layers if layer.is_moe_layer):
            replay = layer.mlp.router.router_replay = _Replay(layer.layer_number - 1 - dense_layers)
            layer.register_forward_pre_hook(replay.before_forward, with_kwargs=True)
            layer.register_forward_hook(replay.after_forward)


@contextlib.contextmanager
def routing_freely(batches: Iterable[MicroBatch]) -> Iterator[None]:
    """For the reference, which under LoRA has the policy's own layers."""
    routes = {batch: batch.routes for batch in batches}
    for batch in routes:
        batch.routes = None
    try:
        yield
    finally:
        for batch, own in routes.items():
            batch.routes = own


class _Replay:
    """Stands in for one router's top-k. Megatron then takes the gates from the live logits.

    Megatron's own `RouterReplay` keeps a queue, which must be told of every recomputation. This
    takes the routes from the micro-batch that the layer is working on.
    """

    _batch: MicroBatch

    def __init__(self, layer: int) -> None:
        self._layer = layer

    def before_forward(self, _layer: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        self._batch = kwargs["packed_seq_params"].batch

    def after_forward(self, _layer: Any, _args: Any, outputs: Any) -> None:
        """The MoE alone may be recomputed, when other micro-batches have come through since."""
        if outputs[0].requires_grad:
            outputs[0].register_hook(functools.partial(self._return_to, self._batch))

    def get_replay_topk(
        self,
        scores: Tensor,
        topk: int,
        num_groups: int | None,
        group_topk: int | None,
        live_topk: Callable[..., tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        """From [this rank's positions, experts] to the chosen scores and experts."""
        batch, (_, experts) = self._batch, live_topk(scores.detach(), topk, num_groups, group_topk)
        if batch.routes is not None:  # a filler has none
            given = batch.routes[:, self._layer].long()
            differs = (experts.sort(dim=1).values != given.sort(dim=1).values).any(dim=1)
            # A shared position counts for each of its samples, as it would without sharing.
            sums = batch.layer_metrics[self._layer] = MetricSums()
            sums.quotient("routing_mismatch_ratio", differs * batch.sharers, batch.sharers)
            experts = experts.where(batch.padding.view(-1, 1), given)
        return scores.gather(1, experts), experts

    def _return_to(self, batch: MicroBatch, _gradient: Tensor) -> None:
        self._batch = batch
