"""Checks a run's inference servers before the first update of every step.

Each version of the weights is checked before the trainer moves on from it, and the verdict also
applies to its samples in later steps.
"""

from megatron_rl.engine.train_engine import TrainEngine
from megatron_rl.inference.sampler import Sampler
from megatron_rl.orchestrator.loader import Loader
from megatron_rl.orchestrator.server_judge import ServerJudge
from megatron_rl.orchestrator.stream import StepBatch


class BatchCheck:
    """Decides whether a step's batch may be trained on. This base class accepts every batch.

    Example:
        batch = check.begin(batch, step)
        engine.forward_backward(engine.scatter(batch.replica_batches)[0])
        if check.passes(batch):
            engine.optim_step(lr)
    """

    def begin(self, batch: StepBatch, step: int) -> StepBatch:
        """Return a step's batch without the samples that are known to be wrong.

        Call it before the sampler sleeps, and again after `passes` has returned False.
        """
        return batch

    def passes(self, batch: StepBatch) -> bool:
        """Return whether the scattered batch may be trained on. If not, the engine releases it.

        Call it after the policy's first `forward_backward`, and before any `optim_step`.
        """
        return True


class ServerCheck(BatchCheck):
    """Keeps the samples of servers whose logprobs are wrong from every update.

    Args:
        judge: Finds those servers, and takes them out.
        sampler: The servers.
        engine: The trainer.
        loader: Prepares a step again without a server's samples.
    """

    def __init__(
        self, judge: ServerJudge, sampler: Sampler, engine: TrainEngine, loader: Loader
    ) -> None:
        self._judge = judge
        self._sampler = sampler
        self._engine = engine
        self._loader = loader

    def begin(self, batch: StepBatch, step: int) -> StepBatch:
        """Drop the samples of wrong weights, and start a probe if the others cannot settle it."""
        while wrong := batch.served.weights & self._judge.wrong:
            batch = self._sampler.wait_for(self._loader.batch_without(step, wrong))
        self._judge.start_probe(exempt=batch.served.slots)
        return batch

    def passes(self, batch: StepBatch) -> bool:
        """Judge every server, and return whether the batch has no sample of wrong weights."""
        # The probe comes first, so that a wrong newcomer's samples never become its history.
        self._judge.judge_probe()
        self._judge.judge_samples(batch.served.slots)
        if batch.served.weights & self._judge.wrong:
            self._engine.release_batch()  # Servers on the same GPUs may have to wake.
            return False
        batch.metrics |= self._judge.end_step()
        batch.metrics["servers/dropped_episodes"] = batch.served.dropped_episodes
        return True
