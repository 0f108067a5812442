"""The sending end of a broadcast to vLLM, made directly through NCCL's C interface.

vLLM's workers do not join a torch process group for weights. They accept an NCCL unique id over
HTTP, build a communicator from it, and check it with an all-reduce of one float. Doing the same
here means that the trainer needs no vLLM, whose install would replace its torch.
"""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

# vLLM's own variable for the library to load. It has the same meaning in the trainer.
LIBRARY_VARIABLE = "VLLM_NCCL_SO_PATH"
DEFAULT_LIBRARY = "libnccl.so.2"

# Values of ncclDataType_t and ncclRedOp_t in nccl.h.
_UINT8 = 1
_FLOAT32 = 7
_SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


_ARGUMENT_TYPES: dict[str, list[Any]] = {
    "ncclGetUniqueId": [POINTER(_UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclBroadcast": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclCommAbort": [c_void_p],
    "ncclGetErrorString": [c_int],
    "ncclGetLastError": [c_void_p],
}


class Sender:
    """A training rank's end of a weight broadcast to vLLM, in a new NCCL communicator.

    Give the first sender's `unique_id` to all other ranks, and call `connect` while they join.
    Every method raises `RuntimeError` when NCCL fails.

    Args:
        library: The path of the receivers' NCCL library, if it is known. NCCL refuses to connect
            ranks of different versions. VLLM_NCCL_SO_PATH overrides it. With neither, the
            library is the one that torch has loaded.
        unique_id: The first sender's id. That sender itself passes None, and makes one.
    """

    def __init__(self, library: str | None = None, unique_id: bytes | None = None) -> None:
        self._library = _load(os.environ.get(LIBRARY_VARIABLE) or library or DEFAULT_LIBRARY)
        self._communicator = c_void_p()
        if unique_id is None:
            self._id = _UniqueId()
            self._call("ncclGetUniqueId", ctypes.byref(self._id))
        else:
            self._id = _UniqueId.from_buffer_copy(unique_id)
        self.unique_id = bytes(self._id)

    def connect(self, world_size: int, rank: int) -> None:
        """Join the communicator on the current GPU, and wait for all `world_size` ranks.

        NCCL sets no time limit on this wait, so call it on a thread that can be abandoned.
        """
        # Allocating first also gives this thread the CUDA context that NCCL will look for.
        one_float = torch.zeros(1, dtype=torch.float32, device="cuda")
        self._call("ncclCommInitRank", ctypes.byref(self._communicator), world_size, self._id, rank)
        # vLLM's workers test a new communicator with this all-reduce, so every rank must join it.
        self._enqueue("ncclAllReduce", one_float, 1, _FLOAT32, _SUM)
        torch.cuda.current_stream().synchronize()

    def broadcast(self, tensor: Tensor, sender: int) -> None:
        """Queue the broadcast of a contiguous GPU tensor from a rank, on the current stream."""
        # NCCL turns every broadcast into one of bytes, so receivers may name the real dtype.
        self._enqueue("ncclBroadcast", tensor, tensor.nbytes, _UINT8, sender)

    def close(self) -> None:
        """Free the communicator without waiting for the receivers, which may be dead."""
        communicator = self._communicator
        # An abandoned thread may still broadcast. NCCL refuses a null communicator with an error.
        self._communicator = c_void_p()
        self._call("ncclCommAbort", communicator)

    def _enqueue(self, collective: str, tensor: Tensor, *arguments: int) -> None:
        """Run a collective in place on the tensor."""
        address = tensor.data_ptr()
        stream = torch.cuda.current_stream().cuda_stream
        self._call(collective, address, address, *arguments, self._communicator, stream)

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            summary = self._library.ncclGetErrorString(status).decode()
            details = self._library.ncclGetLastError(None).decode()
            raise RuntimeError(f"{function} failed with NCCL error: {summary}. {details}".strip())


@functools.cache
def _load(path: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise RuntimeError(
            f"cannot load NCCL ({error}): set {LIBRARY_VARIABLE} to the servers' {DEFAULT_LIBRARY}"
        ) from error
    for function, types in _ARGUMENT_TYPES.items():
        getattr(library, function).argtypes = types
    library.ncclGetErrorString.restype = c_char_p
    library.ncclGetLastError.restype = c_char_p
    return library
