"""The trainer sets up its NCCL weight broadcast as SGLang and vLLM expect. No data is moved."""

import base64
import importlib.util
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from megatron_rl.inference.servers import nccl
from megatron_rl.inference.servers.dialects import Rendezvous, Sglang, Vllm
from tests.support.ports import free_port
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.rehearsal, pytest.mark.xdist_group("broadcast")]


def _open_sglangs_group(port):
    """Return the class of the group's backend, and the backend that the servers are told."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    pending = Sglang().open_group(Rendezvous("127.0.0.1", port, 1, "weights", 60))
    connected = pending.connect()
    (group,) = (group for group, name in _world.pg_names.items() if name == "weights")
    backend = type(group._get_backend(torch.device("cuda"))).__name__
    connected.close()
    assert "weights" not in _world.pg_names.values()
    return backend, pending.invitation["backend"]


def test_sglangs_group_uses_process_group_nccl_even_if_torch_defaults_to_nccl2(monkeypatch):
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", "1")  # This is the default from torch 2.15 on.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (backends,) = run_ranks(1, _open_sglangs_group, free_port(), gpu=True)
    assert backends == ("ProcessGroupNCCL", "nccl")


def _broadcast_to_vllm(library):
    """Broadcast a tensor as two senders. Return vLLM's invitation, and the tensor's address."""
    # The real library has every function that we call, gives an id and explains its errors.
    real = nccl.Sender()
    assert any(real.unique_id)
    with pytest.raises(RuntimeError, match="ncclBroadcast failed with NCCL error: invalid argum"):
        real.broadcast(torch.empty(1, device="cuda"), 0)

    pending = Vllm().open_group(Rendezvous("unused", 0, 5, "weights", 60, library))
    group = pending.connect()
    tensor = torch.empty(3, 7, dtype=torch.bfloat16, device="cuda")
    group.broadcast(tensor, 0)
    group.close()
    Vllm().join_as_sender(pending.invitation, 2, library).broadcast(tensor, 1)
    return pending.invitation, tensor.data_ptr()


def test_the_handshake_with_vllm_follows_nccls_header(tmp_path, monkeypatch):
    (nvidia,) = importlib.util.find_spec("nvidia").submodule_search_locations
    triton = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    includes = [f"-I{folder}" for folder in (*Path(nvidia).glob("*/include"), triton)]
    library = tmp_path / "libnccl.so.2"
    source = Path(__file__).with_name("recording_nccl.c")
    # nccl.h includes CUDA's headers for small floats, which need more than the wheels have.
    skipped = [f"-D__CUDA_{name}_H__" for name in ("FP16", "BF16", "FP8")]
    compiler = "cc", "-shared", "-fPIC", *skipped, *includes, source, "-o", library
    subprocess.run(compiler, check=True, env=os.environ | {"LD_PRELOAD": ""})
    monkeypatch.setenv("NCCL_CALLS", str(tmp_path / "calls"))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")

    ((invitation, address),) = run_ranks(1, _broadcast_to_vllm, str(library), gpu=True)
    assert base64.b64decode(invitation["nccl_unique_id_b64"]) == bytes(range(128))
    assert invitation["world_size"] == 5
    assert (tmp_path / "calls").read_text().splitlines() == [
        "join as rank 0 of 5",
        "sum 1 float",
        f"broadcast 42 bytes at {address} from rank 0",
        "abort",
        "join as rank 2 of 5",
        "sum 1 float",
        f"broadcast 42 bytes at {address} from rank 1",
    ]
