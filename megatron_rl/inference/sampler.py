"""The one interface through which the training loop uses whatever generates its responses."""

from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from megatron_rl.engine.publishing.publisher import Publisher
from megatron_rl.inference.engine import Engine
from megatron_rl.model.weights import NamedTensors
from megatron_rl.runtime.background import Background, Handle

Result = TypeVar("Result")


class WeightSource(Protocol):
    """Weights to sample with: a `TrainEngine`'s, or those in a model's folder."""

    @property
    def policy_updates(self) -> int:
        """A number that changes whenever the weights do."""

    @property
    def publisher(self) -> Publisher:
        """The object that has many ranks convert the weights, and write or broadcast them."""

    def weights(self) -> AbstractContextManager[NamedTensors]:
        """Offer the model's tensors under Hugging Face's names, with any adapter merged in."""

    def adapter_weights(self) -> AbstractContextManager[NamedTensors]:
        """Offer only the LoRA tensors."""

    def free_cached_memory(self) -> None:
        """Give up unused GPU memory, because a sampler on the same GPUs is about to wake."""


class Sampler:
    """Generates responses with the policy's weights. Only rank 0 uses it.

    `EmbeddedSampler` generates on the training ranks, and `ServerSampler` on vLLM or SGLang. This
    base class generates nothing, and serves runs that read their rollouts from files.

    Example:
        sampler.update_weights(engine, version=step)
        batch = sampler.wait_for(loader.next_batch())
        sampler.sleep()
    """

    def __init__(self, background: Background) -> None:
        self._background = background
        self.generator: Handle[Engine] | None = None
        """Episodes call this object's `generate`. It lives in the background, beside them."""
        self.summary: str | None = None
        """A line for the start-up summary, if there is something to say."""

    def update_weights(self, source: WeightSource, version: int) -> None:
        """Make later requests use the source's current weights, and wake the sampler if it sleeps.

        Weights that the sampler already has are not sent again.

        Args:
            source: Where the weights come from.
            version: The number of completed steps. Each response is labelled with it.
        """

    def wait_for(self, future: Future[Result]) -> Result:
        """Keep generating until some background work is done, and return that work's result."""
        return self._background.result(future)

    def sleep(self) -> None:
        """Free any GPU memory that the trainer needs, until the next `update_weights`."""

    def release_ranks(self) -> None:
        """Make the other ranks listen for commands again, even if `wait_for` has not returned.

        This lets another thread save the run when rank 0's main thread is stuck in `wait_for`.
        """
