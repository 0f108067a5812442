"""Traces of chosen steps, for Perfetto or Chrome's trace viewer."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from megatron_rl.config import Config

log = logging.getLogger(__name__)


@contextlib.contextmanager
def profiled(config: Config, step: int, rank: int) -> Iterator[None]:
    """A trace that cannot be written costs a warning, and not the step."""
    if step not in config.train.profile_steps:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    trace = config.output_dir / "profiles" / f"step_{step}_rank_{rank}.json"
    try:
        trace.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(trace))
    except (OSError, RuntimeError) as error:
        log.warning(f"cannot write {trace}: {error}")
