"""The run and the hardware that a plan is made for."""

from dataclasses import dataclass
from typing import Self

from megatron_rl.commands.planning.lengths import longest_sample
from megatron_rl.config import Config, ParallelConfig
from megatron_rl.engine.memory import USABLE_SHARE, MemoryEstimator, gpu_itemsize
from megatron_rl.engine.setup import PlannedRanks, set_up
from megatron_rl.engine.uniform_packing import SampleLengths
from megatron_rl.model.architecture import Architecture


@dataclass(frozen=True)
class Job:
    """A run whose layout is still to be chosen, and the GPUs that will train it."""

    config: Config
    memory: MemoryEstimator
    lengths: SampleLengths
    """`lengths` are those of the longest possible sample."""
    gpus: int
    gpu_bytes: float
    gpus_per_node: int

    @classmethod
    def of(cls, config: Config, gpus: int, gpu_bytes: float, gpus_per_node: int) -> Self:
        """Read the `config.json` of the run's model and teacher. The config's layout is ignored.

        Raises:
            UserError: The model cannot be found, or cannot be trained with these settings.
        """
        on_one_rank = config.model_copy(update={"parallel": ParallelConfig()})
        setup = set_up(on_one_rank, PlannedRanks(1), weights=False)
        lengths = longest_sample(config, setup.context, longest_prompt=None)
        memory = setup.memory_estimator(gpu_itemsize(config))
        return cls(config, memory, lengths, gpus, gpu_bytes, gpus_per_node)

    @property
    def model(self) -> Architecture:
        """Return the policy's architecture."""
        return self.memory.policy.architecture

    @property
    def usable_bytes(self) -> float:
        """Return how much of each GPU's memory may be filled with tensors."""
        return USABLE_SHARE * self.gpu_bytes
