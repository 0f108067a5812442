"""The throughput metrics of a training step: tokens per second, TFLOP/s and MFU."""

import torch

# These are the dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first name that occurs in the
# GPU's name is used, so a variant must come before its plain name.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "GB200": 2500,
    "B200": 2250,
    "L40S": 362,
}


def throughput(tokens: float, flops: float, seconds: float, ranks: int) -> dict[str, float]:
    """Return the throughput metrics of one training step.

    Args:
        tokens: The tokens that all ranks together computed in the step.
        flops: The floating-point operations that all ranks together spent on them.
        seconds: The time that the step's training took.
        ranks: The number of ranks in the job.

    Returns:
        `tokens_per_second` and `tflops_per_rank`. On a GPU that is in `PEAK_TFLOPS`, there is also
        `mfu`, the share of the GPU's peak rate that was reached.
    """
    tflops = flops / seconds / ranks / 1e12
    metrics = {"tokens_per_second": tokens / seconds, "tflops_per_rank": tflops}
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    if peak := next((peak for name, peak in PEAK_TFLOPS.items() if name in device), None):
        metrics["mfu"] = tflops / peak
    return metrics
