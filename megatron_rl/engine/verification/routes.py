"""Make the reference choose given experts: those that are replayed, or that the ranks chose.

Rounding sends a token with a near tie to another expert. A few of those would outweigh every
other error in bfloat16, and by how much is luck.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from megatron_rl.batching.balance import PlannedPack
from megatron_rl.data.sample import Sample
from megatron_rl.model.layers.routers import chosen_experts
from megatron_rl.model.microbatch import MicroBatch

Routes = dict[tuple[int, ...], np.ndarray]
"""By a sample's ids: [layers, positions that were computed, experts a token]."""


class Choice(NamedTuple):
    """One router's, on one rank, for one micro-batch."""

    replica: int
    batch: int
    layer: int
    positions: np.ndarray
    experts: np.ndarray


@contextlib.contextmanager
def recorded(
    stages: Sequence[Any], batches: Sequence[MicroBatch], replica: int
) -> Iterator[list[Choice]]:
    """Collect the experts that this rank's routers choose in the forward passes within."""
    choices: list[Choice] = []
    running: list[MicroBatch] = []  # empty during recomputation

    def record(router: Any, _: Any, outputs: Any) -> None:
        for batch in running:
            experts = chosen_experts(router, outputs).cpu().numpy()
            place = replica, batches.index(batch), router.layer_number - 1
            choices.append(Choice(*place, batch.shard_positions, experts))

    with contextlib.ExitStack() as hooks:
        for stage in stages:
            hooks.enter_context(stage.register_forward_pre_hook(lambda _, x: running.extend(x)))
            hooks.enter_context(stage.register_forward_hook(lambda *_: running.clear()))
            for layer in stage.decoder.layers:
                if hasattr(layer.mlp, "router"):
                    hooks.enter_context(layer.mlp.router.register_forward_hook(record))
        yield choices


def by_sample(
    choices: Sequence[Choice], packs: Sequence[Sequence[PlannedPack]], ids_of: dict[Any, Any]
) -> Routes:
    """`packs` are each replica's, and `ids_of` has the ids of each of their sequences."""
    numbers = sorted({choice.layer for choice in choices})
    layers, count = len(numbers), choices[0].experts.shape[1]
    tables = [[np.zeros((layers, pack.size, count), np.int64) for pack, _ in own] for own in packs]
    for replica, batch, layer, positions, experts in choices:
        tables[replica][batch][numbers.index(layer), positions] = experts
    routes = {}
    for own_tables, own_packs in zip(tables, packs, strict=True):
        for table, (pack, sequences) in zip(own_tables, own_packs, strict=True):
            path, stop = np.zeros(0, np.int64), 0
            for sequence, length, shared in zip(sequences, pack.lengths, pack.shared, strict=True):
                start, stop = stop, stop + length - shared
                path = np.concatenate([path[:shared], np.arange(start, stop)])
                routes[ids_of[sequence]] = table[:, path]
    return routes


def settled(samples: Sequence[Sample]) -> Routes:
    """The samples' own `routed_experts`, of which the first to reach a prefix stand."""
    by_prefix: dict[tuple[int, ...], np.ndarray] = {}
    routes: Routes = {}
    for sample in samples:
        assert sample.routed_experts is not None
        ids = (*sample.prompt_ids, *sample.response_ids)
        inputs = len(sample.prompt_ids) + np.flatnonzero(sample.trainable)[-1]
        own = [
            by_prefix.setdefault(ids[: at + 1], sample.routed_experts[at]) for at in range(inputs)
        ]
        if ids not in routes or routes[ids].shape[1] < inputs:
            routes[ids] = np.stack(own, axis=1).astype(np.int64)
    return routes


class Replayed(TorchFunctionMode):
    """Within it, each router's last `topk` gives the next layer's routes."""

    def __init__(self, model: Any, routes: Routes) -> None:
        super().__init__()
        self._model, self._routes, self._layers = model, routes, iter(())
        # One that has groups of experts ranks those first, with two more.
        is_grouped = hasattr(model.config, "topk_group")
        self._is_last = itertools.cycle([False, False, True] if is_grouped else [True])
        self.differed: list[list[torch.Tensor]] = []
        """For each pass and layer: the positions that would have had other experts."""

    def __enter__(self) -> Self:
        self._hook = self._model.register_forward_pre_hook(self._begin)
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._hook.remove()
        super().__exit__(*failure)

    def _begin(self, _: Any, inputs: Any) -> None:
        self._layers = iter(self._routes[tuple(inputs[0][0].tolist())])
        self.differed.append([])

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk) or not next(self._is_last):
            return result
        given = torch.from_numpy(next(self._layers))
        experts = torch.cat([given, result.indices[len(given) :]])  # the rest reach no loss
        self.differed[-1].append((experts.sort().values != result.indices.sort().values).any(dim=1))
        return args[0].gather(-1, experts), experts
