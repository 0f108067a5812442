"""Make vLLM's NCCL weight-transfer engine communicate over gloo, so that it can run on a CPU.

Start vLLM with `--worker-extension-cls vllm_over_gloo.Extension`, so that each worker imports this.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from vllm.distributed.weight_transfer import nccl_engine


class Communicator:
    """A gloo process group with the methods of the NCCL communicator that vLLM expects."""

    def __init__(self, info: Any, parallel_config: Any) -> None:
        rank = info.rank_offset + parallel_config.rank
        # The tests' trainer puts the port of its store where NCCL would put an address.
        store = dist.TCPStore("127.0.0.1", int(info.nccl_unique_id_bytes), info.world_size)
        self._group = dist.ProcessGroupGloo(store, rank, info.world_size)

    def broadcast(self, tensor: Tensor, src: int, stream: Any) -> None:
        """Fill `tensor` with the values that rank `src` sends. The CUDA `stream` is ignored."""
        self._group.broadcast(tensor, src).wait()

    def destroy(self) -> None:
        """Close the process group."""
        del self._group


class Extension:
    """An empty vLLM worker extension, which exists so that the worker imports this module."""


nccl_engine.worker_init_process_group = Communicator
