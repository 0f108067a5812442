"""A model's weights as they lie on disk, offered to a sampler in the place of a `TrainEngine`."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch

from megatron_rl.checkpoint.source import Weights
from megatron_rl.engine.publishing.publisher import Publisher
from megatron_rl.engine.setup import Setup
from megatron_rl.model.lora.adapter import factor_weights, merge_adapter
from megatron_rl.model.weights import Block, NamedTensors, Weight
from megatron_rl.parallel.commands import Commands
from megatron_rl.parallel.world import local_device


class StoredWeights:
    """Reads a model one tensor at a time as it is sent, so it is never whole in a rank's memory.

    Every rank creates one. It is a sampler's `WeightSource`, and its publisher's `WeightReader`.

    Args:
        setup: Names the model and any adapter.
        weights: The model's opened files.
        commands: The job's commands.
    """

    policy_updates = 0

    def __init__(self, setup: Setup, weights: Weights, commands: Commands) -> None:
        self.dtype = setup.kernels.dtype
        self.adapted = setup.lora.table(setup.model) if setup.lora else []
        self.publisher = Publisher(setup.source, setup.model, self, commands)
        self._setup = setup
        self._weights = weights
        self._rank = commands.control.rank
        self._factor_weights = set(factor_weights(self.adapted))

    @contextlib.contextmanager
    def weights(self) -> Iterator[NamedTensors]:
        """Offer the model's tensors under Hugging Face's names, with any adapter merged in."""
        blocks = map(self._read, self._setup.model.weights)
        base = (tensor for block in blocks for tensor in block.weight.split(block.data))
        yield merge_adapter(base, self.adapted, dict(self._factors()))

    @contextlib.contextmanager
    def adapter_weights(self) -> Iterator[NamedTensors]:
        """Offer only the adapter's LoRA tensors."""
        yield self._factors()

    def free_cached_memory(self) -> None:
        """Do nothing, since no model is held on a GPU."""

    def held_elements(self, weights: Iterable[Weight]) -> Counter[int]:
        """Return no counts, since all ranks are equally near to the disk."""
        return Counter()

    def read(self, wanted: Sequence[Sequence[Weight]]) -> Iterator[Block]:
        """Read the weights that this rank wants, given a list for each rank."""
        return map(self._read, wanted[self._rank])

    def _factors(self) -> NamedTensors:
        if self._setup.adapter:
            yield from self._setup.adapter.factors(self._setup.model).items()

    def _read(self, weight: Weight) -> Block:
        adapter = self._setup.adapter
        if adapter and weight in self._factor_weights:
            block = Block.empty(weight, torch.float32, local_device())
            adapter.read([block])
        else:
            block = Block.empty(weight, weight.dtype_in(self.dtype), local_device())
            self._weights.read([block])
        return block
