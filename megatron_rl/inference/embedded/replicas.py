"""A decoder on the first rank of each data-parallel replica, all of which work for rank 0."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.inference.embedded.decoder import Decoder
from megatron_rl.inference.embedded.engine import Advance, EmbeddedEngine
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.model.architecture import Architecture
from megatron_rl.parallel.control import LONGEST_WAIT, Control
from megatron_rl.runtime.errors import RunError, UserError
from megatron_rl.runtime.event_loop import on_main_thread

# Shares of the device's memory. The rest is the trainer's.
WEIGHTS_SHARE, CACHE_SHARE = 0.3, 0.1


def check_room(model: Architecture, dtype: torch.dtype, device: torch.device) -> None:
    """Rank 0 samples in any case."""
    memory = _memory_of(device)
    if (needed := model.parameter_count * dtype.itemsize) > WEIGHTS_SHARE * memory:
        raise UserError(
            f"the embedded engine holds the whole model, {needed / 1e9:.1f} GB, beside the "
            f"trainer, and that is over {WEIGHTS_SHARE:.0%} of the {memory / 1e9:.0f} GB here: "
            "use `rollout.source: vllm` or `sglang`"
        )


class Replicas:
    """Every rank builds it and calls `load`. `engine` is for rank 0."""

    def __init__(
        self,
        model: Architecture,
        dtype: torch.dtype,
        device: torch.device,
        control: Control,
        tokenizer: Tokenizer,
    ) -> None:
        self._control, self._is_sampling = control, False
        memory: float = _memory_of(device)
        if device.type == "cpu":  # a node's ranks share one memory
            ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", control.size))
            memory /= min(ranks_here, len(control.replicas))
        fits = model.parameter_count * dtype.itemsize <= WEIGHTS_SHARE * memory
        samples = control.rank == 0 or (
            fits and control.rank == control.replicas[control.replica][0]
        )
        # Every rank must name the same members of a new group, and memory may differ by node.
        ranks = [rank for rank, does in enumerate(control.all_gather(samples)) if does]
        self._group = dist.new_group(ranks, LONGEST_WAIT) if len(ranks) > 1 else None
        self._decoder = (
            Decoder(model, dtype, device, CACHE_SHARE * memory, tokenizer) if samples else None
        )
        # A thread for each other rank, so that its messages stay in order and hold nobody up.
        self._lines = {rank: ThreadPoolExecutor(1) for rank in ranks[1:] if control.rank == 0}
        others: list[Advance] = [functools.partial(self._advance_on, rank) for rank in self._lines]
        self.engine = EmbeddedEngine([self._advance_here, *others])

    def load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        """`weights` arrive on rank 0, which passes them on."""
        if self._decoder is None:
            list(weights)  # sends this rank's part, and yields nothing
            return
        self._decoder.load(weights)
        if self._group is not None:
            # Whole tensors, so that the trainer's shards need be gathered only once.
            for tensor in self._decoder.tensors():
                dist.broadcast(tensor, 0, self._group)

    def serve(self) -> None:
        """On the other ranks: sample for rank 0, for as long as it is within `sampling`."""
        if self._decoder is None or self._control.rank == 0:
            return
        while (new := self._control.receive(0)) is not None:
            try:
                reply: object = self._decoder.advance(new)
            except Exception as error:
                reply = RunError(f"rank {self._control.rank} could not sample: {error!r}")
            self._control.send(reply, 0)
        self._decoder.clear()

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """On rank 0. Afterwards the caches are empty, and their memory is the trainer's again."""
        assert self._decoder is not None
        self._is_sampling = True
        try:
            yield
        finally:
            self._is_sampling = False
            for rank, line in self._lines.items():
                line.submit(self._control.send, None, rank).result()
            self._decoder.clear()

    async def _advance_here(self, new: list[tuple[int, Request]]) -> list[tuple[int, Completion]]:
        assert self._decoder is not None
        return await on_main_thread(self._decoder.advance, new)

    async def _advance_on(
        self, rank: int, new: list[tuple[int, Request]]
    ) -> list[tuple[int, Completion]]:
        def exchange() -> list[tuple[int, Completion]]:
            if not self._is_sampling:  # the step has failed, and that rank no longer listens
                raise RunError("sampling has ended")
            self._control.send(new, rank)
            reply = self._control.receive(rank)
            if isinstance(reply, RunError):
                raise reply
            return reply

        if not self._is_sampling:
            await on_main_thread(lambda: None)  # runs once rank 0 waits, and so the others serve
        return await asyncio.wrap_future(self._lines[rank].submit(exchange))


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total
