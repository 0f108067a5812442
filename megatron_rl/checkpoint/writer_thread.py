"""The thread on which a rank writes its part of a checkpoint, while the main thread trains."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures

import torch

from megatron_rl.model.weights import Block
from megatron_rl.runtime.activity import writing_in_background
from megatron_rl.runtime.errors import RunError

THREAD_NAME = "checkpoint writer"


class WriterThread:
    """Calls `write(blocks)` on a new thread at once, under the watchdog.

    The thread lets go of each block as soon as it is written, which frees a copy bit by bit.

    Args:
        write: Writes the checkpoint. It must not use a process group that the main thread uses.
        blocks: This rank's tensors, which must not change until the thread has ended.
    """

    def __init__(self, write: Callable[[Iterable[Block]], None], blocks: Iterable[Block]) -> None:
        self.outcome: futures.Future[None] = futures.Future()
        """This future is done when `write` has returned or has failed."""
        self._blocks = deque(blocks)
        self._is_cancelled = False
        # A thread that hangs on the disk must not keep the process from exiting.
        self._thread = threading.Thread(
            target=self._run, args=[write], name=THREAD_NAME, daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        """Wait until the write has ended, and the callbacks of `outcome` have run."""
        futures.wait([self.outcome])  # A `join` that Ctrl-C interrupts cannot be repeated.
        self._thread.join()

    def cancel(self) -> None:
        """Make the write fail before its next block, unless it has written them all."""
        self._is_cancelled = True

    def _run(self, write: Callable[[Iterable[Block]], None]) -> None:
        with writing_in_background(counts_cpu_time=not torch.cuda.is_available()):
            try:
                write(self._take_blocks())
            except BaseException as error:
                self._blocks.clear()
                self.outcome.set_exception(error)
            else:
                self.outcome.set_result(None)

    def _take_blocks(self) -> Iterator[Block]:
        while self._blocks:
            if self._is_cancelled:
                raise RunError("the save was cancelled, because the job is ending")
            yield self._blocks.popleft()
