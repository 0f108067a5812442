"""Profiling of chosen training steps with `torch.profiler`."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from megatron_rl.config import Config

log = logging.getLogger(__name__)


@contextlib.contextmanager
def profiled(config: Config, step: int, rank: int) -> Iterator[None]:
    """Profile the block on this rank, if `step` is one of `train.profile_steps`.

    The profile is written to `profiles/step_N_rank_R.json` in the run's folder, for Perfetto or
    Chrome's trace viewer. If it cannot be written, the run warns and goes on.
    """
    if step not in config.train.profile_steps:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path = config.output_dir / "profiles" / f"step_{step}_rank_{rank}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        log.warning(f"cannot write the profile {path}: {error}")
