"""Speed, counted on the tokens that were really computed."""

import torch

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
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
    """A step's speed, from the work of all ranks. `mfu` only on a GPU whose peak we know."""
    tflops = flops / seconds / ranks / 1e12
    metrics = {"tokens_per_second": tokens / seconds, "tflops_per_rank": tflops}
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    if peak := next((peak for name, peak in PEAK_TFLOPS.items() if name in device), None):
        metrics["mfu"] = tflops / peak
    return metrics
