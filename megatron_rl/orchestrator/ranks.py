"""What every rank of a training job sets up, for `train` and for `Trainer` alike."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from megatron_rl.config import Config
from megatron_rl.engine.profiling import StepProfiler
from megatron_rl.engine.scoring import ScoringEngine
from megatron_rl.engine.setup import Setup, set_up
from megatron_rl.inference.embedded.sampler import RankDecoders
from megatron_rl.inference.servers.sampler import match_nccl_to_servers
from megatron_rl.monitor.trackers import check_trackers
from megatron_rl.parallel.job import Job, running_job
from megatron_rl.parallel.signals import StopSignals
from megatron_rl.runtime.server_keys import hiding_server_keys


class Ranks(NamedTuple):
    """The objects that every rank has, and whose commands rank 0 calls."""

    job: Job
    setup: Setup
    engine: ScoringEngine
    decoders: RankDecoders
    signals: StopSignals
    profiler: StepProfiler
    stack: contextlib.ExitStack
    """What rank 0 adds to this stack is closed before the objects above."""


@contextlib.contextmanager
def running_ranks(config: Config) -> Iterator[Ranks]:
    """Join the job, find the model, and create this rank's objects. They load no weights yet."""
    match_nccl_to_servers(config)
    with (
        hiding_server_keys(config.judge_key_variables),
        running_job(config.train.stall_timeout) as job,
        contextlib.ExitStack() as stack,
    ):
        job.control.on_rank_zero(lambda: check_trackers(config.trackers))
        setup = set_up(config, job.control)
        yield Ranks(
            job,
            setup,
            stack.enter_context(contextlib.closing(ScoringEngine(setup, job.commands))),
            stack.enter_context(contextlib.closing(RankDecoders(setup, job.commands))),
            stack.enter_context(contextlib.closing(StopSignals(job.commands))),
            stack.enter_context(contextlib.closing(StepProfiler(config, job.commands))),
            stack,
        )
