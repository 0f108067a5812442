"""Assembles a model's sharded weights on the ranks that ask for them, all at the same time."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from megatron_rl.model.distributed.network import Network
from megatron_rl.model.lora.adapter import factor_weights
from megatron_rl.model.parameter_slices import ParameterSlice
from megatron_rl.model.weights import Block, Weight
from megatron_rl.parallel.control import Control
from megatron_rl.parallel.world import local_device

# A rank assembles about this much in one exchange, and needs up to twice as much GPU memory for it.
EXCHANGE_BYTES = 2**28


class _Region(NamedTuple):
    """A rectangle of a weight, which one or more ranks hold."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, place: ParameterSlice) -> "_Region":
        return cls(tuple(place.start), tuple(place.shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(*self, strict=True))


class ShardedWeights:
    """The `WeightReader` of a model that is being trained. Its methods are collectives.

    A piece of a weight travels straight from the nearest rank that holds a copy of it to the rank
    that wants it.

    Args:
        network: This rank's part of the model.
        finish_update: Waits until this rank has the newest values of all its parameters.
        control: The job's ranks.
    """

    def __init__(
        self, network: Network, finish_update: Callable[[], object], control: Control
    ) -> None:
        self.dtype = network.dtype
        self.adapted = network.adapted
        self._network = network
        self._finish_update = finish_update
        self._control = control
        self._local = {
            (place.weight, _Region.of(place)): place for place in network.parameter_slices
        }

    def held_elements(self, weights: Iterable[Weight]) -> Counter[int]:
        """Count how many elements of these weights each rank holds."""
        holders = self._holders
        held = Counter[int]()
        for weight in weights:
            for region, ranks in holders[weight].items():
                held.update(dict.fromkeys(ranks, math.prod(region.shape)))
        return held

    def read(self, wanted: Sequence[Sequence[Weight]]) -> Iterator[Block]:
        """Yield this rank's wanted weights whole, and meanwhile send the others what they want.

        Every rank passes the same lists, one for each rank, and must exhaust the iterator.
        """
        self._finish_update()
        holders = self._holders
        for batches in itertools.zip_longest(*map(self._batches, wanted), fillvalue=()):
            yield from self._exchange(batches, holders)

    @functools.cached_property
    def _holders(self) -> dict[Weight, dict[_Region, list[int]]]:
        """The regions that make up each weight, with the ranks that hold a copy of each."""
        control = self._control
        table = [*self._network.architecture.weights, *factor_weights(self.adapted)]
        numbers = {weight: number for number, weight in enumerate(table)}
        # A `Weight` is equal only to itself, so the ranks name it by its place in the table.
        local = [(numbers[weight], *region) for weight, region in self._local]
        holders: dict[Weight, dict[_Region, list[int]]] = {weight: {} for weight in table}
        for rank, regions in enumerate(control.all_gather(local)):
            for number, start, shape in regions:
                holders[table[number]].setdefault(_Region(start, shape), []).append(rank)
        for weight, pieces in holders.items():
            assert sum(math.prod(region.shape) for region in pieces) == weight.size, weight.key
        if control.size > 1:
            # NCCL creates a group's communicator in its first collective, which needs all ranks.
            # An exchange involves only some of them, so it cannot be the first.
            dist.all_reduce(torch.zeros(1, device=local_device()), group=control.weights_group)
        return holders

    def _batches(self, weights: Sequence[Weight]) -> Iterator[Sequence[Weight]]:
        batch: list[Weight] = []
        size = 0
        for weight in weights:
            batch.append(weight)
            size += weight.size * self.dtype.itemsize
            if size >= EXCHANGE_BYTES:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def _exchange(
        self, batches: Sequence[Sequence[Weight]], holders: dict[Weight, dict[_Region, list[int]]]
    ) -> list[Block]:
        """Send every rank its batch of weights, and return this rank's."""
        rank = self._control.rank
        group = self._control.weights_group
        assembled = {
            weight: Block.empty(weight, weight.dtype_in(self.dtype), local_device())
            for weight in batches[rank]
        }
        messages = []
        copies = []
        # Both ends of a pair list their messages in the same order, which is how they are matched.
        for receiver, batch in enumerate(batches):
            for weight in batch:
                for region, ranks in holders[weight].items():
                    place = self._local.get((weight, region))
                    if receiver != rank:
                        if place and _nearest(ranks, receiver) == rank:
                            data = place.block().data
                            messages.append(dist.P2POp(dist.isend, data, receiver, group))
                        continue
                    target = assembled[weight].data[region.slices]
                    if place:
                        target.copy_(place.block().data)
                        continue
                    buffer = target if target.is_contiguous() else target.new_empty(region.shape)
                    messages.append(dist.P2POp(dist.irecv, buffer, _nearest(ranks, rank), group))
                    if buffer is not target:
                        copies.append((target, buffer))
        for request in dist.batch_isend_irecv(messages) if messages else ():
            request.wait()
        for target, buffer in copies:
            target.copy_(buffer)
        return list(assembled.values())


def _nearest(holders: Sequence[int], receiver: int) -> int:
    """Choose the holder that sends a piece, so that each replica serves the ranks around it.

    Ranks whose numbers differ only in their low bits are in one replica or on one node.
    """
    return min(holders, key=lambda holder: holder ^ receiver)
