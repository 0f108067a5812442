"""A model's weights as they lie on disk, offered to a sampler in the place of a `TrainEngine`."""

import contextlib
from collections.abc import Iterator

from megatron_rl.checkpoint.source import Weights, whole_blocks
from megatron_rl.engine.setup import Setup
from megatron_rl.model.lora.adapter import merge_adapter
from megatron_rl.model.weights import NamedTensors
from megatron_rl.parallel.world import local_device


class StoredWeights:
    """Reads a model one tensor at a time as it is sent, so it is never whole in rank 0's memory.

    Args:
        setup: Names the model and any adapter.
        weights: The model's opened files.
    """

    policy_updates = 0

    def __init__(self, setup: Setup, weights: Weights) -> None:
        self._setup = setup
        self._weights = weights

    @contextlib.contextmanager
    def weights(self) -> Iterator[NamedTensors]:
        """Offer the model's tensors under Hugging Face's names, with any adapter merged in."""
        lora = self._setup.lora
        adapted = lora.table(self._setup.model) if lora else []
        yield merge_adapter(self._base_weights(), adapted, dict(self._factors()))

    @contextlib.contextmanager
    def adapter_weights(self) -> Iterator[NamedTensors]:
        """Offer only the adapter's LoRA tensors."""
        yield self._factors()

    def free_cached_memory(self) -> None:
        """Do nothing, since no model is held on a GPU."""

    def _factors(self) -> NamedTensors:
        if self._setup.adapter:
            yield from self._setup.adapter.factors(self._setup.model).items()

    def _base_weights(self) -> NamedTensors:
        for block in whole_blocks(self._weights, self._setup.model):
            dtype = block.weight.dtype_in(self._setup.kernels.dtype)
            yield from block.weight.split(block.data.to(local_device(), dtype))
