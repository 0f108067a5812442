"""Has vLLM's own NCCL transfer engine speak gloo, so that the rest of it can run on a CPU.

A worker imports this for `--worker-extension-cls vllm_over_gloo.Extension`.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from vllm.distributed.weight_transfer import nccl_engine


class Communicator:
    def __init__(self, info: Any, parallel_config: Any) -> None:
        rank = info.rank_offset + parallel_config.rank
        # The tests' trainer puts the port of its store where NCCL would put an address.
        store = dist.TCPStore("127.0.0.1", int(info.nccl_unique_id_bytes), info.world_size)
        self._group = dist.ProcessGroupGloo(store, rank, info.world_size)

    def broadcast(self, tensor: Tensor, src: int, stream: Any) -> None:
        self._group.broadcast(tensor, src).wait()

    def destroy(self) -> None:
        del self._group


class Extension:
    """Adds nothing to the worker: importing it does the work."""


nccl_engine.worker_init_process_group = Communicator
