"""Takes the place of SGLang's compiled kernels, whose published package needs CUDA.

On a CPU, SGLang imports many of them and calls one: the source of its seeded random bits.
"""

from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

# It also pins its buffer of experts' routes, which only CUDA can do, and a CPU does not need.
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0)
# Likewise the indices of its adapters.
Tensor.pin_memory = lambda tensor, *_: tensor


def _unpinned(create: Any) -> Any:
    return lambda *args, pin_memory=False, **kwargs: create(*args, **kwargs)


for _name in ("empty", "tensor", "zeros"):
    setattr(torch, _name, _unpinned(getattr(torch, _name)))


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def random_bits(seeds: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """32 bits for each row and column, which depend on the row's seed and position alone."""
    rows = []
    for seed_and_position in zip(seeds.tolist(), positions.tolist(), strict=True):
        generator = torch.Generator().manual_seed(hash(seed_and_position))
        rows.append(torch.randint(2**32, columns.shape, generator=generator))
    return torch.stack(rows).to(torch.uint32)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return missing
