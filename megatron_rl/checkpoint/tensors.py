"""The tensors of safetensors files, read by slices, and dequantised on the way."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_rl.runtime.errors import UserError

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
FP8, FP8_SCALES = "F8_E4M3", "_scale_inv"
MXFP4, MXFP4_SCALES = "_blocks", "_scales"
# A 4-bit float has a sign, two bits of exponent and one of mantissa.
FP4_VALUES = torch.tensor([[1.0], [-1.0]]) * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class _Stored(NamedTuple):
    file: Path
    shape: list[int]
    dtype: str


class StoredTensors:
    """A file is mapped only while it is read, so memory stays small."""

    def __init__(self, files: Iterable[Path], fp8_block: Sequence[int] | None = None) -> None:
        self._stored: dict[str, _Stored] = {}
        self._fp8_block = fp8_block
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        tensor = file.get_slice(name)
                        self._stored[name] = _Stored(path, tensor.get_shape(), tensor.get_dtype())
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"cannot read {path}; is it missing or cut short? {error}"
                ) from error
        self.shapes = {name: stored.shape for name, stored in self._stored.items()}
        """Of the tensors as they are once dequantised."""
        for name, (_, shape, dtype) in self._stored.items():
            stem = name.removesuffix(MXFP4)
            if dtype == FP8 and fp8_block and name + FP8_SCALES in self._stored:
                del self.shapes[name + FP8_SCALES]
            elif name.endswith(MXFP4) and stem + MXFP4_SCALES in self._stored:
                del self.shapes[name], self.shapes[stem + MXFP4_SCALES]
                experts, outputs, groups, pairs = shape
                self.shapes[stem] = [experts, groups * pairs * 2, outputs]

    def dtype_of(self, name: str) -> torch.dtype:
        """A quantised one was made from bfloat16."""
        if self._is_mxfp4(name) or self._is_fp8(name):
            return torch.bfloat16
        if (stored := self._stored[name]).dtype not in FLOATS:
            raise UserError(
                f"{stored.file.parent}: {name} is quantised, as {stored.dtype}, in a way that its "
                "config and its scales do not describe as block FP8 or MXFP4"
            )
        return FLOATS[stored.dtype]

    def read(self, name: str, *region: Any) -> Tensor:
        """What was quantised comes in float32."""
        if self._is_mxfp4(name):
            return self._from_mxfp4(name, *region)
        if self._is_fp8(name):
            return self._from_fp8(name, *region)
        return self._slice(name, region)

    def whole(self, name: str) -> Tensor:
        is_quantised = self._is_mxfp4(name) or self._is_fp8(name)
        return self.read(name).to(self.dtype_of(name)) if is_quantised else self.read(name)

    def _is_mxfp4(self, name: str) -> bool:
        return name not in self._stored

    def _is_fp8(self, name: str) -> bool:
        return name + FP8_SCALES in self._stored and name + FP8_SCALES not in self.shapes

    def _from_fp8(self, name: str, *region: Any) -> Tensor:
        """Each block of a matrix has a scale. The last ones may be cut short."""
        assert self._fp8_block is not None
        shape, given = self.shapes[name], self._stored[name + FP8_SCALES]
        blocks = [1] * (len(shape) - 2) + list(self._fp8_block)
        expected = [math.ceil(size / block) for size, block in zip(shape, blocks, strict=True)]
        if given.shape != expected or given.dtype not in FLOATS:
            raise UserError(
                f"{given.file.parent}: {name}{FP8_SCALES} has {given.shape} of {given.dtype}, "
                f"and weight_block_size implies {expected} of floats"
            )
        values, scales = self._slice(name, region).float(), self._slice(name + FP8_SCALES, ())
        for axis, (size, block) in enumerate(zip(shape, blocks, strict=True)):
            own = torch.arange(size)[region[axis] if axis < len(region) else ...]
            scales = scales.index_select(axis, own.reshape(-1) // block)
        return values * scales.view_as(values)

    def _from_mxfp4(self, name: str, *region: Any) -> Tensor:
        """Two values a byte, the low half first, and a power of 2 for every 32 inputs."""
        packed, exponents = (self._slice(name + end, region[:1]) for end in (MXFP4, MXFP4_SCALES))
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
        values = torch.ldexp(FP4_VALUES.flatten()[codes.int()], exponents[..., None].int() - 127)
        return values.flatten(-2).mT

    def _slice(self, name: str, region: tuple[Any, ...]) -> Tensor:
        with safe_open(self._stored[name].file, "pt") as file:
            return file.get_slice(name)[region] if region else file.get_tensor(name)
