"""Profiler traces of chosen steps, for Perfetto or Chrome's trace viewer."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from megatron_rl.config import Config
from megatron_rl.parallel.commands import Commandable, Commands, command
from megatron_rl.runtime.activity import computing_on_cpu

log = logging.getLogger(__name__)


class StepProfiler(Commandable):
    """Runs torch's profiler on every rank during the steps that `train.profile_steps` lists."""

    def __init__(self, config: Config, commands: Commands) -> None:
        super().__init__(commands)
        self._steps = config.train.profile_steps
        self._folder = config.output_dir / "profiles"
        self._profiler: torch.profiler.profile | None = None

    @contextlib.contextmanager
    def recording(self, step: int) -> Iterator[None]:
        """Profile the block if it is one of the listed steps. Only rank 0 calls this."""
        if step not in self._steps:
            yield
            return
        self._start()
        yield
        self._write(step)

    def close(self) -> None:
        """Stop this rank's profiler, if a failed step has left it running."""
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler = None

    @command
    def _start(self) -> None:
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    @command
    @computing_on_cpu()
    def _write(self, step: int) -> None:
        profiler = self._profiler
        assert profiler is not None
        self.close()
        path = self._folder / f"step_{step}_rank_{self.control.rank}.json"
        try:
            self._folder.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:  # A lost trace is not worth ending the run for.
            log.warning(f"cannot write {path}: {error}")
