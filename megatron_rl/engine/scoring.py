"""`ScoringEngine`: a `TrainEngine` that also compares its logprobs with the sampler's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron_rl.algorithms.logprob_gaps import sum_gaps
from megatron_rl.batching.sequence import GAP_SLOT_COLUMN
from megatron_rl.batching.step_plan import RankValues, ReplicaBatch
from megatron_rl.engine.learner import Minibatch, to_device
from megatron_rl.engine.train_engine import TrainEngine
from megatron_rl.parallel.commands import command, scattering_command


class ProbeBatch(NamedTuple):
    """One data-parallel replica's part of some samples that are scored but not trained on."""

    batch: ReplicaBatch
    temperature: float
    slots: int


class ScoringEngine(TrainEngine):
    """Adds the commands with which a run checks its servers. Both return what `sum_gaps` does."""

    @command
    def batch_gaps(self, slots: int) -> np.ndarray:
        """Return the gaps of the scattered batch, from logprobs that the step has computed anyway.

        Call it after the first minibatch's `forward_backward`, and before its `optim_step`.
        """
        logprobs = self._learner.starting_logprobs(self._minibatches)
        return self._total_gaps(self._minibatches, logprobs, slots)

    @scattering_command
    def probe_gaps(self, probe: ProbeBatch) -> np.ndarray:
        """Return the gaps of other samples, and keep the scattered batch and its gradient."""
        minibatches = to_device(probe.batch, self._end_ids)
        logprobs = self._learner.logprobs(minibatches, probe.temperature)
        return self._total_gaps(minibatches, logprobs, probe.slots)

    def _total_gaps(
        self, minibatches: Sequence[Minibatch], logprobs: RankValues, slots: int
    ) -> np.ndarray:
        sums = np.zeros((slots, 3))
        batches = (batch for minibatch in minibatches for batch in minibatch.batches)
        # Ranks before the last pipeline stage have no logprobs.
        for batch, (_, trainer) in zip(batches, logprobs.packs, strict=False):
            slot = batch.columns[GAP_SLOT_COLUMN].cpu().numpy()
            server = np.full(len(slot), np.nan)
            if "rollout_logprobs" in batch.columns:
                server = batch.columns["rollout_logprobs"].cpu().numpy()
            sums += sum_gaps(trainer, server, slot, slots)
        # Each token has one owner, so the ranks' sums add up to those of all tokens.
        return np.sum(self.control.gather(sums), axis=0)
