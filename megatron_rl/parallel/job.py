"""The frame around every command that runs on ranks: `train`, `eval` and `verify`."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from megatron_rl.parallel.commands import Commands
from megatron_rl.parallel.control import Control
from megatron_rl.parallel.watchdog import Watchdog
from megatron_rl.parallel.world import joined_job
from megatron_rl.runtime.errors import forget_warnings
from megatron_rl.runtime.imports import keeping_random_state
from megatron_rl.runtime.outcome import reporting_run_errors


class Job(NamedTuple):
    """This rank's connections to the other ranks."""

    control: Control
    commands: Commands
    watchdog: Watchdog


@contextlib.contextmanager
def running_job(stall_timeout: float) -> Iterator[Job]:
    """Join the other ranks under a watchdog. Every rank calls this.

    A run seeds the global generators of `random`, NumPy and torch. They are put back afterwards,
    so that a script which calls `megatron_rl.train` keeps its own sequence of random numbers.

    Args:
        stall_timeout: The seconds without progress after which the job is ended.
    """
    forget_warnings()
    with (
        joined_job() as control,
        restoring_generators(),
        Watchdog(control, stall_timeout) as watchdog,
        reporting_run_errors(),
    ):
        yield Job(control, Commands(control), watchdog)


@contextlib.contextmanager
def restoring_generators() -> Iterator[None]:
    """Put the global generators of `random`, NumPy and torch back after a block."""
    numpy_state = np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
    try:
        with keeping_random_state(), torch.random.fork_rng(list(gpus)):
            yield
    finally:
        np.random.set_state(numpy_state)
