"""The estimated time of one kernel, and the hardware's rates behind every speed estimate.

The rehearsal applies them to the kernels that it has traced, and `speed.py` to those that a layout
implies. The kernels' rates were fitted to one real timing, a step of Qwen3-1.7B on an H200
(see docs/gpus.md). Change them only to match a new measurement on a GPU, never to reach a target.
"""

from dataclasses import dataclass
from typing import NamedTuple

# An H100 and an H200 have the same processors, so they share the rates below.
# The data sheet's bfloat16 rate, against which MFU is stated.
NOMINAL_FLOPS = 989e12
# The best rate that large bfloat16 matrix products have been measured at.
BFLOAT16_FLOPS = 790e12
# The data sheet's rate without tensor cores, which is how float32 products run with TF32 off.
FLOAT32_FLOPS = 67e12
# FlexAttention's Triton kernels reach about half the rate of a plain matrix product.
ATTENTION_FLOPS = BFLOAT16_FLOPS / 2
# An ATen kernel that broadcasts, casts or follows strides works out an address for each element,
# so faster memory does not help it. This rate is assumed: it is half of an H100's bandwidth.
STRIDED_BYTES_PER_SECOND = 1.5e12
# The host's time for each launch, with Python and autograd. The rehearsal of the calibration step
# took 0.94 s of CPU time for 34,390 launches.
LAUNCH_SECONDS = 27e-6

# These are the bytes a second that one GPU can send. None has been measured. The first two are 80%
# of the data sheets' rates, for NVLink and for a network adapter of 400 Gb/s beside each GPU.
NVLINK_BYTES_PER_SECOND = 360e9
NETWORK_BYTES_PER_SECOND = 40e9
# All GPUs of a node copy to the host at once, so each is assumed to get 40% of PCIe 5's rate.
HOST_BYTES_PER_SECOND = 25e9


class Gpu(NamedTuple):
    """A GPU model's name and its measured memory bandwidth."""

    name: str
    bytes_per_second: float


H100 = Gpu("H100", 3.0e12)
H200 = Gpu("H200", 4.3e12)


@dataclass(frozen=True)
class Kernel:
    """The work of one ATen operation or one Triton kernel."""

    kind: str
    """The kernel's category, which is its row in the estimate's table."""
    name: str
    """The kernel's name, followed by the shapes of its operands."""
    bytes: float
    """The bytes that the kernel reads from device memory, plus those that it writes."""
    flops: float = 0
    """The FLOPs of the kernel's matrix products. Other arithmetic is bound by memory traffic."""
    flops_per_second: float = BFLOAT16_FLOPS
    launches: int = 1
    is_strided: bool = False
    """Whether this is an elementwise ATen kernel that cannot use vectorized loads and stores."""

    def seconds(self, gpu: Gpu) -> float:
        """Return the kernel's time on `gpu`: the largest of its arithmetic, memory and launches."""
        bandwidth = STRIDED_BYTES_PER_SECOND if self.is_strided else gpu.bytes_per_second
        return max(
            self.flops / self.flops_per_second,
            self.bytes / bandwidth,
            self.launches * LAUNCH_SECONDS,
        )
