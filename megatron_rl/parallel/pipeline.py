"""Pipeline messages of many sizes, without Megatron's exchange of shapes before each."""

from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core import parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table


class KnownShapes(P2PCommunicator):
    """Every stage has every micro-batch, and so knows what it will receive.

    Megatron's exchange stops the host until the device is idle. Between two interleaved ranks it
    also mixes up the directions.
    """

    def __init__(self, config: Any, sizes: Sequence[int]) -> None:
        """`sizes` are the micro-batches' positions, before any rank takes its part."""
        super().__init__(parallel_state.get_pipeline_model_parallel_group(), config)
        self._from_previous = self._arrivals(sizes, self.pp_group.rank() == 0)
        self._from_next = self._arrivals(sizes, self.pp_group.rank() == self.pp_group.size() - 1)

    def _arrivals(self, sizes: Sequence[int], starts_the_pass: bool) -> Iterator[list[int]]:
        """Both passes visit micro-batches in the same order. A pass's first stage gets nothing."""
        config = self.config
        stages = config.virtual_pipeline_model_parallel_size or 1
        shards = config.context_parallel_size
        if config.sequence_parallel:
            shards *= config.tensor_model_parallel_size
        order = get_schedule_table(len(sizes), stages, config.microbatch_group_size_per_vp_stage)
        for batch, stage in order:
            if stage > 0 or not starts_the_pass:
                yield [sizes[batch] // shards, 1, config.hidden_size]

    def _communicate_shapes(
        self, _to_next: Any, _to_previous: Any, from_previous: bool, from_next: bool
    ) -> tuple[list[int] | None, list[int] | None]:
        return (
            next(self._from_previous) if from_previous else None,
            next(self._from_next) if from_next else None,
        )
