"""The estimated time of one kernel, and all the constants behind the speed estimate."""

from dataclasses import dataclass
from typing import NamedTuple

NOMINAL_FLOPS = 989e12
BFLOAT16_FLOPS = 790e12
FLOAT32_FLOPS = 67e12
ATTENTION_FLOPS = BFLOAT16_FLOPS / 2
LAUNCH_SECONDS = 5e-6


class Gpu(NamedTuple):
    name: str
    bytes_per_second: float


H100 = Gpu("H100", 3.0e12)
H200 = Gpu("H200", 4.3e12)


@dataclass(frozen=True)
class Kernel:
    """The work of one ATen operation or one Triton kernel."""

    kind: str
    """The row of the estimate's table that it belongs to."""
    name: str
    """Its name and the shapes of its operands."""
    bytes: int
    """What it reads from the device's memory, plus what it writes there."""
    flops: int = 0
    """Only matrix products count. Other arithmetic hides behind the memory traffic."""
    flops_per_second: float = BFLOAT16_FLOPS
    launches: int = 1

    def seconds(self, gpu):
        """Return the time of whichever limits the kernel: arithmetic, memory or launching."""
        return max(
            self.flops / self.flops_per_second,
            self.bytes / gpu.bytes_per_second,
            self.launches * LAUNCH_SECONDS,
        )
